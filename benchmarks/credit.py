"""GiGPO against GRPO on MiniWoB++ tasks of several steps, with as many episodes for both.

Both start from the pretrained model, with `miniwob-all`'s prompt. Every step takes the same number
of groups, whether or not they teach, and all runs are scored on the same held-out pages.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from surfrl import api

TASKS = ("click-button-sequence", "click-option", "click-collapsible", "click-checkboxes")
SETTINGS = [
    f"tasks={{train: [{', '.join(f'miniwob/{task}' for task in TASKS)}], max_steps: 4}}",
    "agent={mode: changes, grammar: true, actions: [click]}",
    *("rollout.oversampling=1", "eval.before=false"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--episodes", type=int, default=100, help="held-out ones")
    arguments, rates = parser.parse_args(), {"grpo": [], "gigpo": []}
    settings = [*SETTINGS, f"run.steps={arguments.steps}", f"eval.episodes={arguments.episodes}"]
    with tempfile.TemporaryDirectory() as root:
        for seed in range(arguments.seeds):
            for name, own in rates.items():
                run = [f"run.dir={Path(root, f'{name}-{seed}')}", f"run.seed={seed}"]
                summary = api.train("miniwob", *settings, *run, f"algorithm.name={name}")
                own.append(summary.eval.after.success_rate)
                print(
                    f"seed {seed}, {name}: {own[-1]:.0%} after {summary.episodes} episodes, in "
                    f"{summary.wall_seconds:.0f} s; groups: {summary.groups}"
                )
    for name, own in rates.items():
        print(f"{name}: {statistics.mean(own):.0%} ({min(own):.0%} to {max(own):.0%})")


if __name__ == "__main__":
    main()
