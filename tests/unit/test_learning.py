import asyncio
import copy
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from surfrl.config.model import TINY_MODELS
from surfrl.errors import InputError, RunError
from surfrl.learner.batches import micro_batches
from surfrl.learner.optimiser import learning_rate
from surfrl.models import distribution, policy
from surfrl.models.processor import Processor
from tests.learning import Student, sample, start_engine, tiny_config, written
from tests.models import SEEING, png, prompt_of

GRAMMAR = r" ?(red|green|blue) button [a-c]{1,3}"


def mixed_batch(student):
    """Two groups, a later step that extends a prompt, and a prompt without an image."""
    chats = [("Go", png(1)), ("Go", png(2)), ("Go", png(1), "then", png(3)), ("No image",)]
    prompts = [prompt_of(student.processor, *chat) for chat in chats]
    samples = [written(p, ids) for p in prompts for ids in ([5, 6, 7], [5, 6, 8, 9], [10])]
    return student.minibatch(samples, [0.3, -0.2, -0.1] * 4, prompts)


@pytest.mark.parametrize("name", TINY_MODELS)
async def test_sampler_and_learner_agree_at_any_temperature_with_and_without_grammar(name):
    config = tiny_config(f"model.name={name}")
    engine = await start_engine(config)
    shown = [png(seed) if name in SEEING else f"Page {seed}. " * 9 for seed in (1, 2)]
    prompts = [prompt_of(engine.policy.processor, each, "Click") for each in shown]
    for temperature in (0.7, 1.6):
        for grammar in ("", GRAMMAR):
            samples = await asyncio.gather(
                *(sample(engine, prompts[n % 2], n, temperature, grammar, 16) for n in range(3))
            )
            student = Student(config)
            result = student.updater.step(1, [student.minibatch(samples, [0.1] * 3, prompts)])
            assert result.grad_norm > 0 and result.HasField("logprob_gap")
            assert result.logprob_gap < 1e-4


async def test_the_gap_shows_a_sampler_that_ignores_the_temperature():
    config = tiny_config()
    engine, student = await start_engine(config), Student(config)
    prompt = prompt_of(student.processor, png(1))
    made = await sample(engine, prompt, 0, temperature=1.0, max_tokens=20)
    made.temperature = 0.7
    assert student.updater.step(1, [student.minibatch([made], [1], [prompt])]).logprob_gap > 0.1


async def test_sampler_and_learner_stay_close_in_bfloat16():
    config = tiny_config("model.dtype=bfloat16", "model.name=tiny-qwen3-vl")
    engine, student = await start_engine(config), Student(config)
    prompt = prompt_of(student.processor, png(1))
    made = await sample(engine, prompt, 0, max_tokens=20)
    assert student.updater.step(1, [student.minibatch([made], [1], [prompt])]).logprob_gap < 0.03


def test_a_non_canonical_tokenisation_is_trained_as_it_was_sampled():
    student = Student(tiny_config())
    encode, prompt = student.processor.tokenizer.encode, prompt_of(student.processor, "Go")
    canonical, spelled = encode(" red"), [token for letter in " red" for token in encode(letter)]
    assert student.processor.text(spelled) == " red" and spelled != canonical
    mini = student.minibatch([written(prompt, spelled)], [1], [prompt])
    assert [choice.token for choice in mini.items[0].choices] == spelled
    other = student.minibatch([written(prompt, canonical)], [1], [prompt])
    assert not torch.allclose(student.gradient(mini), student.gradient(other))


@pytest.mark.parametrize("name", SEEING)
def test_another_screenshot_changes_the_gradient(name):
    student = Student(tiny_config(f"model.name={name}"))
    prompts = [prompt_of(student.processor, png(seed), "Go") for seed in (1, 1, 2)]
    first, same, other = (
        student.gradient(student.minibatch([written(p, [5, 6])], [1], [p])) for p in prompts
    )
    assert torch.equal(first, same)
    assert (first - other).norm() > 0.01 * first.norm()


@pytest.mark.parametrize("name", TINY_MODELS[:2])
@pytest.mark.parametrize(
    "trained", ["model.lora_rank=4", "model={lora_rank: 0, train_vision: true}"]
)
def test_the_gradient_depends_on_no_split_sharing_or_recomputation(name, trained):
    gradients = []
    for learner in (
        "{share_prefixes: false, micro_batch_tokens: 1}",
        "{share_prefixes: false, micro_batch_tokens: 200}",
        "{micro_batch_tokens: 60}",
        "{micro_batch_tokens: 10000, activation_checkpointing: true}",
    ):
        student = Student(tiny_config(f"model.name={name}", trained, f"learner={learner}"))
        gradients.append(student.gradient(mixed_batch(student)))
    for gradient in gradients[1:]:
        assert (gradient - gradients[0]).norm() < 1e-4 * gradients[0].norm()


