"""Whole sweeps on local sandboxes: searching, running again, and the command line."""

import json
import os
import pty
import subprocess
import sys

import pytest

from surfrl.errors import InputError
from tests.processes import surfrl
from tests.sweeps import open_lab

ECHO = 'finish(float(env["X"]), loss=float(env["X"]), nonce=os.urandom(8).hex())'


@pytest.fixture
def lab(tmp_path):
    with open_lab("local", tmp_path) as lab:
        yield lab


def test_the_smallest_sweep_file_runs_with_a_live_table(lab):
    lab.write('print("[red]\\x1b]0;title\\x07"); time.sleep(0.5); finish(float(env["RATE"]))')
    (lab.folder / "small.yaml").write_text(
        "dir: sweeps/lr\nfiles: [train.py]\ncommand: python train.py\n"
        "grid: {RATE: [1e-4, 1e-3], SEED: [1]}\nlimits: {cpu: 1, memory: 1Gi, timeout: 10m}\n"
    )
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "surfrl.cli", "sweep", "small.yaml", "grid.SEED=[1,2]"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    with subprocess.Popen(command, cwd=lab.folder, stdout=terminal, env=environment) as sweep:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, pytest.raises(OSError):  # noqa: PTH123
            while True:
                shown += file.read(2**16)
    assert sweep.returncode == 0
    assert b"running" in shown and b"sampled every 50 ms" in shown and b"\x1b]0" not in shown
    results = json.loads((lab.folder / "sweeps/lr/results.json").read_text())
    assert results["best"] == "trial-003"
    assert results["trials"][0]["params"] == {"RATE": 0.0001, "SEED": 1}
    assert [len(setting["trials"]) for setting in results["settings"]] == [2, 2]


def test_the_exit_status_tells_bad_input_from_failed_trials(lab):
    file = lab.write("sys.exit('no luck')")
    bad, failed = surfrl("sweep", file, "limits.memory=lots"), surfrl("sweep", file)
    assert (bad.returncode, failed.returncode) == (2, 1)
    assert "such as 512Mi" in bad.stderr and "no luck" in failed.stderr


def test_python_is_this_interpreter_and_cannot_be_changed(lab):
    script = """
        import surfrl.errors, yaml
        modules = (surfrl.errors, yaml, os)
        writable = any(os.access(Path(module.__file__).parent, os.W_OK) for module in modules)
        finish(1, prefix=sys.prefix, writable=writable, project=os.path.exists(env["PROJECT"]))
    """
    (trial,) = lab.run(script, command="python train.py", params={"PROJECT": __file__}).trials
    expected = {"prefix": sys.prefix, "writable": False, "project": False}
    assert trial.metrics == {"mean_reward": 1} | expected


def test_a_shown_folder_does_not_show_the_results_inside_it(lab):
    script = 'finish(len(os.listdir(env["OUT"])), data=os.path.exists(env["OUT"] + "/../train.py"))'
    (trial,) = lab.run(script, read_only=[str(lab.folder)], params={"OUT": str(lab.out)}).trials
    assert trial.metrics == {"mean_reward": 0, "data": True}


def test_a_summary_among_the_inputs_is_no_result(lab):
    (lab.folder / "training_summary.json").write_text('{"mean_reward": 5}')
    assert lab.run("", files=["."]).trials[0].status == "no_summary"


def test_no_more_trials_run_at_once_than_the_budget_holds(lab):
    script = "start = time.time(); time.sleep(0.3); finish(start, end=time.time())"
    limits, budget = {"memory": "1Gi"}, {"cpu": 8, "memory": "2560Mi"}
    trials = lab.run(script, grid={"SEED": [1, 2, 3, 4, 5]}, limits=limits, budget=budget).trials
    spans = [(trial.value, trial.metrics["end"]) for trial in trials]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) <= 2


def test_trials_that_run_together_are_assigned_different_gpus(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    script = 'finish(1, gpus=env["CUDA_VISIBLE_DEVICES"])'
    trials = lab.run(script, grid={"SEED": [1, 2]}, limits={"gpus": 2, "memory": "1Gi"}).trials
    assert [trial.metrics["gpus"] for trial in trials] == ["4,5", "6,7"]
    with pytest.raises(InputError, match="asks for 5 GPUs"):
        lab.run(script, limits={"gpus": 5})


def test_a_wider_grid_or_another_objective_repeats_no_trial(lab):
    first = lab.run(ECHO, grid={"X": [2, 3]})
    second = lab.run(ECHO, grid={"X": [1, 2, 3]}, minimize="loss")
    assert second.trials[1:] == first.trials
    assert (first.best, second.best) == ("trial-002", "trial-003")


def test_failed_trials_run_again_once_the_script_is_fixed_but_results_never_mix(lab):
    broken = "print(os.urandom(8).hex()); sys.exit(1)"
    first = lab.run(broken, params={"X": 1})
    assert lab.run(broken, params={"X": 1}).trials == first.trials
    assert lab.run(ECHO, params={"X": 1}).trials[0].status == "finished"
    assert (lab.out / "attempts" / "trial-001.1" / "log.txt").read_text()
    with pytest.raises(InputError, match="have changed"):
        lab.run("finish(7)", params={"X": 1})


def test_a_folder_from_a_newer_version_is_refused_and_kept(lab):
    lab.out.mkdir()
    (lab.out / "results.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer surfrl"):
        lab.run(ECHO)
    assert (lab.out / "results.json").read_text() == '{"format": 99}'


def test_an_optuna_search_goes_on_where_it_ended(lab):
    search = {"method": "optuna", "space": {"X": {"low": 0.0, "high": 1.0}}}
    first = lab.run(ECHO, search=search | {"samples": 4}, grid={"SEED": [1, 2]})
    second = lab.run(ECHO, search=search | {"samples": 6}, grid={"SEED": [1, 2]})
    assert second.trials[:8] == first.trials
    assert [setting.finished for setting in second.settings] == [2] * 6
