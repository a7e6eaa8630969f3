"""The learner and a replica in this process, around a real store."""

import asyncio
import contextlib

import pytest
import torch
from safetensors.torch import load_file

from surfrl.errors import InputError, RunError
from surfrl.inference.replica import Replica
from surfrl.models import weights
from surfrl.v1.checkpoints_pb2 import KIND_STATE, KIND_WEIGHTS, VersionId
from surfrl.v1.learner_pb2 import Example
from tests.learning import course_of, sample, start_engine, written
from tests.models import png, prompt_of, turn
from tests.processes import service

QUICK = "learner.probe_tokens=8"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with service("checkpoints", f"checkpoints.url={tmp_path_factory.mktemp('store')}") as running:
        yield running.address


def examples(course, version=-1):
    prompt = prompt_of(course.processor, "Go")
    return [
        Example(sample=written(prompt, [5, n], version=version), advantage=n - 6.5) for n in (6, 7)
    ]


async def published(course, number, folder):
    folder = folder / f"{course.run}-{number}"
    await course.store.fetch(VersionId(run=course.run, kind=KIND_WEIGHTS, number=number), folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


async def test_fresh_replies_give_the_gap_of_a_stale_or_empty_batch(store, tmp_path):
    async with course_of(store, tmp_path, QUICK) as course:
        await course.open()
        made = await sample(await start_engine(course.config), prompt_of(course.processor, "Go"), 0)
        empty = await course.train(1, fresh=[made])
        made.version = 1  # the weights are as they were
        stale = await course.train(2, examples(course), fresh=[made])
        for result in (empty, stale):
            assert result.compared_tokens == len(made.token_ids) and result.logprob_gap < 1e-4
        assert (empty.tokens, stale.tokens) == (0, 4) and stale.tokens_per_second > 0
        made.version, made.temperature = 2, 0.3
        with pytest.raises(RunError, match="Sampler and learner disagree"):
            await course.train(3, examples(course), fresh=[made])


async def test_an_example_whose_screenshot_is_lost_is_left_out_and_reported(store, tmp_path):
    async with course_of(store, tmp_path, QUICK) as course:
        await course.open()
        lost = written(prompt_of(course.processor, png(1)), [5], version=-1)
        result = await course.train(1, [*examples(course), Example(sample=lost, advantage=1)])
        assert (result.damaged_images, result.skipped_examples) == (lost.images, 1)
        assert result.tokens == 4


async def test_the_next_steps_screenshots_are_fetched_during_this_one(store, tmp_path, monkeypatch):
    async with course_of(store, tmp_path, QUICK) as course:
        await course.open()
        await course.store.put_blob(course.run, png(1))
        shown = written(prompt_of(course.processor, png(1)), [5], version=-1)
        await course.train(1, examples(course), next_images=[*shown.images, "0" * 64])
        await asyncio.wrap_future(course.trainer._ahead)
        course.trainer._pictures._recent.clear()
        monkeypatch.setattr(course.store, "get_blob", None)
        result = await course.train(2, [Example(sample=shown, advantage=1)])
        assert (result.tokens, result.skipped_examples) == (1, 0)


async def test_a_warm_starts_rate_can_fall_over_its_own_steps(store, tmp_path):
    rates = "warm_start={learning_rate: 0.01, schedule: cosine}"
    async with course_of(store, tmp_path, QUICK, rates) as course:
        await course.open(cloning_steps=2)
        rates = [(await course.train(step, examples(course))).learning_rate for step in (1, 2)]
        assert rates == pytest.approx([0.01, 0.005])


async def test_a_warm_start_clones_and_then_anchors_the_kl_term_across_a_resume(store, tmp_path):
    rates = ("warm_start.learning_rate=0.01", "optimizer={learning_rate: 0.004, warmup_steps: 2}")
    async with course_of(store, tmp_path, QUICK, *rates, "algorithm.kl=0.1") as course:
        await course.open(cloning_steps=2)
        await course.store.put_blob(course.run, png(1))
        grammar = " ?(red|green) button"
        taught = Example(prompt=[turn("user", png(1), "Go")], reply="red button", grammar=grammar)
        taught.advantage = 1
        ids, _ = course.processor.reply_ids(taught.reply, grammar)
        engine, prompt = (
            await start_engine(course.config),
            prompt_of(course.processor, png(1), "Go"),
        )
        drawn = [await sample(engine, prompt, n, 1, grammar, 20) for n in range(60)]
        same = next(each for each in drawn if list(each.token_ids) == ids)
        first, second = [await course.train(step, [taught]) for step in (1, 2)]
        assert first.loss == pytest.approx(-sum(same.logprobs) / len(ids), rel=1e-4)
        assert second.loss < first.loss and not first.HasField("logprob_gap")
        with pytest.raises(InputError, match="Only cloning"):
            await course.train(3, [taught])
        third, fourth = [await course.train(step, examples(course)) for step in (3, 4)]
        assert [each.learning_rate for each in (second, third, fourth)] == [0.01, 0.002, 0.004]
        assert third.kl == 0 < fourth.kl
        assert await course.open(cloning_steps=2, committed=3) == 3
        again = await course.train(4, examples(course))
        assert (again.kl, again.loss) == (fourth.kl, fourth.loss)


async def test_a_run_starts_from_the_weights_of_another_if_they_fit(store, tmp_path):
    async with course_of(store, tmp_path, QUICK) as course:
        await course.open()
        await course.train(1, examples(course))
        init = VersionId(run=course.run, kind=KIND_WEIGHTS, number=1)
        trained, untrained = [await published(course, number, tmp_path) for number in (1, 0)]
        course.run += "-next"
        await course.open(init=init)
        assert torch.equal(await published(course, 0, tmp_path), trained)
        assert not torch.equal(trained, untrained)
    (tmp_path / "other").mkdir()
    async with course_of(store, tmp_path / "other", QUICK, "model.lora_rank=2") as course:
        with pytest.raises(InputError, match=r"model\.init.*lora_rank"):
            await course.open(init=init)


async def test_training_goes_on_while_a_save_is_uploaded_and_the_save_is_of_its_own_step(
    store, tmp_path, monkeypatch
):
    async with course_of(store, tmp_path, QUICK, "learner.save_every=2") as course:
        upload, may_go = course.store.upload, asyncio.Event()

        async def held_back(run, path, base):
            if path.name.startswith("state"):
                await may_go.wait()
            return await upload(run, path, base)

        monkeypatch.setattr(course.store, "upload", held_back)
        await course.open()
        results = [await course.train(step, examples(course)) for step in (1, 2, 3)]
        assert await course.store.versions(course.run, KIND_STATE) == []
        may_go.set()
        assert await course.open(committed=3) == 2
        assert (await course.train(3, examples(course))).grad_norm == results[2].grad_norm


@contextlib.contextmanager
def fault(name, engine):
    """What an engine may do wrong while it reports success."""
    load = weights.load_tensors

    def load_most(tensors, folder):
        load({key: each for key, each in tensors.items() if ".1.self_attn.v_" not in key}, folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            *{
                "kept its old weights": (weights, "load_tensors", lambda *_: None),
                "only some tensors": (weights, "load_tensors", load_most),
                "prefix cache": (engine.batcher, "forget", lambda: None),
                "image cache": (engine.policy, "weights_changed", lambda: None),
            }[name]
        )
        yield


@pytest.mark.parametrize(
    "name",
    ["tiny-smolvlm", pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("whole", [False, True], ids=["lora", "whole"])
async def test_in_bfloat16_a_sound_run_goes_on_and_each_fault_is_caught_at_its_first_update(
    store, tmp_path, name, whole
):
    """At the `webgym` recipe's learning rate, where no update moves a score past the tolerance."""
    settings = [f"model.name={name}", "model.dtype=bfloat16", "optimizer.learning_rate=1e-6"]
    settings += ["model={lora_rank: 0, train_vision: true}"] * whole + ["learner.save_every=99"]
    faults = ["kept its old weights", "only some tensors", "prefix cache"] + ["image cache"] * whole
    async with course_of(store, tmp_path, QUICK, *settings) as course:
        engine, run, processor = await start_engine(course.config), course.run, course.processor
        (tmp_path / "replica").mkdir()
        replica = Replica(
            engine, processor, course.store, tmp_path / "replica", course.config.inference
        )
        prompt = prompt_of(processor, png(1), "What is it?")
        await course.store.put_blob(run, png(1))
        await course.open()
        await replica.load(run, 0)
        for step, wrong in enumerate([None, None, *faults], 1):
            made = await asyncio.gather(*(sample(engine, prompt, 9 * step + n) for n in range(4)))
            for each in made:
                each.version = step - 1
            batch = [Example(sample=each, advantage=n - 1.5) for n, each in enumerate(made)]
            assert (await course.train(step, batch)).logprob_gap < 0.1
            if wrong:
                with fault(wrong, engine), pytest.raises(RunError, match=wrong):
                    await replica.load(run, step)
            assert await replica.load(run, step) < 0.25
