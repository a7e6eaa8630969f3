"""Whether pixels matter: a run on MiniWoB++ tasks, and the same run with blank screenshots.

The agent clicks at positions, so the elements' names tell it neither a place nor a shape.
Arguments are further settings for both runs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from surfrl.runs.folder import read_summary

TASKS = ("count-sides", "focus-text", "click-test", "click-test-2")
SETTINGS = [
    f"tasks={{train: [{', '.join(f'miniwob/{task}' for task in TASKS)}], max_steps: 1}}",
    "agent={mode: changes, actions: [click_at]}",
    "warm_start={episodes: explore, epochs: 2, learning_rate: 5e-4, schedule: cosine}",
    *("model.connector_rank=256", "collect.episodes=2400", "run.steps=0"),
    "eval={episodes: 400, temperature: 0, before: false}",
    "learner={micro_batch_tokens: 1024, save_every: 100}",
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