def test_logits_in_pieces_give_the_same_gradient(monkeypatch):
    student = Student(tiny_config("model.lora_rank=0"))
    whole = student.gradient(mixed_batch(student))
    monkeypatch.setattr(distribution, "_ROWS_AT_ONCE", 5)
    torch.testing.assert_close(student.gradient(mixed_batch(student)), whole)


@pytest.mark.parametrize("name", ["tiny-qwen3-vl", "tiny-gemma3"])
def test_a_sampled_image_placeholder_is_trained_as_text(name):
    student = Student(tiny_config(f"model.name={name}"))
    prompt = prompt_of(student.processor, png(1))
    reply = [5, student.processor.image_id, student.processor.image_id, 6]
    assert student.gradient(student.minibatch([written(prompt, reply)], [1], [prompt])).norm() > 0


def test_an_episode_longer_than_a_micro_batch_is_computed_once():
    student = Student(tiny_config())
    prompts = [prompt_of(student.processor, png(1), "word " * 50 * n) for n in range(1, 5)]
    items = student.minibatch([written(each, [5, 6]) for each in prompts], [1] * 4, prompts).items
    assert [len(batch) for batch in micro_batches(items, 200, True, 1)[0]] == [4]
    assert [len(batch) for batch in micro_batches(items, 200, False, 1)[0]] == [1] * 4


def test_every_rank_gets_as_many_micro_batches_and_each_item_goes_once():
    items = mixed_batch(Student(tiny_config())).items
    for ranks in (1, 2, 3, 20):
        plans = micro_batches(items, 50, True, ranks)
        assert len({len(plan) for plan in plans}) == 1
        dealt = [id(item) for plan in plans for batch in plan for item in batch]
        assert sorted(dealt) == sorted(map(id, items))


@pytest.mark.parametrize(
    ("minibatches", "algorithm", "passes"),
    [
        (1, "{epochs: 1}", 1),
        (1, "{epochs: 3}", 3),
        (2, "{epochs: 1}", 3),
        (2, "{name: filtered_bc}", 2),
        (2, "{kl: 0.1}", 5),
    ],
)
def test_no_pass_is_run_whose_result_is_unused(minibatches, algorithm, passes):
    student, calls = Student(tiny_config(f"algorithm={algorithm}")), []
    student.forward.policy.decoder.register_forward_hook(lambda *_: calls.append(1))
    student.updater.step(5, [mixed_batch(student) for _ in range(minibatches)])
    assert len(calls) == passes


def test_a_frozen_tower_sees_each_screenshot_once_in_a_step_that_outgrows_the_cache(monkeypatch):
    monkeypatch.setattr(policy, "_FEATURE_CACHE_BYTES", 1)
    results = []
    for memory, runs in (("null", 3), ("0", 21)):
        student, calls = (
            Student(tiny_config("algorithm.epochs=3", f"learner.features_mib={memory}")),
            [],
        )
        tower = student.forward.policy.model.model.vision_model
        tower.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        results.append(student.updater.step(5, [mixed_batch(student), mixed_batch(student)]))
        assert len(calls) == runs
    assert results[0] == results[1]


def plain_logprobs(model, sample):
    """[reply tokens, vocabulary], by transformers' own forward."""
    ids = torch.tensor([[*sample.prompt_ids, *sample.token_ids]])
    return model(ids).logits[0, len(sample.prompt_ids) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "whole"])
