"""What a warm local sandbox adds to a trial.

python -m benchmarks.sandbox [--trials 30] [--repeats 5]

The same script runs one trial at a time, as a plain process and in a sweep. `sandbox` is a trial's
whole life: its folder, bubblewrap, the warden, collection, its record and removal. `sweep` spreads
everything else, such as the plot, over the trials as well.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from surfrl.sweeps import Sweep, run_sweep
from surfrl.sweeps.attempt import TrialRunner
from surfrl.sweeps.trials import Trial

SCRIPT = 'open("training_summary.json", "w").write(\'{"mean_reward": 1}\')'


def plain(folder: Path, trials: int) -> float:
    started = time.perf_counter()
    for _ in range(trials):
        subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    return (time.perf_counter() - started) / trials


def sandboxed(folder: Path, trials: int) -> tuple[float, float]:
    """Seconds per trial: its own, and of the whole sweep."""
    sweep = Sweep(
        dir=tempfile.mkdtemp(dir=folder),
        files=[folder / "train.py"],
        command="python train.py",
        grid={"SEED": range(trials)},
        budget={"cpu": 1},
    )
    lives, run = [], TrialRunner.run

    def timed(runner: TrialRunner, trial: Trial, slot: int) -> None:
        started = time.perf_counter()
        run(runner, trial, slot)
        lives.append(time.perf_counter() - started)

    started = time.perf_counter()
    with mock.patch.object(TrialRunner, "run", timed):
        results = run_sweep(sweep, quiet=True)
    assert results.settings[0].finished == trials, results.trials[0].reason
    return statistics.fmean(lives), (time.perf_counter() - started) / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rows: dict[str, list[float]] = {"plain process": [], "sandbox adds": [], "sweep adds": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        sandboxed(folder, 2)
        for _ in range(arguments.repeats):
            base = plain(folder, arguments.trials)
            own, whole = sandboxed(folder, arguments.trials)
            for row, seconds in zip(rows.values(), (base, own - base, whole - base), strict=True):
                row.append(1000 * seconds)
    for title, row in rows.items():
        median = statistics.median(row)
        print(f"{title:14} {median:6.1f} ms per trial ({min(row):.1f} to {max(row):.1f})")


if __name__ == "__main__":
    main()
