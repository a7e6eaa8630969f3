"""`surfrl train` with a tiny Qwen3-VL, real Chromium and the engine under test."""

import json

from tests.processes import surfrl

STEPS = 4


def assert_trains(folder, engine, *overrides, bound):
    """Sampling overlaps with learning, so each update meets requests in flight."""
    result = surfrl(
        *("train", "smoke", f"run.dir={folder / 'run'}", f"run.steps={STEPS}"),
        *("model.name=tiny-qwen3-vl", f"inference.engine={engine}", "eval.episodes=4"),
        *("rollout.temperature=0.8", "rollout.groups_per_step=2", "rollout.max_staleness=1"),
        *(
            "rollout.oversampling=8",
            "learner.probe_tokens=160",
            f"algorithm.max_logprob_gap={bound}",
            *overrides,
        ),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    metrics = _lines(folder / "run" / "metrics.jsonl")
    gaps = [line["logprob_gap"] for line in metrics if line["logprob_gap"] is not None]
    events = _lines(folder / "run" / "logs" / "inference.log")
    proven = {event["version"] for event in events if event["event"] == "version loaded"}
    print(f"{engine}: logprob_gap {gaps}, proven versions {sorted(proven)}")
    assert len(metrics) == STEPS
    assert sum(line["grad_norm"] > 0 for line in metrics) >= 3
    assert proven == set(range(STEPS + 1))
    assert gaps
    assert max(gaps) < bound


def _lines(file):
    return [json.loads(line) for line in file.read_text().splitlines() if line.startswith("{")]
