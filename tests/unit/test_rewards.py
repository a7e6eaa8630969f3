from pathlib import Path

import pytest

from surfrl.config.loading import load_config
from surfrl.errors import InputError
from surfrl.rewards.scorer import Scorer
from surfrl.tasks.sources import load_tasks
from surfrl.tasks.task import Expectation, Task
from surfrl.v1.browsers_pb2 import Observation, ReadPageResponse
from surfrl.v1.episode_pb2 import OUTCOME_SCORED, OUTCOME_UNSCORED, Episode

SHOP = Path(__file__).parents[2] / "examples" / "shop"
OWN = Task("own", "Look", "https://shop.example")
PAGE = ReadPageResponse(
    url="https://shop.example/item/12?q=blue+mug",
    text="Your  cart\n12 x Blue MUG",
    matches={"#total": "Total: $108", "#empty": ""},
)


@pytest.fixture
def scorer(tmp_path, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    yield lambda *overrides: Scorer(load_config(None, overrides), tmp_path / "judge.db")
    assert not (tmp_path / "judge.db").exists()


async def scored(scorer, task, page=None, **fields):
    scorer.check([task])
    episode = Episode(**fields)
    await scorer.score(task, episode, page, None)
    return episode


@pytest.mark.parametrize(("raw", "reward"), [(1, 1), (0.9, 0), (-1, 0), (None, 0)])
async def test_only_a_builtin_pages_full_reward_is_a_success(scorer, raw, reward):
    (task,) = load_tasks("pixels/colour")
    episode = await scored(scorer(), task, last=Observation(reward=raw))
    assert (episode.outcome, episode.reward) == (OUTCOME_SCORED, reward)
    assert scorer().selectors(task) is None and scorer().usage() == {}


@pytest.mark.parametrize(
    ("expect", "reward"),
    [
        ({"url": "/item/12"}, 1),
        ({"url": "/item/1"}, 0),
        ({"url": "q=Blue%20mug"}, 1),
        ({"text": "cart 12 x blue mug"}, 1),
        ({"text": "2 x Blue mug"}, 0),
        ({"selector": "#empty"}, 1),
        ({"selector": "#missing"}, 0),
        ({"selector": "#total", "text": "$108"}, 1),
        ({"selector": "#total", "text": "mug"}, 0),
        ({"answer": "twelve"}, 1),
        ({"answer": "twelve mugs"}, 0),
        ({"url": "/cart", "answer": "twelve"}, 0),
    ],
)
async def test_page_checks_need_no_judge(scorer, expect, reward):
    task = OWN._replace(expect=Expectation(**expect))
    selectors = scorer().selectors(task)
    assert bool(selectors) == ("selector" in expect)
    page = None if selectors is None else PAGE
    episode = await scored(scorer(), task, page, answer=' "Twelve."', last={"url": PAGE.url})
    assert (episode.outcome, episode.reward) == (OUTCOME_SCORED, reward)
    assert len(episode.findings) == len(expect)


async def test_a_page_that_was_not_read_is_no_zero(scorer):
    episode = await scored(scorer(), OWN._replace(expect=Expectation(text="mug")))
    assert episode.outcome == OUTCOME_UNSCORED


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (OWN, [], "only its instruction.*GEMINI_API_KEY.*expect_url"),
        (OWN._replace(definite_answer="9"), [], "reference answer.*expect_answer"),
        (load_tasks(str(SHOP / "test.jsonl"))[0], [], "'shop-101' has a rubric"),
        (OWN, ["judge.key_variable=SURFRL_UNSET_KEY"], "Set SURFRL_UNSET_KEY"),
        (OWN._replace(definite_answer="9"), ["agent.actions=[click]"], "Add answer"),
        (OWN, ["tasks.reward=missing.py:reward"], "Cannot import"),
        (OWN, ["tasks.reward=os:getcwd"], "must take one argument"),
    ],
)
def test_a_task_that_could_not_be_scored_is_refused_before_the_run(
    scorer, task, overrides, message
):
    with pytest.raises(InputError, match=message):
        scorer(*overrides).check([task])


@pytest.mark.parametrize(
    ("source", "reward", "failure"),
    [
        ("def f(a): return a.answer == 'yes' and 'MUG' in a.text", 1, ""),
        ("async def f(a): return a.steps / 4", 0.25, ""),
        ("import numpy\ndef f(a): return numpy.float32(1) > 0", 1, ""),
        ("def f(a):\n  return 1 / 0", 0, "ZeroDivisionError('division by zero') (own.py, line 2)"),
        ("async def f(a): raise TimeoutError('mine')", 0, "TimeoutError('mine') (own.py, line 1)"),
        ("def f(a): raise SystemExit(3)", 0, "SystemExit(3)"),
        ("def f(a): pass", 0, "returned None"),
        ("def f(a): return float('nan')", 0, "returned nan"),
        ("def f(a): return -1", 0, "returned -1"),
    ],
)
async def test_a_function_gives_the_reward_and_its_faults_are_no_zero(
    scorer, tmp_path, source, reward, failure
):
    (tmp_path / "own.py").write_text(source)
    own = scorer(f"tasks.reward={tmp_path}/own.py:f")
    episode = await scored(own, OWN, PAGE, answer="yes", steps=[{}])
    assert episode.outcome == (OUTCOME_UNSCORED if failure else OUTCOME_SCORED)
    assert episode.reward == reward and failure in episode.failure


async def test_a_function_that_hangs_leaves_the_episode_unscored(scorer, tmp_path):
    (tmp_path / "own.py").write_text("import threading\ndef f(a): threading.Event().wait()")
    own = scorer(f"tasks.reward={tmp_path}/own.py:f", "tasks.reward_seconds=0.05")
    episode = await scored(own, OWN, PAGE)
    assert episode.outcome == OUTCOME_UNSCORED and "took more than 0.05 s" in episode.failure


async def test_the_example_function_gives_partial_credit(scorer):
    task = load_tasks(str(SHOP / "carts.jsonl"))[1]
    page = ReadPageResponse(url="http://127.0.0.1/cart", text="Your cart\n2 x Notebook\nTotal: $12")
    assert (await scored(scorer(f"tasks.reward={SHOP}/reward.py:cart"), task, page)).reward == 0.5
