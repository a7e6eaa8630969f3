"""The example sweeps, as a user runs them. Their requirements are installed from the index."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import surfrl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXAMPLES = Path(__file__).parents[2] / "examples" / "sweeps"
RANDOM_CARTPOLE = 22


def sweep(name, folder):
    done = surfrl("sweep", EXAMPLES / f"{name}.yaml", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((folder / "sweeps" / name / "results.json").read_text())
    assert {trial["status"] for trial in results["trials"]} <= {"finished", "stopped"}
    return results


def test_cartpole_beats_a_random_policy_and_resumes(tmp_path):
    assert sweep("cartpole", tmp_path)["settings"][0]["mean"] > 3 * RANDOM_CARTPOLE
    assert sweep("resume", tmp_path)["trials"][0]["metrics"]["timesteps"] == 12_500


@pytest.mark.parametrize("name", ["environments", "seeds", "vectorised", "optuna", "torchrl"])
def test_an_example_learns(name, tmp_path):
    assert sweep(name, tmp_path)["settings"][0]["mean"] > 2 * RANDOM_CARTPOLE


def test_surfrl_trains_inside_a_sandbox(tmp_path):
    assert [trial["metrics"]["steps"] for trial in sweep("surfrl", tmp_path)["trials"]] == [2, 2]
    assert len(list(tmp_path.glob("sweeps/surfrl/trials/*/files/run/tensorboard"))) == 2


def test_a_sweep_runs_from_python(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "in_python.py"], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "sweeps" / "in_python" / "results.json").read_text())["best"]
