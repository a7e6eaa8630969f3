import csv
import io
import json
import math
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surfrl.config.documents import validate
from surfrl.errors import InputError, RunError
from surfrl.sweeps import Sweep, load_sweep, mounts
from surfrl.sweeps.guest import relay
from surfrl.sweeps.reports import as_csv
from surfrl.sweeps.results import student_quantile, summarize
from surfrl.sweeps.sandbox import destination
from surfrl.sweeps.search import Plan
from surfrl.sweeps.stopping import Progress
from surfrl.sweeps.trials import Status, Trial, read_summary
from surfrl.sweeps.workload import Workload

EXAMPLES = Path(__file__).parents[2] / "examples" / "sweeps"


def sweep_of(**settings):
    return validate(Sweep, {"dir": "out", "command": "true"} | settings)


def trial_of(name, value, **params):
    status = Status.CRASHED if value is None else Status.FINISHED
    return Trial(id=name, params=params, status=status, value=value)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("memory", "1Gi", 2**30),
        ("memory", "1.5 GiB", 3 * 2**29),
        ("memory", "512MB", 512_000_000),
        ("timeout", "1h30m", 5400),
        ("timeout", "10 minutes", 600),
        ("timeout", "500ms", 0.5),
        ("timeout", 90, 90),
        ("cpu", "500m", 0.5),
    ],
)
def test_limits_read_as_people_write_them(key, text, value):
    assert getattr(sweep_of(limits={key: text}).limits, key) == value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limits": {"memory": 512}}, "with its unit"),
        ({"limits": {"timeout": "1:30"}}, "such as 90s"),
        ({"maximise": "x"}, "Did you mean 'maximize'"),
        ({"maximize": "x", "minimize": "y"}, "either 'maximize' or"),
        ({"recipe": "smoke"}, "either 'command' or"),
        ({"grid": {"A": []}}, "A has no values"),
        ({"grid": {"A B": [1]}}, "cannot name a variable"),
        ({"grid": {"A": ["\0"]}}, "NUL"),
        ({"grid": {"A": [math.inf]}}, "finite"),
        ({"grid": {"RUN_ID": [1]}}, "set by the sweep"),
        ({"grid": {"A": [1]}, "params": {"A": 1}}, "keep one"),
        ({"grid": {name: list(range(100)) for name in "ABCDEFGH"}}, "more than 10,000"),
        ({"search": {"samples": 2, "space": {"A": {"low": 2, "high": 1}}}}, "below high"),
        ({"search": {"samples": 2, "space": {"A": 3}}}, "list of choices"),
        ({"ports": [80]}, "needs sandbox: opensandbox"),
        ({"files": ["absent.py"]}, "absent.py is neither"),
        ({"requirements": ["-r other.txt"]}, "List the packages"),
        ({"secrets": ["SURFRL_UNSET"]}, "is not set"),
        (
            {"command": None, "recipe": "smoke", "grid": {"rollout.group_size": [2, -1]}},
            "rollout.group_size",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_runs(settings, message):
    with pytest.raises(InputError, match=message):
        Workload(sweep_of(**settings))


@given(
    st.sampled_from(sorted(Sweep.model_fields)),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["A", "cpu", "memory", "space", "low"]), inner)
        ),
        max_leaves=6,
    ),
)
def test_any_setting_is_planned_or_refused_as_input(key, value):
    try:
        sweep = sweep_of(**{key: value})
    except InputError as error:
        assert str(error)
    else:
        assert Plan(sweep, [], set()).trials


def test_an_override_replaces_a_dotted_parameter(tmp_path):
    (tmp_path / "s.yaml").write_text("dir: o\nrecipe: smoke\ngrid: {run.seed: [1], a.b: [1e-4]}")
    sweep = load_sweep(tmp_path / "s.yaml", ["grid.run.seed=[2,3]", "dir=1e-4"])
    assert sweep.dir == Path("1e-4")
    assert sweep.grid == {"run.seed": [2, 3], "a.b": [0.0001]}


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_example_names_files_and_settings_that_exist(file):
    sweep = load_sweep(file, ["start_from=null"])
    plan = Plan(sweep, [], set())
    assert Workload(sweep).job((plan.trials or plan.extend())[0]).command.startswith("python")


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b'\xef\xbb\xbf{"a": {"b": 1}, "other": NaN}\r\n', "finished"),
        ('{"a": {"b": 1}, "text": "\\ud800"}'.encode("utf-16"), "finished"),
        (b'{"a": {"b": -Infinity}}', "not_finite"),
        (b'{"a": {"b": 1' + b"0" * 400 + b"}}", "not_finite"),
        (b'{"a": {"b": "12"}}', "broken_summary"),
        (b'{"a": {"b": true}}', "broken_summary"),
        (b'{"b": 1}', "broken_summary"),
        (b"[1]", "broken_summary"),
        (b"", "broken_summary"),
        (b"\xff\xff\xff", "broken_summary"),
        (b"[" * 100_000, "broken_summary"),
        (b" " * 2**20 + b'{"a": {"b": 1}}', "broken_summary"),
    ],
    ids=range(12),
)
def test_a_summary_is_judged_by_its_objective(tmp_path, content, status):
    (tmp_path / "summary.json").write_bytes(content)
    found, reason, metrics = read_summary(tmp_path / "summary.json", "a.b")
    assert (found, bool(reason)) == (status, status != "finished")
    json.dumps(metrics, allow_nan=False, ensure_ascii=False).encode()


