"""Whether pixels matter: one run on three MiniWoB++ tasks, and the same with blank screenshots.

The agent clicks at positions, so the elements' names tell it neither a place nor a shape.
Arguments are further settings for both runs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from surfrl.runs.folder import read_summary

TASKS = ("miniwob/count-sides", "miniwob/focus-text", "miniwob/click-test")
SETTINGS = [
    f"tasks={{train: [{', '.join(TASKS)}], max_steps: 1}}",
    "agent={mode: changes, grammar: true, actions: [click_at]}",
    "warm_start={episodes: explore, epochs: 3, learning_rate: 3e-4, schedule: cosine}",
    *("warm_start.aim_episodes=72", "collect.episodes=720", "run.steps=0"),
    "eval={episodes: 240, seed: 1, temperature: 0, before: false}",
    "learner.save_every=30",
]
# Python imports this in every service. The browsers then store a white image for each screenshot.
BLANKING = """
import io, sys
if "surfrl.browsers" in sys.orig_argv:
    from PIL import Image
    from surfrl.store.client import Store

    def put_blank(store, run, png, put=Store.put_blob):
        Image.new("RGB", Image.open(io.BytesIO(png)).size, "white").save(out := io.BytesIO(), "PNG")
        return put(store, run, out.getvalue())

    Store.put_blob = put_blank
"""


def train(folder, environment):
    command = [sys.executable, "-m", "surfrl.cli", "train", "miniwob", f"run.dir={folder}"]
    subprocess.run([*command, *SETTINGS, *sys.argv[1:]], check=True, env=environment)
    return read_summary(folder).eval.after.by_site


def main():
    with tempfile.TemporaryDirectory() as root:
        Path(root, "sitecustomize.py").write_text(BLANKING)
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        seeing = train(Path(root, "seeing"), os.environ)
        blank = train(Path(root, "blank"), os.environ | {"PYTHONPATH": path})
    for task, rate in seeing.items():
        print(f"{task}: {rate.success_rate:.0%}, and {blank[task].success_rate:.0%} when blank")


if __name__ == "__main__":
    main()
