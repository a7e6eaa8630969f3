import asyncio
import collections
import contextlib
import json
import random
from pathlib import Path

import pytest
import structlog

from surfrl.config.checkpoints import CheckpointsConfig
from surfrl.coordinator.clients.browsers import Browsers
from surfrl.coordinator.retention import kept_versions
from surfrl.coordinator.rollout import seeds
from surfrl.coordinator.stages import Meters
from surfrl.errors import InputError, RunError
from surfrl.runs.journal import Journal, Slot
from surfrl.v1.browsers_pb2 import Observation, OpenLeaseRequest
from surfrl.v1.episode_pb2 import OUTCOME_UNSCORED, Episode
from tests.doubles.simulated import Cluster, Delays, in_virtual_time, train

SMALL = ["run.steps=8", "rollout={group_size: 4, groups_per_step: 2}"]
WILD = Delays(spread=1.2, ending=0.3)


@pytest.fixture(autouse=True)
def quiet():
    with structlog.testing.capture_logs():
        yield


def run(cluster, folder, *overrides):
    return in_virtual_time(train(cluster, folder, *SMALL, *overrides))


def batches_of(journal, steps=8):
    return [journal.batch(step) for step in range(1, steps + 1)]


def test_a_slow_learner_is_told_the_next_steps_screenshots(tmp_path):
    cluster = Cluster(Delays(train=100))
    run(cluster, tmp_path, "rollout.max_staleness=2")
    for step in range(3, 8):
        following = cluster.requests[step + 1].examples
        shown = {image for example in following for image in example.sample.images}
        assert shown and set(cluster.requests[step].next_images) == shown


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_no_token_is_staler_than_the_bound_and_no_group_is_wasted(tmp_path, bound):
    cluster = Cluster(WILD)
    lines = run(cluster, tmp_path, f"rollout.max_staleness={bound}")
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert min(bound, 1) <= max(line["staleness_max"] for line in lines) <= bound
    for step, batch in enumerate(batches_of(cluster.journal), 1):
        assert len(batch) >= 8
        for episode, _, _ in batch:
            versions = [each.sample.version for each in cluster.journal.episode(episode).steps]
            assert step - 1 - bound <= min(versions) and max(versions) < step
    assert cluster.journal.query("SELECT DISTINCT fate FROM groups") == [("trained",)]


@pytest.mark.parametrize("bound", [0, 2])
def test_it_advances_when_most_groups_are_dropped(tmp_path, bound):
    cluster = Cluster(WILD, verdict=lambda page, count: count % 2 if page % 10 == 0 else 0)
    lines = run(cluster, tmp_path, f"rollout.max_staleness={bound}")
    assert len(lines) == 8
    assert sum(line["groups_dropped_share"] for line in lines) / 8 > 0.7


def test_a_crash_or_a_failed_reward_is_retried_and_never_a_zero(tmp_path):
    rng = random.Random(0)
    cluster = Cluster(WILD, crashes=0.1, verdict=lambda *_: rng.choice([None, 0.5, 1]))
    run(cluster, tmp_path, "rollout.retries=1")
    query = cluster.journal.query
    unscored = dict(query("SELECT id, final FROM episodes WHERE outcome = ?", OUTCOME_UNSCORED))
    assert set(unscored.values()) == {0, 1}
    trained = [member[0] for batch in batches_of(cluster.journal) for member in batch]
    assert not unscored.keys() & trained
    assert {cluster.journal.episode(each).reward for each in trained} == {0.5, 1}


def test_the_page_is_free_before_the_judge_is_asked(tmp_path):
    held = []
    cluster = Cluster(Delays(judge=100, ending=1, spread=0), pages=1)
    cluster.verdict = lambda page, count: held.append(len(cluster.leases)) or count % 2
    run(cluster, tmp_path, "run.steps=1")
    assert held == [0] * 8


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        (0, "equal rewards"),
        (None, "The reward function failed"),
        ("blocked", "every site blocks"),
    ],
)
def test_a_run_that_cannot_advance_says_why(tmp_path, verdict, cause):
    with pytest.raises(RunError, match=cause):
        run(Cluster(WILD, verdict=lambda *_: verdict), tmp_path, "rollout.stall_steps=2")