def test_the_best_setting_is_chosen_across_seeds():
    values = {"lucky": [100, 0, 2], "steady": [40, 50, 60], "survivor": [99, None, None]}
    trials = [
        trial_of(f"{name}{seed}", value, NAME=name, SEED=seed)
        for name, seeds in values.items()
        for seed, value in enumerate(seeds)
    ]
    results = summarize(sweep_of(), trials)
    steady = results.settings[0]
    assert (results.best, steady.mean, steady.std) == ("steady2", 50, 10)
    assert steady.interval == pytest.approx((25.16, 74.84), abs=0.01)
    assert summarize(sweep_of(minimize="loss"), trials).best == "lucky1"


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 6, 7, 8, 12, 30, 200])
def test_the_interval_holds_95_percent_of_students_distribution(freedom):
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    width = student_quantile(freedom) / 2000
    heights = (
        (1 + ((n + 0.5) * width) ** 2 / freedom) ** (-(freedom + 1) / 2) for n in range(2000)
    )
    mass = 2 * width * sum(heights) * scale / math.sqrt(freedom * math.pi)
    assert mass == pytest.approx(0.95, abs=1e-4)


@given(st.text("=+-@ \t\r\n\"',;1a", max_size=6))
def test_no_text_in_the_csv_is_a_formula(text):
    trial = Trial(id="t", params={"P": text, "N": -1}, reason=text, metrics={text: text})
    rows = list(csv.reader(io.StringIO(as_csv(summarize(sweep_of(), [trial])), newline="")))
    assert rows[1][4] in (text, f"'{text}")
    assert rows[1].pop(5) == "-1"
    assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)


def test_random_search_is_repeatable_distinct_and_within_its_space():
    space = {"R": {"low": 1e-6, "high": 1.0, "log": True}, "N": {"low": 1, "high": 3}, "C": ["a"]}
    sweep = sweep_of(search={"samples": 200, "space": space})
    trials = Plan(sweep, [], set()).trials
    assert Plan(sweep, trials[:50], {trial.id for trial in trials[:50]}).trials == trials
    rates = {trial.params["R"] for trial in trials}
    assert len(rates) == 200 and 1e-6 <= min(rates) < max(rates) <= 1
    assert 1e-4 < statistics.median(rates) < 1e-2
    assert {trial.params["N"] for trial in trials} == {1, 2, 3}


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_small_space_is_used_up_without_repeats(method):
    plan = Plan(
        sweep_of(search={"method": method, "samples": 9, "space": {"A": [1, 2]}}), [], set()
    )
    while plan.extend():
        pass
    assert sorted(trial.params["A"] for trial in plan.trials) == [1, 2]


def test_optuna_closes_in_on_the_optimum_and_avoids_failures():
    space = {"X": {"low": -10.0, "high": 10.0}, "C": [[1], "crash"]}
    sweep = sweep_of(minimize="loss", search={"method": "optuna", "samples": 40, "space": space})
    plan = Plan(sweep, [], set())
    while trials := plan.extend():
        (trial,) = trials
        crashes = trial.params["C"] == "crash"
        trial.status = Status.CRASHED if crashes else Status.FINISHED
        trial.value = None if crashes else abs(trial.params["X"] - 4)
    late = [trial.value for trial in plan.trials[20:] if trial.value is not None]
    assert len(late) >= 13
    assert statistics.median(late) < 3.5  # random draws give 5, and ten of them would crash


def test_the_median_rule_compares_equal_steps_of_other_settings():
    progress = Progress(sweep_of(early_stopping={"min_trials": 1, "after_step": 2}))
    early, twin, late = (trial_of(str(n), 0, X=n // 2, SEED=n) for n in range(3))

    def report(trial, step, value):
        line = json.dumps({"step": step, "mean_reward": value}).encode()
        for part in (b"noise\n", line[:9], line[9:] + b"\n"):
            progress.add(trial, part)
        return progress.reason_to_stop(trial)

    assert not any(report(early, step, 10 * step) for step in (1, 2, 3))
    assert not report(twin, 2, 0)
    assert not report(late, 1, 0)
    assert not report(late, 2, 21)
    assert "median of 30" in report(late, 3, 5)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", ""])
def test_a_sandbox_cannot_name_a_file_outside_its_folder(tmp_path, name):
    with pytest.raises(RunError, match="outside"):
        destination(tmp_path / "files", name)


def test_a_log_hides_a_secret_split_over_reads_and_keeps_its_end(monkeypatch, capsys):
    monkeypatch.setenv("PASS", "open-sesame")
    monkeypatch.setattr(relay, "MAX_LOG_BYTES", 1000)
    log = relay.Log(["PASS"])
    for part in (b"it is open-", b"sesame\n", *[b"x" * 999 + b"\n"] * 500, b"the end"):
        log.add(part)
    log.close()
    text = "".join(json.loads(line)["log"] for line in capsys.readouterr().out.splitlines())
    assert text.startswith("it is <PASS>\n") and text.endswith("the end")
    assert len(text) < 70_000


def test_a_project_root_on_the_path_shows_its_code_only(tmp_path, monkeypatch):
    for name in ("pyproject.toml", ".env", "agent/__init__.py", "tool.py", "runs/log.txt"):
        destination(tmp_path, name).touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    shown = {path for path in mounts.packages() if path.is_relative_to(tmp_path)}
    assert shown == {tmp_path / "agent", tmp_path / "tool.py"}
