"""Where the time goes, and what to add."""

import time

from surfrl.runs.summary import Stages

_SATURATED = 0.85
_ADVICE = {
    "learner": "Add learner ranks, or lower algorithm.epochs.",
    "inference": "Add inference replicas, or shorten prompts with model.image_side, agent.history.",
    "browsers": "Add browser nodes, or raise browsers.pages if their cores have room.",
    "judge": "Raise the judge's rate limit, or use a faster judge.",
    "staleness": "No stage is full: steps wait for their slowest episodes. Raise "
    "rollout.max_staleness or rollout.groups_per_step.",
}


class Gauge:
    """Integrates over time how many users are inside its `with` block."""

    def __init__(self) -> None:
        self._level, self._since = 0, time.monotonic()
        self.user_seconds = self.busy_seconds = 0.0

    def __enter__(self) -> None:
        self.update(1)

    def __exit__(self, *_: object) -> None:
        self.update(-1)

    def update(self, change: int = 0) -> None:
        now = time.monotonic()
        self.user_seconds += self._level * (now - self._since)
        self.busy_seconds += bool(self._level) * (now - self._since)
        self._level, self._since = self._level + change, now


class Meters:
    def __init__(self) -> None:
        self.leases, self.browsers, self.inference = Gauge(), Gauge(), Gauge()
        self.judge, self.learner = Gauge(), Gauge()
        self.restart()

    def restart(self) -> None:
        self._start = time.monotonic()
        for gauge in self._all():
            gauge.update()
            gauge.user_seconds = gauge.busy_seconds = 0.0

    def report(self, pages: int) -> Stages:
        for gauge in self._all():
            gauge.update()
        elapsed = max(time.monotonic() - self._start, 1e-9)
        busy = {
            "browsers": self.leases.user_seconds / max(pages, 1) / elapsed,
            "inference": self.inference.busy_seconds / elapsed,
            "judge": self.judge.busy_seconds / elapsed,
            "learner": self.learner.busy_seconds / elapsed,
        }
        spent = {
            name: getattr(self, name).user_seconds for name in ("browsers", "inference", "judge")
        }
        total = max(sum(spent.values()), 1e-9)
        slowest = max(spent, key=spent.__getitem__)
        if busy["learner"] >= _SATURATED:
            bottleneck = "learner"
        elif busy["browsers"] >= _SATURATED or spent[slowest] / total >= 0.6 <= busy[slowest]:
            bottleneck = slowest
        else:
            bottleneck = "staleness"
        return Stages(
            busy={name: round(min(share, 1), 3) for name, share in busy.items()},
            episode_time={name: round(seconds / total, 3) for name, seconds in spent.items()},
            bottleneck=bottleneck,
            advice=_ADVICE[bottleneck],
        )

    def _all(self) -> list[Gauge]:
        return [self.leases, self.browsers, self.inference, self.judge, self.learner]