def test_the_kl_and_entropy_terms_equal_their_formulas_on_a_second_model(rank):
    terms = "algorithm={name: filtered_bc, kl: 0.7, entropy: 0.3}"
    settings = ("model.name=tiny-text", f"model.lora_rank={rank}", "optimizer.max_grad_norm=1e9")
    student = Student(tiny_config(*settings, terms, "optimizer.learning_rate=0.01"))
    prompt = prompt_of(student.processor, "Go")
    samples = [written(prompt, [5, 6, 7]), written(prompt, [8, 9])]
    assert student.updater.step(1, [student.minibatch(samples, [1, 2], [])]).kl == 0

    start = transformers.AutoModelForCausalLM.from_pretrained(student.processor.folder)
    now = copy.deepcopy(student.forward.policy.model)
    now.set_attn_implementation("sdpa")
    now.zero_grad()
    own, first = (torch.cat([plain_logprobs(m, s) for s in samples]) for m in (now, start))
    picked = torch.arange(5), torch.tensor([5, 6, 7, 8, 9])
    ratio = (first[picked].detach() - own[picked]).exp()
    kl, entropy = ratio - 1 - ratio.log(), torch.distributions.Categorical(logits=own).entropy()
    loss = (-torch.tensor([1, 1, 1, 2, 2]) * own[picked] + 0.7 * kl - 0.3 * entropy).mean()
    loss.backward()

    result = student.updater.step(2, [student.minibatch(samples, [1, 2], [])])
    expected = [each.mean().item() for each in (loss, kl, entropy)]
    assert [result.loss, result.kl, result.entropy] == pytest.approx(expected, rel=1e-4)
    assert result.kl > 0.01
    for ours, theirs in zip(student.forward.parameters(), now.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_the_entropy_under_a_grammar_is_of_the_allowed_tokens_and_has_a_finite_gradient():
    states = torch.zeros(2, 4, requires_grad=True)
    masks = [np.array([1, 2, 3]), np.array([0, 7])]
    scores = distribution.score_chosen(states, torch.randn(8, 4), [1, 1], masks, [2, 7], True)
    scores.entropies.sum().backward()
    assert scores.entropies.tolist() == pytest.approx([math.log(3), math.log(2)])
    assert states.grad.isfinite().all()


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=12, unique_by=lambda x: round(x, 2)))
def test_top_k_and_top_p_keep_what_transformers_keeps(logits):
    scores = torch.tensor([logits]) + 0.011 * torch.tensor(logits).argsort().argsort()
    kept = distribution.likeliest(scores[0].log_softmax(-1).numpy(), 3, 0.9)
    scores = transformers.TopPLogitsWarper(0.9)(
        None, transformers.TopKLogitsWarper(3)(None, scores)
    )
    assert kept.tolist() == scores[0].isfinite().nonzero()[:, 0].tolist()


async def test_the_learner_reproduces_top_k_and_the_gap_shows_when_it_is_not_told():
    config = tiny_config()
    engine, prompt = await start_engine(config), prompt_of(Processor(config.model), png(1))
    made, gaps = await sample(engine, prompt, 0, max_tokens=20, top_k=2, top_p=0.99), []
    for _ in range(2):
        student = Student(config)
        gaps.append(student.updater.step(1, [student.minibatch([made], [1], [prompt])]).logprob_gap)
        made.ClearField("kept_counts")
    assert gaps[0] < 1e-4 and gaps[1] > 1


def test_one_rank_is_sharded_for_offloading_and_gives_the_same_gradient():
    plain = Student(tiny_config())
    try:
        offloaded = Student(tiny_config("learner.cpu_offload=true"))
        assert all(hasattr(each, "device_mesh") for each in offloaded.forward.parameters())
        results = [each.updater.step(5, [mixed_batch(each)]) for each in (plain, offloaded)]
    finally:
        torch.distributed.destroy_process_group()
    assert results[1].grad_norm == pytest.approx(results[0].grad_norm, rel=1e-5)


@pytest.mark.slow
def test_compiled_layers_give_the_same_gradient():
    settings = (
        "model.name=tiny-qwen3-vl",
        "learner={activation_checkpointing: true, micro_batch_tokens: 60}",
    )
    plain, compiled = (
        Student(tiny_config(*settings, f"learner.compile={on}")) for on in ("gpu", "always")
    )
    with torch.compiler.set_stance(force_backend="aot_eager"):  # needs no C++ compiler
        gradient = compiled.gradient(mixed_batch(compiled))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    torch.testing.assert_close(gradient, plain.gradient(mixed_batch(plain)))


@pytest.mark.parametrize(
    ("body", "error"),
    [("tokens.logprobs * float('nan')", RunError), ("tokens.logprobs.sum()", InputError)],
)
def test_a_broken_loss_of_ones_own_changes_no_weight(tmp_path, body, error):
    (tmp_path / "own.py").write_text(f"def loss(tokens, config):\n    return {body}\n")
    student = Student(tiny_config(f"algorithm.loss={tmp_path}/own.py:loss"))
    before = [each.clone() for each in student.forward.parameters()]
    with pytest.raises(error, match=r"algorithm\.loss"):
        student.updater.step(1, [mixed_batch(student)])
    assert all(map(torch.equal, before, student.forward.parameters()))


def test_the_schedule_warms_up_and_decays():
    config = tiny_config(
        "run.steps=6", "optimizer={learning_rate: 1, schedule: cosine, warmup_steps: 2}"
    )
    rates = [learning_rate(config.optimizer, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
