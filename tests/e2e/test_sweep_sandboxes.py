"""What a trial can see and what comes back from it, on both kinds of sandbox."""

import csv
import functools
import http.server
import json
import socket
import threading
import urllib.request
import zipfile

import pytest
from tensorboard.summary import Writer

from surfrl.errors import InputError, RunError
from tests.sweeps import KINDS, open_lab, until


@pytest.fixture(params=KINDS)
def lab(request, tmp_path):
    with open_lab(request.param, tmp_path) as lab:
        yield lab


def test_values_arrive_unchanged_never_run_and_are_no_formulas(lab):
    values = [
        'it\'s "so"',
        "a  b; touch ran",
        "$(touch ran) `touch ran` $HOME",
        "=1+1",
        "é\n\\🙂",
        "",
    ]
    script = 'finish(1, got=env["V"], word=sys.argv[1], run=env["RUN_ID"], rate=env["RATE"])'
    results = lab.run(
        script, command='python3 train.py "$V"', grid={"V": values}, params={"RATE": 1e-4}
    )
    for value, trial in zip(values, results.trials, strict=True):
        expected = {"got": value, "word": value, "run": trial.id, "rate": "0.0001"}
        assert trial.metrics == {"mean_reward": 1} | expected
    assert not list(lab.folder.rglob("ran"))
    with (lab.out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["V"] for row in csv.DictReader(file)] == [*values[:3], "'=1+1", *values[4:]]
    assert (lab.out / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_trial_sees_no_other_trial_no_home_no_secret_and_no_network(lab, monkeypatch):
    (lab.folder / "home").mkdir()
    (lab.folder / "home" / "notes").write_text("private")
    monkeypatch.setenv("HOME", str(lab.folder / "home"))
    monkeypatch.setenv("HF_TOKEN", "not-for-trials")
    script = """
        import socket
        for folder in (".", "/tmp", "/dev/shm"):
            Path(folder, env["RUN_ID"] + ".own").touch()
        time.sleep(0.5)
        folders = (".", "/tmp", "/dev/shm", env["OUTSIDE"])
        seen = {path.name for folder in folders for path in Path(folder).rglob("*.own")}
        finish(
            1,
            seen=" ".join(seen),
            home=Path(env["OUTSIDE"], "home", "notes").exists(),
            secrets=" ".join({"HF_TOKEN", "OPEN_SANDBOX_API_KEY"} & set(env)),
            online=socket.socket().connect_ex(("127.0.0.1", int(env["PORT"]))) == 0,
        )
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        params = {"OUTSIDE": str(lab.folder), "PORT": listener.getsockname()[1]}
        closed = lab.run(script, params=params, grid={"SEED": [1, 2]}, budget={"cpu": 2})
        opened = lab.run(script, params=params, network=True)
    for trial in closed.trials:
        expected = {"seen": f"{trial.id}.own", "home": False, "secrets": "", "online": False}
        assert trial.metrics == {"mean_reward": 1} | expected
    assert opened.trials[0].metrics["online"] is True


def test_links_and_pipes_among_the_artifacts_bring_in_nothing(lab):
    outside = lab.folder / "outside"
    outside.mkdir()
    (outside / "events.tfevents").write_text("private")
    script = """
        for name in ("model.bin", "progress.jsonl"):
            os.symlink(env["OUTSIDE"] + "/events.tfevents", name)
        os.symlink(env["OUTSIDE"], "tensorboard")
        os.mkfifo("pipe")
        Path("deep/er").mkdir(parents=True)
        Path("deep/er/kept").write_bytes(bytes(range(256)) * 4096)
        os.link("deep/er/kept", "twin")
        time.sleep(0.6)
        finish(1)
    """
    shown = {"read_only": [str(outside)]} if lab.kind == "local" else {}
    (trial,) = lab.run(script, params={"OUTSIDE": str(outside)}, **shown).trials
    files = lab.files(trial.id)
    names = {str(path.relative_to(files)) for path in files.rglob("*")}
    assert names == {"deep", "deep/er", "deep/er/kept", "twin", "training_summary.json"}
    assert (files / "twin").read_bytes() == bytes(range(256)) * 4096


def test_a_named_secret_reaches_the_trial_but_no_stored_file(lab, monkeypatch):
    monkeypatch.setenv("MY_PASS", "open-sesame")
    script = 'print("it is", env["MY_PASS"]); finish(len(env["MY_PASS"]))'
    (trial,) = lab.run(script, secrets=["MY_PASS"]).trials
    assert (trial.value, lab.log(trial.id)) == (11, "it is <MY_PASS>\n")
    assert not any(b"sesame" in path.read_bytes() for path in lab.out.rglob("*") if path.is_file())


def test_a_sweep_starts_from_the_best_checkpoint_of_another(lab):
    script = """
        total = int(env["GAIN"])
        if "RESUME_FROM" in env:
            total += int(Path(env["RESUME_FROM"]).read_text())
        Path("model.txt").write_text(str(total))
        finish(total, checkpoint_path=os.path.abspath("model.txt"))
    """
    lab.run(script, grid={"GAIN": [30, 20]})
    later = {"dir": str(lab.folder / "later"), "start_from": str(lab.out)}
    assert lab.run(script, params={"GAIN": 4}, **later).trials[0].value == 34


def test_a_checkpoint_path_cannot_name_a_file_outside_its_trial(lab):
    lab.run('finish(1, checkpoint_path="../../../../sweep.yaml")')
    with pytest.raises(InputError, match="names none of its files"):
        lab.run("", dir=str(lab.folder / "later"), start_from=str(lab.out))


def test_a_weak_trial_is_stopped_early(lab):
    script = """
        skill = int(env["SKILL"])
        lines = (json.dumps({"step": step, "mean_reward": skill * step}) for step in (1, 2, 3))
        Path("progress.jsonl").write_text("\\n".join(lines) + "\\n")
        time.sleep(600 if skill == 1 else 0)
        finish(skill)
    """
    rule = {"min_trials": 2}
    results = lab.run(script, grid={"SKILL": [5, 6, 1, 7]}, early_stopping=rule, budget={"cpu": 1})
    statuses = [trial.status for trial in results.trials]
    assert statuses == ["finished", "finished", "stopped", "finished"]
    assert "median of 16.5" in results.trials[2].reason


def test_logs_and_one_tensorboard_are_live(lab):
    writer = Writer(str(lab.folder / "events"))
    writer.add_scalar("reward", 7, 1)
    writer.close()
    command = 'cp -r events "$RL_TENSORBOARD_LOG"; echo training; sleep 600'
    lab.write("", command=command, files=["events"], grid={"SEED": [1, 2]}, tensorboard=True)
    with lab.launched() as sweep:
        address = next(line for line in sweep.stdout if "TensorBoard" in line).split()[-1]
        assert next(line for line in sweep.stdout if "] training" in line)

        def tags():
            with urllib.request.urlopen(f"{address}data/plugin/scalars/tags") as reply:
                return json.load(reply)

        until(lambda: sum("reward" in run for run in tags().values()) == 2)
        until(lambda: [trial["status"] for trial in lab.stored()] == ["running"] * 2)
    port = int(address.rstrip("/").rpartition(":")[2])

    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    until(closed)


@pytest.fixture
def wheel(tmp_path):
    """A package's address, and the requests for it."""
    name = "tiny-1.0-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42")
        archive.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0"
        )
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{name}", requests
        server.shutdown()


def test_an_environment_is_built_once_for_a_set_of_requirements(lab, wheel):
    address, requests = wheel
    script = "import tiny; finish(tiny.ANSWER)"
    first = lab.run(script, requirements=["--no-index", address], grid={"SEED": [1, 2]})
    (lab.folder / "needs.txt").write_text(f"{address}  # same set\r\n--no-index\r\n", "utf-16")
    second = lab.run(script, requirements="needs.txt", dir=str(lab.folder / "second"))
    assert [trial.value for trial in first.trials + second.trials] == [42] * 3
    assert len(requests) == 1
    lab.assert_nothing_left()


@pytest.mark.slow
def test_requirements_that_cannot_be_installed_are_one_error(lab):
    with pytest.raises(RunError, match=r"(?s)Could not install the requirements.*absent"):
        lab.run("", requirements=["--no-index", "absent"])
    lab.assert_nothing_left()
