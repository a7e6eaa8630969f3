"""A newcomer's five tasks, with the docs' own commands. Only addresses and sizes are changed."""

import asyncio
import contextlib
import json
import re
import shutil
import urllib.request

import pytest
import yaml
from playwright.async_api import async_playwright

from surfrl.config.browsers import BrowsersConfig
from surfrl.host.chromium import find_chromium
from surfrl.host.ports import free_port
from surfrl.viewer.server import viewing
from tests import runs
from tests.doubles.judge import endpoint, half_of_the_answers
from tests.doubles.stock_omniboxes import stock_cluster
from tests.manual import ROOT, blocks, lines, run, start
from tests.processes import listening

# What shrinks a recipe for eight GPUs to two cores.
SMALL = [
    "model={name: tiny-qwen3-vl, dtype: float32, image_side: 128, lora_rank: 4}",
    "inference={engine: embedded, replicas: 1, threads: 1}",
    "learner={ranks: 1, nodes: 1, threads: 1, probe_tokens: 8}",
    "algorithm={epochs: 1, minibatches: 1}",
    *("run.steps=1", "eval.episodes=2", "browsers.pages=2", "tasks.max_steps=1"),
]


@contextlib.contextmanager
def running(command, folder, *more):
    with start(command, folder, *more) as process:
        try:
            yield process
        finally:
            process.terminate()


def block_with(page, language, text):
    return next(block for block in blocks(page, language) if text in block)


@pytest.mark.slow
def test_the_demo(tmp_path):
    demo, test = lines(block_with("README.md", "sh", "make demo"))
    assert test in (ROOT / ".ci/run").read_text()
    run(demo, ROOT, f"ARGS=run.dir={tmp_path} run.steps=1 eval.episodes=2 collect.episodes=4")
    assert runs.summary(tmp_path)["status"] == "finished"


def test_train_look_export_and_play(tmp_path):
    _, train, view, export = lines(block_with("README.md", "sh", "surfrl train smoke"))
    run(train, tmp_path, *runs.BRIEF)
    with running(view, tmp_path, "--no-open") as viewer:
        url = re.search(r"http://127\.0\.0\.1:\d+\S*", viewer.stdout.readline())[0]
        assert b"surfrl" in urllib.request.urlopen(url, timeout=60).read()
    run(export, tmp_path)
    compare, serve, call = lines(block_with("README.md", "sh", "serve agent"))
    assert "B less A" in run(compare, tmp_path)
    port = str(free_port())
    with running(serve.replace("8080", port).rstrip("& "), tmp_path) as server:
        runs.until(lambda: listening(int(port)) or server.poll() is not None)
        answer = run(call.replace("8080", port), tmp_path, "--silent", "--noproxy", "localhost")
        assert json.loads(answer)["page_reward"] in (-1, 1)
    (tmp_path / "runs/smoke").rename(tmp_path / "runs/miniwob")
    for command in lines(blocks("docs/training.md", "sh")[1]):
        if "runs/" in command or "random" in command:  # the others need a download or a server
            assert "%" in run(command, tmp_path, "eval.episodes=2")
    readme = block_with("README.md", "python", "Agent")
    own, on_a_page, at_once, _ = blocks("docs/using.md", "python")
    chromium = f"launch(executable_path={str(find_chromium(BrowsersConfig()))!r})"
    (tmp_path / "use.py").write_text(
        readme + own + at_once + on_a_page.replace("launch()", chromium)
    )
    first, played, rewards, step = run("python use.py", tmp_path).splitlines()
    assert re.fullmatch(r'Click on the "\w+" button\. \(.+\) \S+', played)
    assert first.endswith("1.0")
    assert rewards.count(",") == 3 and step in ("1 click Save False", "1 click Delete True")


def test_ones_own_application(tmp_path):
    example = shutil.copytree(
        ROOT / "examples/django", tmp_path / "examples/django", ignore=lambda *_: ["state"]
    )
    assert block_with("README.md", "yaml", "sites:") in (example / "django.yaml").read_text()
    prepare, train = lines(block_with("README.md", "sh", "django"))
    run(prepare, tmp_path)
    brief = ["run.steps=1", "eval.episodes=1", "tasks.max_steps=1", "browsers.pages=1"]
    run(train, tmp_path, *brief, "rollout={group_size: 2, oversampling: 1}")
    after = runs.summary(tmp_path / "runs/django")["eval"]["after"]
    assert after["episodes"] > after["unscored"] == 0