def test_a_policy_that_always_succeeds_finishes_with_a_warning(tmp_path):
    assert len(run(Cluster(WILD, verdict=lambda *_: 1), tmp_path, "rollout.stall_steps=2")) == 8
    assert "succeeded" in json.loads((tmp_path / "summary.json").read_text())["warnings"][0]


@pytest.mark.parametrize("bound", [0, 2])
def test_after_any_interruption_each_task_drawn_is_run_and_each_episode_counts_once(
    tmp_path, bound
):
    cluster = Cluster(WILD, verdict=lambda page, count: count % 2 if page % 3 else 1)
    rng, lines, interruptions = random.Random(bound), None, 0

    async def for_a_while():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(10, 150)):
                return await train(cluster, tmp_path, *SMALL, f"rollout.max_staleness={bound}")

    while (lines := in_virtual_time(for_a_while())) is None:
        interruptions += 1
    assert interruptions >= 3
    written = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert written == lines and [line["step"] for line in lines] == list(range(1, 9))
    journal = cluster.journal
    trained = [member[0] for batch in batches_of(journal) for member in batch]
    assert len(set(trained)) == len(trained)
    sizes = collections.Counter(entry.group for entry in journal.entries("train", 0))
    accounted = [group for (group,) in journal.query("SELECT id FROM groups WHERE step")]
    assert {sizes[group] for group in accounted} == {4} and lines[-1]["episodes"] == 4 * len(
        accounted
    )
    unused = journal.groups_of(None)
    assert len(accounted) + len(unused) == journal.groups_drawn()
    assert all(version + bound >= 8 for _, _, version, _ in unused)


def test_a_page_that_opens_after_its_episode_was_cancelled_is_given_back():
    async def cancel_while_opening():
        cluster = Cluster(Delays(reset=1, spread=0), pages=1)
        browsers = Browsers([cluster], "run", 900, Meters())
        await browsers.start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5), browsers.lease(OpenLeaseRequest()):
                pytest.fail("the page opened too early")
        assert cluster.leases
        await browsers.close()
        assert not cluster.leases

    in_virtual_time(cancel_while_opening())


def test_cloning_replays_only_successes_and_prefers_the_newest(tmp_path):
    cluster = Cluster(WILD)
    run(cluster, tmp_path, "algorithm.name=filtered_bc", "run.steps=30", "rollout.max_staleness=0")
    rows = cluster.journal.query(
        "SELECT e.id, step, reward FROM episodes e JOIN groups g ON grp = g.id"
    )
    made, ages = {id: (step, reward) for id, step, reward in rows}, collections.Counter()
    for step in range(4, 31):
        for episode, weight, _ in cluster.journal.batch(step):
            assert made[episode][1] == weight == 1
            ages[step - made[episode][0]] += 1
    assert sorted(ages) == [0, 1, 2, 3] and ages[0] > ages[1] > ages[2] > ages[3]


def test_no_training_run_sees_a_held_out_page():
    training = max(seeds.training_page(seed, group) for seed in range(5) for group in range(2000))
    held_out = {seeds.held_out_page(0, "task", repeat) for repeat in range(2000)}
    validation = {seeds.validation_page(0, "task", repeat) for repeat in range(2000)}
    assert len(held_out | validation) == 4000 and min(held_out | validation) > training


def test_retention_keeps_the_last_the_best_and_every_nth():
    lines = [{"success_rate": 0.9 if step == 4 else 0.1} for step in range(1, 13)]
    settings = CheckpointsConfig(keep_last=3, keep_best=1, keep_every=5)
    assert kept_versions(range(13), lines, settings) == {0, 3, 5, 10, 11, 12}


def test_a_screenshot_goes_only_when_nothing_kept_shows_it(tmp_path):
    journal = Journal(tmp_path, write=True)
    shown = [
        ("train", 1, "old"),
        ("train", 1, "again"),
        ("train", 9, "again"),
        ("train", 2, "best"),
    ]
    shown += [("train", 1, "judged"), ("before", 0, "judged")]
    for number, (phase, version, digest) in enumerate(shown):
        episode = Episode(last=Observation(screenshot=digest))
        journal.add_episode(Slot(phase, 0, number, 0), episode, "", "", version, True)
    assert journal.forget_screenshots(before=5, keep=[2]) == ["old"]


