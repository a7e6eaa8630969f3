"""Whether pixels matter: a run on each of three MiniWoB++ tasks, beside the same run with blank
screenshots. The elements' names tell neither a shape nor a place. Arguments are further settings.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from surfrl.runs.folder import read_summary

# For each task, the agent's action and the pages to explore.
TASKS = {
    "click-test-2": ("click_at", 3000),
    "focus-text": ("click_at", 500),
    "count-sides": ("click", 200),
}
SETTINGS = [
    "warm_start={episodes: explore, epochs: 2, learning_rate: 5e-4, schedule: cosine}",
    *("model.connector_rank=128", "agent.mode=changes", "run.steps=0"),
    "eval={episodes: 200, seed: 3, temperature: 0, before: false}",
    "learner={threads: 1, micro_batch_tokens: 1024, save_every: 100}",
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


def success(task, folder, environment):
    action, pages = TASKS[task]
    own = [f"tasks={{train: miniwob/{task}, max_steps: 1}}", f"agent.actions=[{action}]"]
    own += [f"collect.episodes={pages}", f"run.dir={folder}"]
    command = [sys.executable, "-m", "surfrl.cli", "train", "miniwob", *SETTINGS, *own]
    subprocess.run([*command, *sys.argv[1:]], check=True, env=environment)
    return read_summary(folder).eval.after.success_rate


def main():
    rates = {}
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(2) as pool:
        Path(root, "sitecustomize.py").write_text(BLANKING)
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        for task in TASKS:
            folders = Path(root, task, "seeing"), Path(root, task, "blank")
            environments = os.environ, os.environ | {"PYTHONPATH": path}
            rates[task] = list(pool.map(success, [task] * 2, folders, environments))
    for task, (seeing, blank) in rates.items():
        print(f"{task}: {seeing:.1%}, and {blank:.1%} with blank screenshots")


if __name__ == "__main__":
    main()