def test_a_site_tasks_and_reward_of_ones_own(tmp_path):
    port, shop = free_port(), tmp_path / "examples/shop"
    shutil.copytree(ROOT / "examples/shop", shop)
    tasks = shop / "carts.jsonl"
    tasks.write_text(tasks.read_text().replace(":8700", f":{port}"))
    reward = shop / "reward.py"
    reward.write_text(
        reward.read_text().replace("    if not", "    open('called', 'w')\n    if not")
    )
    serve, train = lines(blocks("examples/shop/README.md", "sh")[0])
    settings = re.search(r"`(tasks.train=\S*carts.*?)`", (shop / "README.md").read_text())[1]
    with running(serve.rstrip("& "), tmp_path, "--port", port) as server:
        assert str(port) in server.stdout.readline()
        run(
            f"{train} {settings}",
            tmp_path,
            "run.steps=1",
            "rollout.oversampling=1",
            "eval.episodes=1",
        )
    after = runs.summary(tmp_path / "runs/shop")["eval"]["after"]
    assert (tmp_path / "called").exists() and after["episodes"] > after["unscored"] == 0


def test_a_loss_of_ones_own(tmp_path):
    [code], [command] = blocks("docs/algorithms.md", "python"), blocks("docs/algorithms.md", "sh")
    (tmp_path / "my_loss.py").write_text(
        code.replace("    return", "    open('called', 'w')\n    return")
    )
    run(*lines(command), tmp_path, *runs.BRIEF, "eval.episodes=0")
    assert (tmp_path / "called").exists()
    assert runs.metrics(tmp_path / "runs/my-loss")[0]["grad_norm"] > 0


async def test_a_webgym_set_up(tmp_path, monkeypatch):
    keys, *commands = lines(blocks("docs/webgym.md", "sh")[0])
    for name in re.findall(r"(\w+)=", keys):
        monkeypatch.setenv(name, "a test key")
    for name in ("train.jsonl", "test.jsonl"):
        shutil.copy(ROOT / "examples/shop" / name, tmp_path)
    async with stock_cluster("a test key") as cluster:
        [settings] = blocks("docs/webgym.md", "yaml")
        (tmp_path / "mine.yaml").write_text(settings.replace("http://master:7000", cluster.url))
        with endpoint() as judge:
            judge.holds = half_of_the_answers
            small = [*SMALL, f"judge.url={judge.url}", "rollout.groups_per_step=8"]
            small += ["agent={grammar: true, actions: [answer], text_chars: 8}"]
            for command in commands:
                await asyncio.to_thread(run, command, tmp_path, *small * ("mine.yaml" in command))
    [step] = runs.metrics(tmp_path / "runs/mine")
    assert step["success_rate"] > 0 and step["grad_norm"] > 0
    assert cluster.commands and not cluster.held()
    async with viewing([tmp_path / "runs/mine"]) as address, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_chromium(BrowsersConfig()))
        page = await browser.new_page()
        await page.goto(f"{address}#/episodes?result=success")
        await page.locator(".card").first.click(timeout=90_000)
        await page.locator(".finding.success").first.wait_for(timeout=90_000)  # the judge's
        assert await page.locator(".token").count() and await page.locator(".prompt pre").count()


def test_the_cluster_plan_runs_on_one_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("SURFRL_TOKEN", "a test token")
    [plan], (*servers, train) = (
        blocks("docs/gpus.md", "yaml"),
        lines(blocks("docs/gpus.md", "sh")[-1]),
    )
    settings, ports = yaml.safe_load(plan), {}
    for name, addresses in settings["services"].items():
        first = addresses[0] if isinstance(addresses, list) else addresses
        port = ports[first.rpartition(":")[2]] = free_port()
        settings["services"][name] = f"127.0.0.1:{port}"
    settings["rpc"]["host"], settings["checkpoints"]["url"] = "127.0.0.1", "store"
    (tmp_path / "cluster.yaml").write_text(json.dumps(settings))
    small = [*SMALL, "tasks={train: pixels/colour, eval: []}", "optimizer.warmup_steps=0"]
    small += ["agent={mode: names, grammar: true, actions: [click]}", "rollout.groups_per_step=2"]
    with contextlib.ExitStack() as stack:
        for command in servers:
            moved = re.sub(r"(?<=--port )\d+", lambda port: str(ports[port[0]]), command)
            stack.enter_context(running(moved, tmp_path, *small))
        runs.until(lambda: all(map(listening, ports.values())), 120)
        run(train, tmp_path, *small)
    assert runs.metrics(tmp_path / "runs/cluster")[0]["grad_norm"] > 0
    assert [log.name for log in (tmp_path / "runs/cluster/logs").iterdir()] == ["coordinator.log"]


def test_the_first_sweep(tmp_path):
    (tmp_path / "train.py").write_text(
        "import json, os\n"
        "json.dump({'mean_reward': int(os.environ['SEED'])}, open('training_summary.json', 'w'))"
    )
    (tmp_path / "lr.yaml").write_text(blocks("docs/sweeps.md", "yaml")[0])
    run("surfrl sweep lr.yaml", tmp_path)
    assert (tmp_path / "sweeps/lr/results.json").exists()
    shutil.rmtree(tmp_path / "sweeps")
    (tmp_path / "sweep.py").write_text(*blocks("docs/sweeps.md", "python"))
    assert float(run("python sweep.py", tmp_path).split()[-1]) == 1.5
