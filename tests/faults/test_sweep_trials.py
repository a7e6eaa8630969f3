"""Trials that go wrong and sweeps that are killed, on both kinds of sandbox."""

import json
import signal

import pytest

from tests.sweeps import KINDS, open_lab, until

MISBEHAVE = """
    case = env["CASE"]
    Path("model.bin").write_text(case)
    finish(1 if case == "good" else 1000)  # whatever goes wrong afterwards must not win
    sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)", sys.argv[1]]
    if case == "memory":
        for _ in range(2):  # four processes, each of them below the limit
            os.fork()
        block = b"x" * 25_000_000
        time.sleep(600)
    elif case == "shm":
        with open("/dev/shm/block", "wb") as file:
            for _ in range(80):
                file.write(b"x" * 2**20)
        time.sleep(600)
    elif case == "processes":
        children = [subprocess.Popen(["sleep", "600"]) for _ in range(30)]
        time.sleep(600)
    elif case == "exception":
        raise ValueError("the loss exploded")
    elif case == "signal":
        os.abort()
    elif case == "children":
        subprocess.Popen(sleeper, start_new_session=True)
    elif case == "none":
        os.remove("training_summary.json")
    elif case == "linked":
        os.rename("training_summary.json", "elsewhere.json")
        os.symlink("elsewhere.json", "training_summary.json")
    elif case == "broken":
        Path("training_summary.json").write_text('{"mean_reward": 10')
    elif case == "nan":
        finish(float("nan"))
"""
EXPECTED = {
    "memory": ("out_of_memory", "64 MiB"),
    "shm": ("out_of_memory", "64 MiB"),
    "processes": ("too_many_processes", "20"),
    "exception": ("crashed", "exit status 1: ValueError: the loss exploded"),
    "signal": ("crashed", "SIGABRT"),
    "children": ("left_children", "python"),
    "none": ("no_summary", "training_summary.json"),
    "linked": ("no_summary", "training_summary.json"),
    "broken": ("broken_summary", "not valid JSON"),
    "nan": ("not_finite", "NaN"),
    "good": ("finished", ""),
}
HANG_ONCE = """
    print("started")
    if env["HANG"] == "true" and env["FIRST_RUN"] == "yes":
        Path("model.bin").write_text("so far")
        print("hanging")
        time.sleep(600)
    finish(int(env["SEED"]), nonce=os.urandom(8).hex())
"""


@pytest.fixture(params=KINDS)
def lab(request, tmp_path):
    with open_lab(request.param, tmp_path) as lab:
        yield lab


def test_each_failure_has_its_status_keeps_its_files_and_cannot_be_best(lab):
    limits = {"memory": "64Mi", "processes": 20, "timeout": "2m"}
    results = lab.run(MISBEHAVE, grid={"CASE": list(EXPECTED)}, limits=limits)
    assert len(results.trials) == len(EXPECTED)
    for trial in results.trials:
        status, reason = EXPECTED[trial.params["CASE"]]
        assert (trial.status, reason in trial.reason) == (status, True), trial
        assert (lab.files(trial.id) / "model.bin").read_text() == trial.params["CASE"]
    assert results.best == results.trials[-1].id
    json.loads((lab.out / "results.json").read_text(), parse_constant=pytest.fail)
    lab.assert_nothing_left()


def test_a_trial_past_its_time_may_save_and_is_then_killed(lab):
    command = (
        "echo '{\"mean_reward\": 9}' > training_summary.json; "
        "trap 'echo saved > model.bin' TERM; while :; do sleep 1; done"
    )
    results = lab.run("", command=command, limits={"timeout": "2s"})
    (trial,) = results.trials
    assert (trial.status, trial.reason) == ("timed_out", "ran longer than 2 s")
    assert (lab.files(trial.id) / "model.bin").read_text() == "saved\n"
    assert results.best is None
    lab.assert_nothing_left()


def test_the_cpu_limit_covers_the_whole_tree(lab):
    script = """
        started = time.monotonic()
        for _ in range(2):
            if not os.fork():
                while time.process_time() < 0.4:
                    pass
                os._exit(0)
        os.wait(), os.wait()
        finish(sum(os.times()[2:4]) / (time.monotonic() - started))
    """
    (trial,) = lab.run(script, limits={"cpu": "200m"}).trials
    assert 0 < trial.value < 0.5  # load can only lower it; the first 0.3 s are a burst


def test_pages_that_forked_workers_share_count_once(lab):
    script = """
        block = b"x" * 40_000_000
        for _ in range(5):
            if not os.fork():
                time.sleep(0.5)
                os._exit(0)
        [os.wait() for _ in range(5)]
        finish(1)
    """
    assert lab.run(script, limits={"memory": "128Mi"}).trials[0].status == "finished"


def start_hanging(lab, monkeypatch):
    grid = {"HANG": [False, True], "SEED": [1, 2, 3]}
    lab.write(HANG_ONCE, grid=grid, secrets=["FIRST_RUN"], budget={"cpu": 3})
    monkeypatch.setenv("FIRST_RUN", "yes")
    return lambda: all("hanging" in lab.log(f"trial-00{n}") for n in (4, 5, 6))


def test_after_sigkill_a_second_run_repeats_nothing_and_leaves_nothing(lab, monkeypatch):
    hanging = start_hanging(lab, monkeypatch)
    with lab.launched() as sweep:
        until(hanging)
        until(lambda: [trial["status"] for trial in lab.stored()][:3] == ["finished"] * 3)
        with lab.launched() as rival:
            assert "Another surfrl is running" in rival.communicate()[0]
            assert rival.returncode == 2
        sweep.kill()
    before = lab.stored()[:3]
    if lab.server:
        assert len(lab.server.alive) == 3
    else:
        until(lambda: not lab.processes())
    monkeypatch.setenv("FIRST_RUN", "no")
    with lab.launched() as sweep:
        output = sweep.communicate()[0]
    assert sweep.returncode == 0, output
    assert "Removed 3 sandboxes" in output
    assert output.count("] started") == 3
    assert lab.stored()[:3] == before
    assert [trial["status"] for trial in lab.stored()] == ["finished"] * 6
    lab.assert_nothing_left()


def test_an_interrupted_sweep_collects_files_and_removes_its_sandboxes(lab, monkeypatch):
    hanging = start_hanging(lab, monkeypatch)
    with lab.launched() as sweep:
        until(hanging)
        sweep.send_signal(signal.SIGTERM)
        output = sweep.communicate()[0]
    assert sweep.returncode == 1
    assert "Run the same command" in output
    assert "Traceback" not in output
    assert [trial["status"] for trial in lab.stored()] == ["finished"] * 3 + ["interrupted"] * 3
    assert (lab.files("trial-006") / "model.bin").read_text() == "so far"
    lab.assert_nothing_left()