def test_an_algorithm_that_compares_needs_two_episodes(tmp_path):
    with pytest.raises(InputError, match="at least 2"):
        run(Cluster(WILD), tmp_path, "rollout.group_size=1")


def test_metrics_give_the_mean_reward_the_length_and_the_malformed_share(tmp_path):
    class Mumbling(Cluster):
        async def reply(self, turn):
            reply = await super().reply(turn)
            reply.truncated = "Done so far" not in turn.messages[-1].parts[-1].text
            return reply

    cluster = Mumbling(Delays(ending=1), verdict=lambda page, count: 0.5 + count % 2 / 2)
    line = run(cluster, tmp_path)[0]
    assert (line["success_rate"], line["reward_mean"]) == (0.5, 0.75)
    assert (line["episode_steps"], line["malformed_share"]) == (2, 0.5)


def test_validation_has_its_own_episodes_and_its_best_version_is_kept(tmp_path):
    cluster = Cluster(WILD)
    cluster.verdict = lambda page, count: count % 2 if page < 2**30 else float(cluster.version == 4)
    settings = ["run.steps=12", "eval={every: 2, episodes: 6, validation_episodes: 5}"]
    rng, lines = random.Random(0), None

    async def for_a_while():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(30, 300)):
                return await train(cluster, tmp_path, *SMALL, *settings)

    while lines is None:
        lines = in_virtual_time(for_a_while())
    written = [json.loads(line) for line in (tmp_path / "evals.jsonl").read_text().splitlines()]
    expected = [(step, float(step == 4), 5) for step in range(2, 13, 2)]
    assert [(e["step"], e["success_rate"], e["episodes"]) for e in written] == expected
    assert cluster.record.summary.best == 4

    def pages(phase, version):
        return {cluster.journal.episode(e.id).seed for e in cluster.journal.entries(phase, version)}

    assert pages("validation", 2) == pages("validation", 12)
    assert not pages("validation", 12) & pages("after", 12)


def test_the_best_version_outlives_pruning(tmp_path):
    class Saving(Cluster):
        async def versions(self, run, kind):
            return sorted(self.published)

    cluster = Saving(WILD)
    cluster.verdict = lambda page, count: count % 2 if page < 2**30 else float(cluster.version == 2)
    run(cluster, tmp_path, "eval.every=2", "eval.validation_episodes=2", "checkpoints.keep_best=0")
    assert cluster.published == {2, 6, 7, 8}


def test_a_time_budget_ends_training_and_the_last_version_is_evaluated(tmp_path):
    cluster = Cluster(WILD)
    lines = run(cluster, tmp_path, "run.steps=1000", "run.max_minutes=10", "eval.episodes=2")
    summary = cluster.record.summary
    assert 1 < len(lines) < 100 and summary.eval.after.version == len(lines) == cluster.version
    assert "run.max_minutes=10" in summary.warnings[-1]


def test_an_algorithm_in_a_file_of_ones_own_gives_the_advantages(tmp_path):
    example = Path(__file__).parents[2] / "examples/extending/algorithm.py"
    cluster = Cluster(WILD)
    run(cluster, tmp_path, "run.steps=1", f"algorithm.name={example}:LeaveOneOut")
    for episode, advantage, _ in cluster.journal.batch(1):
        # Two of a group's four succeed.
        assert advantage == pytest.approx(
            2 / 3 if cluster.journal.episode(episode).reward else -2 / 3
        )


def test_draws_go_to_the_task_that_teaches_and_a_resume_remembers_which(tmp_path):
    class OneTeaches(Cluster):
        async def score(self, task, episode, page, screenshots):
            await super().score(task, episode, page, screenshots)
            episode.reward *= task.website == "pixels/colour"

    others = [f"miniwob/click-{name}" for name in ("button", "link", "tab", "pie", "test", "menu")]
    settings = [f"tasks.train={[*others, 'pixels/colour']}", "rollout.max_staleness=0"]
    settings += ["tasks={focus: true, focus_share: 0.75}", "rollout.groups_per_step=1"]
    cluster = OneTeaches(WILD)
    for steps in range(1, 13):  # each step is a resume
        lines = run(cluster, tmp_path, *settings, f"run.steps={steps}")
    assert max(line["groups"] for line in lines[1:]) == 2
