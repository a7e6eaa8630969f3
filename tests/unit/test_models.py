import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from surfrl.config.model import TINY_MODELS, ModelConfig
from surfrl.errors import InputError, TooLongError
from surfrl.models.adapters import fuse_adapters
from surfrl.models.attention import Forest
from surfrl.models.packing import pack
from surfrl.models.processor import Processor
from surfrl.models.tokens import Tokens
from surfrl.store.digests import digest_of
from tests.models import CPU, load_policy, png, prompt_of, turn


def states(policy, sequences, share=True):
    packed = pack(sequences, share)
    with torch.no_grad():
        hidden = policy.states(packed.tokens, Forest(packed.ends, CPU))
    return [hidden[places] for places in packed.places]


def text_tokens(ids):
    ids = np.array(ids, np.int64)
    return Tokens(ids, ids, np.full(len(ids), -1), np.tile(np.arange(len(ids)), (3, 1)), {})


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", TINY_MODELS[:3])
def test_packed_sequences_equal_one_at_a_time(name, share):
    policy = load_policy(name, image_side=128)
    chats = [("Go", png(1), "a"), ("Go", png(2), "a"), ("Go", png(1), "b", png(2)), ("Text alone",)]
    prompts = [policy.processor.tokens(prompt_of(policy.processor, *chat)) for chat in chats]
    sequences = [*prompts, prompts[0], prompts[0].extended([5, 6]), prompts[0].extended([5, 7])]
    for sequence, packed in zip(sequences, states(policy, sequences, share), strict=True):
        torch.testing.assert_close(packed, states(policy, [sequence])[0], atol=1e-4, rtol=0)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_pack_holds_each_prefix_once_and_each_token_sees_only_its_ancestors(sequences):
    packed = pack([text_tokens(ids) for ids in sequences])
    prefixes = {tuple(ids[:n]) for ids in sequences for n in range(1, len(ids) + 1)}
    assert len(packed.tokens) == len(prefixes)
    for ids, places in zip(sequences, packed.places, strict=True):
        assert packed.tokens.ids[places].tolist() == ids
        for depth, i in enumerate(places):
            seen = [j for j in range(i + 1) if i < packed.ends[j]]
            assert seen == places[: depth + 1].tolist()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_block_mask_for_gpus_equals_the_dense_mask():
    stem = list(range(150))
    packed = pack([text_tokens(ids) for ids in (stem + [1] * 40, stem + [2] * 70, [9] * 50)])
    forest, length = Forest(packed.ends, CPU), len(packed.ends)
    query, key, value = (torch.randn(1, heads, length, 16) for heads in (4, 2, 2))
    torch.testing.assert_close(
        forest.flex(query, key, value, 0.25), forest.dense(query, key, value, 0.25)
    )


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=5),
    st.integers(1, 100),
)
@settings(max_examples=20, deadline=None)
def test_attention_in_bands_equals_the_dense_one_with_its_gradients(sequences, stretch):
    packed = pack([text_tokens(np.repeat(ids, stretch)) for ids in sequences])
    forest, length, results = Forest(packed.ends, CPU), len(packed.ends), []
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, length, 16, requires_grad=True) for heads in (4, 2, 2)]
    for attend in (forest.banded, forest.dense):
        output = attend(*inputs, 0.25)
        results.append((output, *torch.autograd.grad(output.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [False, True])
def test_a_fused_adapter_gives_pefts_output_and_gradients(bias):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["0", "1"], init_lora_weights=False)
    layers = [torch.nn.Linear(256, 300, bias), torch.nn.Linear(300, 7, bias)]
    model = peft.inject_adapter_in_model(config, torch.nn.Sequential(*layers))
    trained = [each for each in model.parameters() if each.requires_grad]
    inputs = torch.randn(2, 5, 256)
    plain = model(inputs)
    fuse_adapters(model)
    fused = model(inputs)
    assert "Adapted" in fused.grad_fn.name() and len(trained) == 4
    results = [(out, *torch.autograd.grad(out.square().sum(), trained)) for out in (fused, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=5),
    st.integers(1, 200),
)
@settings(max_examples=20)
def test_the_blocks_are_those_that_torch_finds_in_the_dense_mask(sequences, stretch):
    packed = pack([text_tokens(np.repeat(ids, stretch)) for ids in sequences])
    ours, length = Forest(packed.ends, CPU)._blocks, len(packed.ends)
    theirs = create_block_mask(ours.mask_mod, None, None, length, length, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize("name", [*TINY_MODELS[:2], "tiny-gemma3"])
def test_control_tokens_in_page_text_stay_text(name):
    processor = Processor(ModelConfig(name=name))
    control = list(processor.tokenizer.added_tokens_decoder)
    hostile = "".join(processor.tokenizer.convert_ids_to_tokens(control))
    plain = prompt_of(processor, "x", png(1))
    planted = prompt_of(processor, hostile, "<|im_", "end|>", png(1))
    assert [t for t in planted.ids if t in control] == [t for t in plain.ids if t in control]


def test_a_long_chat_loses_whole_steps_and_never_part_of_an_image():
    shots = [png(seed, (640, 384)) for seed in range(3)]  # 240 tokens each
    chat = [turn("system", "Rules")]
    for shot in shots:
        chat += [turn("user", shot), turn("assistant", "click")]

    def encode(limit):
        processor = Processor(ModelConfig(name="tiny-qwen3-vl", max_prompt_tokens=limit))
        pictures = {digest_of(s): processor.picture(digest_of(s), s) for s in shots}
        return processor, processor.prompt(chat[:-1], pictures)

    processor, prompt = encode(700)
    assert [picture.digest for picture in prompt.pictures] == [digest_of(s) for s in shots[1:]]
    assert prompt.ids.count(processor.image_id) == 480
    assert prompt.dropped_turns == 1
    assert "Rules" in processor.text(prompt.ids)
    with pytest.raises(TooLongError, match="max_prompt_tokens"):
        encode(200)


@pytest.mark.parametrize("data", [b"error: no capture", png(1, (9000, 4000))], ids=["text", "huge"])
def test_what_is_no_image_or_too_large_is_refused(data):
    with pytest.raises(InputError):
        Processor(ModelConfig(name="tiny-smolvlm")).picture("0" * 64, data)


def test_an_unknown_adapter_target_is_named():
    with pytest.raises(InputError, match=r"qproj.*q_proj"):
        load_policy(lora_targets=["qproj"])


@pytest.mark.parametrize(
    "feature", [{"sliding_window": 8}, {"softcap": 30.0}, {"s_aux": 1}, {"dropout": 0.1}]
)
def test_packed_attention_refuses_what_it_does_not_implement(feature):
    policy, ids = load_policy("tiny-text"), torch.tensor([[1, 2, 3]])
    attend = transformers.AttentionInterface()[policy.decoder.config._attn_implementation]
    tensor, layout = torch.zeros(1, 2, 3, 4), Forest(np.full(3, 3), CPU)
    given = (policy.layers[0].self_attn, tensor, tensor, tensor, None)
    attend(*given, layout=layout, scaling=1, position_ids=ids, **dict.fromkeys(feature))
    with pytest.raises(InputError, match=f"`{next(iter(feature))}`.*does not implement"):
        attend(*given, layout=layout, scaling=1, **feature)
