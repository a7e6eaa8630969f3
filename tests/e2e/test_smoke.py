import asyncio
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from surfrl import api
from surfrl.launcher.export import fetch_version
from surfrl.models.processor import Processor
from surfrl.runs.folder import read_config
from tests import runs
from tests.learning import start_engine
from tests.models import png, prompt_of
from tests.processes import surfrl

SECRETS = {
    name: f"planted-{name.lower()}-7731"
    for name in ("SURFRL_TOKEN", "HF_TOKEN", "WANDB_API_KEY", "GEMINI_API_KEY", "CPU_CLUSTER_TOKEN")
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The recipe as it ships, made deterministic so that what is asserted of it cannot flake."""
    folder = tmp_path_factory.mktemp("smoke") / "run"
    offline = SECRETS | {"HF_HUB_OFFLINE": "1"}
    with runs.Training(folder, *runs.DETERMINISTIC, env=offline) as training:
        training.reach(1)
        training.services = json.loads((folder / "services.json").read_text())
        training.arguments = [each.cmdline() for each in training.survivors()]
        assert training.process.wait() == 0, training.output
    return training


def test_it_learns_from_pixels_through_five_processes(trained):
    result, lines = runs.summary(trained.folder), runs.metrics(trained.folder)
    assert len({entry["pid"] for each in trained.services.values() for entry in each}) == 5
    assert result["status"] == "finished" and result["steps"] == len(lines)
    assert result["eval"]["before"]["success_rate"] < 0.55
    assert result["eval"]["after"]["success_rate"] > 0.8
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert max(line["logprob_gap"] or 0 for line in lines) < 1e-4
    assert lines[0]["logprob_gap"] is not None
    assert Image.open(trained.folder / "curve.png").width > 500
    assert "pixels/colour" in trained.output and not (trained.folder / "services.json").exists()
    runs.until(lambda: not trained.survivors(), 30)


def test_it_cannot_learn_with_the_screenshot_blanked(tmp_path):
    # Python imports this in every service. The model then gets a white image of the same size.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if {'surfrl.inference', 'surfrl.learner'} & set(sys.orig_argv):\n"
        "    from PIL import Image\n"
        "    from surfrl.models.tokens import Picture\n"
        "    Picture.image = lambda self: Image.new('RGB', (self.width, self.height), 'white')\n"
    )
    blanked = {"PYTHONPATH": str(tmp_path)}
    settings = [*runs.DETERMINISTIC, "rollout.stall_steps=1000"]
    with runs.Training(tmp_path / "run", *settings, env=blanked) as training:
        assert training.process.wait() == 0, training.output
    assert runs.summary(training.folder)["eval"]["after"]["success_rate"] < 0.55


def test_no_secret_reaches_a_log_the_run_folder_or_an_argument(trained):
    files = [path for path in trained.folder.rglob("*") if path.is_file()]
    assert len([path for path in files if path.suffix == ".log"]) == 5
    seen = b"".join(path.read_bytes() for path in files)
    seen += (trained.output + json.dumps(trained.arguments)).encode()
    assert b"planted-" not in seen


def test_plain_transformers_gives_the_trained_policys_log_probabilities(trained, tmp_path):
    out, config = tmp_path / "agent", read_config(trained.folder)
    api.export(trained.folder, out)
    prompt, ids = prompt_of(Processor(config.model), png(1), "Click"), list(range(384))

    async def served():
        engine = await start_engine(config)
        untrained = await engine.score(prompt, ids)
        await fetch_version(
            config, runs.summary(trained.folder)["run"], config.run.steps, tmp_path / "v"
        )
        await engine.load(tmp_path / "v")
        return untrained, await engine.score(prompt, ids)

    untrained, expected = asyncio.run(served())
    processor = transformers.AutoProcessor.from_pretrained(out)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Click"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(png(1)))], return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForImageTextToText.from_pretrained(out)(**inputs).logits
    assert logits[0, -1].log_softmax(-1).tolist() == pytest.approx(expected, abs=1e-3)
    assert untrained != pytest.approx(expected, abs=0.1)
    played = api.play(out, "pixels/colour", "", "eval.temperature=0")
    assert played.page_reward == 1 and len(played.replies) == 1
    again = surfrl("export", trained.folder, out)
    assert again.returncode == 2 and "not empty" in again.stderr


def test_eval_scores_a_run_and_a_random_policy_with_intervals(trained, tmp_path):
    result = api.evaluate(trained.folder, "eval.episodes=12").eval.after
    assert result.episodes == 12 and result.interval[0] < result.success_rate > 0.7
    done = surfrl("eval", "random", "--config", "smoke", f"run.dir={tmp_path}", "eval.episodes=30")
    assert done.returncode == 0 and "pixels/colour" in done.stdout
    assert 0.1 < runs.summary(tmp_path)["eval"]["after"]["success_rate"] < 0.6


def test_compare_finds_the_gain_and_none_against_itself(trained):
    gain = api.compare(f"{trained.folder}@0", trained.folder)
    same = api.compare(trained.folder, trained.folder)
    assert gain.episodes == 48 and gain.low > 0 and same.low < 0 < same.high


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.lora_rank=8", "model.lora_rank"),
        ("run.seed=5", "run.seed"),
        ("run.steps=3", "run.steps"),
        ("tasks.train=[miniwob/click-link]", "tasks.train"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused_by_name(trained, change, named):
    before = runs.summary(trained.folder)
    done = surfrl("train", "smoke", f"run.dir={trained.folder}", *runs.DETERMINISTIC, change)
    assert done.returncode == 2 and named in done.stderr
    assert runs.summary(trained.folder) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smoke", "rollout.group_sise=4"], "rollout.group_size"),
        (["smoke", "rollout.temperature=-1"], "rollout.temperature"),
        (["smoke", "tasks.train=[miniwob/click-buton]"], "click-button"),
        (["smoke", "model.name=nonesuch"], "nonesuch"),
        (["smoke", "model.name=nobody/nonesuch"], "nobody/nonesuch"),
        (["smoke", "browsers.executable=/no/chromium"], "/no/chromium"),
        (["smok"], "smoke"),
    ],
)
def test_bad_input_gets_one_message_and_starts_nothing(tmp_path, arguments, message):
    done = surfrl("train", *arguments, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 2 and message in done.stderr
    assert done.stderr.count("\n") == 1 and not list(tmp_path.iterdir())


def test_a_run_whose_store_has_moved_says_how_to_name_it(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-format-1", tmp_path / "run")
    (run / "store").rename(tmp_path / "elsewhere")
    done = surfrl("export", run, tmp_path / "agent")
    assert done.returncode == 2 and "checkpoints.url=FOLDER" in done.stderr
    config = read_config(run, [f"checkpoints.url={tmp_path}/elsewhere"])
    asyncio.run(fetch_version(config, runs.summary(run)["run"], 2, tmp_path / "weights"))
    assert list((tmp_path / "weights").glob("*.safetensors"))


def test_two_replicas_get_their_weights_straight_from_a_sharded_learner(tmp_path):
    settings = ["inference={replicas: 2, receive: gloo}", "learner.ranks=2", "agent.mode=changes"]
    short = ["run.steps=3", "eval={episodes: 4, before: false}"]
    with runs.Training(tmp_path / "run", *settings, *short) as training:
        assert training.process.wait() == 0, training.output
    result = runs.summary(training.folder)
    assert result["eval"]["before"] is None and result["eval"]["after"]["version"] == 3
    assert not [warning for warning in result["warnings"] if "store" in warning]
    logs = [path.read_text() for path in training.folder.glob("logs/inference*")]
    assert len(logs) == 2 and all("version received" in each for each in logs)
    assert max(line["logprob_gap"] or 0 for line in runs.metrics(training.folder)) < 1e-4
