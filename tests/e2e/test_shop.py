"""The example shop, through the command line, with Chromium and a judge on loopback."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.doubles.judge import completion, endpoint, half_of_the_answers
from tests.processes import surfrl

EXAMPLE = Path(__file__).parents[2] / "examples" / "shop"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with the example's task files, pointed at a running shop."""
    folder = tmp_path_factory.mktemp("shop")
    command = [sys.executable, EXAMPLE / "server.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            for file in (*EXAMPLE.glob("*.jsonl"), *EXAMPLE.glob("*.csv")):
                text = file.read_text().replace("http://127.0.0.1:8700", url)
                (folder / file.name).write_text(text)
            yield folder
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("algorithm", "mode"),
    [
        ("grpo", "marks"),
        pytest.param("filtered_bc", "coordinates", marks=pytest.mark.slow),
        pytest.param("grpo", "coordinates", marks=pytest.mark.slow),
        pytest.param("filtered_bc", "marks", marks=pytest.mark.slow),
    ],
)
def test_a_webgym_file_trains_and_evaluates(shop, tmp_path, algorithm, mode):
    with endpoint() as judge:
        judge.holds = half_of_the_answers
        result = surfrl(
            *("train", EXAMPLE / "shop.yaml", f"run.dir={tmp_path}", "run.steps=1"),
            *(f"tasks.train={shop}/train.jsonl", f"tasks.eval={shop}/test.jsonl"),
            *(f"algorithm.name={algorithm}", f"agent.mode={mode}", "agent.actions=[click,answer]"),
            *("rollout.max_staleness=0", "eval.episodes=2", f"judge.url={judge.url}"),
        )
    assert result.returncode == 0, result.stderr
    (metrics,) = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert metrics["success_rate"] > 0 and metrics["grad_norm"] > 0
    assert metrics["logprob_gap"] < 1e-3
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "finished"
    assert [summary["eval"][when]["episodes"] for when in ("before", "after")] == [2, 2]
    assert 0 < summary["judge"]["calls"] <= len(judge.requests)
    assert summary["judge"]["failures"] == 0
    assert any("fact_1" in request.keys for request in judge.requests)
    assert Image.open(io.BytesIO(judge.requests[0].images[0])).size == (1280, 768)


# What a policy that knows the shop does at each step: an action, an element's line, and arguments.
ORDER = [
    ("type", '"Search the shop"', {"text": "kettle"}),
    ("click", 'link "Iron kettle"', {}),
    ("type", '"Quantity', {"text": "3", "press_enter": False}),
    ("click", '"Add to cart"', {}),
    ("click", '"Check out"', {}),
    ("type", '"Name', {"text": "Sam <b>"}),
    ("answer", None, {"text": "$130"}),
]


def shopper(request):
    turn = request.body["messages"][-1]["content"]
    action, element, arguments = ORDER[int(re.search(r"Step (\d+)", turn)[1]) - 1]
    arguments = {"action": action, **arguments}
    if element:
        target = json.loads(re.search(rf"(?m)^(\[[\d, ]+\]) .*{element}", turn)[1])
        arguments |= {"element_id": target[0]} if len(target) == 1 else {"coordinate": target}
    name = re.search(r'"name": "(\w+)"', request.system)[1]
    return completion(
        f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    )


@pytest.mark.parametrize("mode", [pytest.param("marks", marks=pytest.mark.slow), "coordinates"])
def test_a_policy_that_knows_the_shop_passes_only_the_task_that_it_does(shop, tmp_path, mode):
    url = json.loads((shop / "test.jsonl").read_text().splitlines()[0])["website"]
    (tmp_path / "orders.csv").write_text(
        "instruction;url;difficulty;expect_url;expect_selector;expect_text;expect_answer\n"
        f"Order three kettles;{url};easy;/order;main;Sam <b>. Delivery: standard. 3 x Iron;$130\n"
        f"Order two kettles;{url};hard;/order;#items;2 x Iron kettle;\n"
    )
    with endpoint() as policy:
        policy.reply = shopper
        result = surfrl(
            *("eval", "shopper", f"eval.endpoint={policy.url}", f"run.dir={tmp_path}/run"),
            *(f"tasks.eval={tmp_path}/orders.csv", f"agent.mode={mode}", "agent.screenshots=false"),
            "browsers.pages=2",
        )
    assert result.returncode == 0, result.stderr
    levels = json.loads((tmp_path / "run/summary.json").read_text())["eval"]["after"][
        "by_difficulty"
    ]
    assert {level: rate["success_rate"] for level, rate in levels.items()} == {"easy": 1, "hard": 0}
