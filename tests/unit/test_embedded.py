import asyncio
import collections
import math
import re

import pytest
import torch
from safetensors.torch import save_file

from surfrl.errors import InputError
from surfrl.models import attention, weights
from tests.learning import sample, start_engine, tiny_config
from tests.models import png, prompt_of


@pytest.fixture
async def engine():
    return await start_engine(tiny_config())


async def test_a_group_computes_its_prompt_once_and_forced_tokens_cost_nothing(engine):
    prompt = prompt_of(engine.policy.processor, png(1), "A long task. " * 9)
    samples = await asyncio.gather(
        *(sample(engine, prompt, n, 1, "[xy]z{9}", 20) for n in range(8))
    )
    assert {engine.policy.processor.text(each.token_ids)[1:] for each in samples} == {"z" * 9}
    assert engine.batcher.computed_tokens == len(prompt.ids)


async def test_a_later_step_reuses_the_prefix_of_an_earlier_one_and_equals_a_cold_engine(engine):
    processor, history = engine.policy.processor, (png(1), "A long task. " * 9)
    first, second = prompt_of(processor, *history), prompt_of(processor, *history, png(2), "More")
    await sample(engine, first, 0, max_tokens=1)
    warm = await sample(engine, second, 0, max_tokens=1)
    assert engine.batcher.computed_tokens < len(second.ids) + 20
    cold = await sample(await start_engine(tiny_config()), second, 0, max_tokens=1)
    assert list(warm.logprobs) == pytest.approx(list(cold.logprobs), abs=1e-5)


async def test_batched_requests_equal_requests_alone(engine):
    prompts = [prompt_of(engine.policy.processor, png(n % 3), "x" * n) for n in range(1, 9)]
    together = await asyncio.gather(*(sample(engine, p, n) for n, p in enumerate(prompts)))
    alone = await start_engine(tiny_config("run.deterministic=true", "rollout.max_staleness=0"))
    for seed, (prompt, batched) in enumerate(zip(prompts, together, strict=True)):
        single = await sample(alone, prompt, seed)
        assert single.token_ids == batched.token_ids
        assert list(single.logprobs) == pytest.approx(list(batched.logprobs), abs=1e-4)


async def test_tokens_are_drawn_as_often_as_their_log_probabilities_say(engine):
    prompt = prompt_of(engine.policy.processor, "Pick")
    samples = await asyncio.gather(*(sample(engine, prompt, n, 0.7, "[a-d]") for n in range(1000)))
    counts = collections.Counter((each.token_ids[0], each.logprobs[0]) for each in samples)
    assert sum(math.exp(logprob) for _, logprob in counts) == pytest.approx(1, abs=1e-4)
    for (_, logprob), count in counts.items():
        assert count / 1000 == pytest.approx(math.exp(logprob), abs=0.05)


async def test_replies_match_the_grammar_and_temperature_zero_is_greedy(engine):
    prompt, grammar = prompt_of(engine.policy.processor, "Go"), " ?(ok|okay|né 世界)"
    for seed in range(12):
        reply = await sample(engine, prompt, seed, 1, grammar, 30)
        assert re.fullmatch(grammar, engine.policy.processor.text(reply.token_ids))
    assert len({tuple((await sample(engine, prompt, n, 0)).token_ids) for n in range(4)}) == 1


@pytest.mark.parametrize(
    "trained",
    ["model.lora_rank=4", "model.connector_rank=4", "model={lora_rank: 0, train_vision: true}"],
)
async def test_after_an_update_a_cached_prompt_and_image_equal_a_cold_engine(tmp_path, trained):
    warm, cold = [await start_engine(tiny_config(trained)) for _ in range(2)]
    prompt, ids = prompt_of(warm.policy.processor, png(1), "Go"), range(20)
    before = await warm.score(prompt, ids)
    changed = {
        name: tensor + 0.05 * torch.randn_like(tensor)
        for name, tensor in weights.version_tensors(warm.policy).items()
    }
    save_file(changed, tmp_path / "new.safetensors")
    for engine in (warm, cold):
        await engine.load(tmp_path)
    after = await warm.score(prompt, ids)
    assert after == await cold.score(prompt, ids)
    assert after != pytest.approx(before, abs=0.01)


async def test_a_reply_grows_its_keys_and_values_in_place(engine, monkeypatch):
    made, original = [], attention.Memory.__init__
    monkeypatch.setattr(attention.Memory, "__init__", lambda *a: made.append(original(*a)))
    prompt = prompt_of(engine.policy.processor, "Go")
    reply = await sample(engine, prompt, 0, grammar="[0-9]{100}", max_tokens=100)
    assert (len(reply.token_ids), len(made)) == (100, 2)


async def test_a_broken_image_fails_its_own_request_alone(engine):
    good, bad = (prompt_of(engine.policy.processor, data) for data in (png(1), png(2)[:200]))
    results = await asyncio.gather(
        sample(engine, good, 0), sample(engine, bad, 0), return_exceptions=True
    )
    assert results[0].token_ids and isinstance(results[1], InputError)
