"""Small random models of the real architectures, for runs that download nothing."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_WORDS = "the red green blue click button name action arguments Task user assistant"
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 384,
    "max_position_embeddings": 32768,
}
_SMOL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<end_of_utterance>"),
    *("<fake_token_around_image>", "<global-img>", "<image>"),
]
_QWEN_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
)
_SMOL_CHAT = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    + _PARTS.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_QWEN_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + _PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(name: str, folder: Path) -> None:
    smol = name == "tiny-smolvlm"
    tokenizer = (
        _tokenizer(_SMOL_TOKENS, "<end_of_utterance>", _SMOL_CHAT)
        if smol
        else _tokenizer(_QWEN_TOKENS, "<|im_end|>", _QWEN_CHAT)
    )
    config, processor = _smolvlm(tokenizer) if smol else _qwen(tokenizer, name == "tiny-qwen3-vl")
    model = transformers.AutoModelForImageTextToText.from_config(config)
    # Stored adapters need the same base on every machine and in every release, and only numpy's
    # RandomState promises that.
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1:
            noise = np.random.RandomState(zlib.crc32(key.encode())).normal(size=parameter.shape)
            parameter.data.copy_(torch.from_numpy(noise * 0.06))
        else:
            parameter.data.fill_(0 if key.endswith("bias") else 1)
    if not smol:  # like the published models', which engines read and must not sample by
        ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=ends, do_sample=True, temperature=0.7, top_k=20, top_p=0.8
        )
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    normal = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | normal))


def _tokenizer(special: list[str], end: str, chat: str) -> Any:
    """Bytes and a few merges, so that a text has more than one tokenisation."""
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    for word in (f"Ġ{word}" for word in _WORDS.split()):
        for cut in range(1, len(word)):
            if word[: cut + 1] not in vocabulary:
                merges.append((word[:cut], word[cut]))
                vocabulary.append(word[: cut + 1])
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token=end, chat_template=chat
    )


def _smolvlm(tokenizer: Any) -> tuple[Any, dict[str, Any]]:
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama", **_TEXT, **ends},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 512,
            "patch_size": 16,
        },
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    return config, {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "max_image_size": {"longest_edge": 512},
    }


def _qwen(tokenizer: Any, third: bool) -> tuple[Any, dict[str, Any]]:
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    text = _TEXT | {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "depth": 2}
    extra: dict[str, Any]
    if third:
        rope |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
        text |= {"head_dim": 64}
        extra = {"patch_size": 16, "deepstack_visual_indexes": [0], "num_position_embeddings": 256}
    else:
        rope |= {"mrope_section": [8, 12, 12]}
        extra = {"patch_size": 14, "fullatt_block_indexes": [1]}
    ids = tokenizer.convert_tokens_to_ids
    config = transformers.AutoConfig.for_model(
        "qwen3_vl" if third else "qwen2_5_vl",
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | extra | {"out_hidden_size": _TEXT["hidden_size"]},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
    )
    return config, {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor" if third else "Qwen2_5_VLProcessor",
        "patch_size": extra["patch_size"],
        "merge_size": 2,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": (4 * extra["patch_size"]) ** 2, "longest_edge": 2**24},
    }
