"""Each family against transformers' own processor and forward."""

import io
import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from surfrl.config.model import TINY_MODELS, ModelConfig
from surfrl.errors import InputError
from surfrl.learner.batches import make_item
from surfrl.models import weights
from surfrl.models.adapters import adapter_config_text
from surfrl.models.export import write_model
from surfrl.models.folders import model_folder
from surfrl.models.processor import Processor
from surfrl.store.digests import digest_of
from surfrl.v1.learner_pb2 import Example
from tests.learning import Student, sample, start_engine, tiny_config, written
from tests.models import SEEING, png, prompt_of, turn

SHOTS = [png(seed, (1280, 768)) for seed in (1, 2)]
REPLY = [5, 6, 7, 8]


def episode(sees):
    """Two steps, which are longer than any tiny model's sliding window."""
    pages = SHOTS if sees else ["A first page. " * 5, "A second. " * 5]
    return [
        ("system", ["Rules"]),
        ("user", ["Task: go on. ", pages[0]]),
        ("assistant", ["click red"]),
        ("user", [pages[1], " And now?"]),
    ]


def our_logprobs(student, chat):
    processor = student.processor
    shots = SHOTS if processor.family.placeholder else []
    pictures = {digest_of(shot): processor.picture(digest_of(shot), shot) for shot in shots}
    prompt = processor.prompt([turn(role, *parts) for role, parts in chat], pictures)
    item = make_item(Example(sample=written(prompt, REPLY)), processor, pictures)
    with torch.no_grad():
        return list(prompt.ids), student.forward.scores([item]).logprobs


def their_inputs(folder, chat, sees):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def content(parts):
        typed = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]
        return typed if sees else "".join(parts)

    turns = [{"role": role, "content": content(parts)} for role, parts in chat]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(shot)) for shot in SHOTS]
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if not sees:
        return tokenizer(text, **options)
    if "<|image_pad|>" not in text:
        return transformers.AutoProcessor.from_pretrained(folder)(images, text, **options)
    # Qwen's whole processor needs torchvision, for videos. This is what it does with images.
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(
        images, return_tensors="pt"
    )
    text = text.replace(
        "<|image_pad|>", "<|image_pad|>" * int(pixels.image_grid_thw[0].prod() // 4)
    )
    ids = tokenizer(text, **options).input_ids
    marks = (ids == tokenizer.convert_tokens_to_ids("<|image_pad|>")).int()
    return {"input_ids": ids, "mm_token_type_ids": marks, **pixels}


def their_logprobs(folder, chat, sees, **loading):
    inputs = dict(their_inputs(folder, chat, sees))
    prompt, reply = inputs["input_ids"][0].tolist(), torch.tensor([REPLY])
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("_ids")]:
        inputs[name] = torch.cat([inputs[name], reply * (name == "input_ids")], 1)
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.no_grad():
        logits = auto.from_pretrained(folder, **loading)(**inputs).logits[0, len(prompt) - 1 : -1]
    return prompt, logits.log_softmax(-1).gather(1, reply.T)[:, 0]


@pytest.mark.parametrize(
    ("name", "connector"), [*((name, 0) for name in TINY_MODELS), ("tiny-smolvlm", 24)]
)
def test_a_trained_model_equals_transformers_on_its_export(name, connector, tmp_path):
    settings = f"model={{name: {name}, image_side: 320, connector_rank: {connector}}}"
    student = Student(tiny_config(settings))
    chat, tensors = episode(name in SEEING), weights.version_tensors(student.forward.policy)
    _, untrained = our_logprobs(student, chat)
    for tensor in tensors.values():
        tensor.detach().normal_(0, 0.03, generator=torch.Generator().manual_seed(0))
    (tmp_path / "version").mkdir()
    save_file(tensors, tmp_path / "version/adapter_model.safetensors")
    (tmp_path / "version/adapter_config.json").write_text(adapter_config_text(student.processor))
    write_model(student.processor.settings, tmp_path / "version", tmp_path / "out")
    ids, ours = our_logprobs(student, chat)
    their_ids, theirs = their_logprobs(tmp_path / "out", chat, name in SEEING)
    assert ids == their_ids
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    assert (ours - untrained).abs().max() > 0.01


def text_model(folder, model_type, **settings):
    shutil.copytree(model_folder("tiny-text"), folder, dirs_exist_ok=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 384}
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(
        model_type, **sizes | special | settings, initializer_range=0.2
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings", "packed"),
    [
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("gemma2", {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0}, False),
        ("granite", {"logits_scaling": 4.0}, False),
        ("mixtral", {"num_local_experts": 2}, False),  # whose experts are fused as they load
    ],
)
async def test_any_other_model_is_sampled_and_trained_as_transformers_runs_it(
    tmp_path, model_type, settings, packed
):
    config = tiny_config(f"model.name={text_model(tmp_path, model_type, **settings)}")
    student, chat = Student(config), episode(sees=False)
    assert student.forward.policy.packed == packed
    _, theirs = their_logprobs(tmp_path, chat, False, attn_implementation="eager")
    torch.testing.assert_close(our_logprobs(student, chat)[1], theirs, atol=2e-4, rtol=0)
    made = await sample(await start_engine(config), prompt_of(student.processor, "Go on. " * 9), 0)
    result = student.updater.step(1, [student.minibatch([made], [1], [])])
    assert result.logprob_gap < 1e-4 < result.grad_norm


def test_a_family_of_ones_own_is_one_class(tmp_path):
    (tmp_path / "own.py").write_text(
        "from surfrl.models.families.qwen import Qwen3VL\n"
        "class Plain(Qwen3VL):\n"
        "    packed = False\n"
    )
    settings = ("model.name=tiny-qwen3-vl", "model.image_side=320")
    own = Student(tiny_config(*settings, f"model.family={tmp_path}/own.py:Plain"))
    shipped = Student(tiny_config(*settings))
    assert shipped.forward.policy.packed and not own.forward.policy.packed
    first, second = (our_logprobs(each, episode(sees=True))[1] for each in (own, shipped))
    torch.testing.assert_close(first, second, atol=2e-4, rtol=0)
    for family, message in (("qwen9", "not one of smolvlm"), ("json:loads", "no subclass")):
        with pytest.raises(InputError, match=f"model.family.*{message}"):
            Processor(ModelConfig(name="tiny-text", family=family))


def test_a_text_model_refuses_screenshots():
    with pytest.raises(InputError, match=r"agent\.screenshots=false"):
        prompt_of(Processor(ModelConfig(name="tiny-text")), png(1))


def test_a_template_without_a_system_turn_gets_that_text_in_the_first(tmp_path):
    folder = shutil.copytree(model_folder("tiny-text"), tmp_path / "model")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    template = refusal + (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    prompt = Processor(ModelConfig(name=str(folder))).prompt(
        [turn("system", "Rules"), turn("user", "Go")], {}
    )
    assert prompt.text.startswith("<|im_start|>user\nRules\n\nGo<|im_end|>")


@pytest.mark.parametrize("name", ["tiny-smolvlm", "tiny-gemma3"])
def test_an_engines_processor_expands_the_collapsed_prompt_to_ours(name):
    processor = Processor(ModelConfig(name=name, image_side=128))
    prompt = prompt_of(processor, "Look\n", png(1), "and go")
    settings = processor.family.engine_image_settings()
    theirs = transformers.AutoProcessor.from_pretrained(processor.folder, **settings)
    text = processor.tokenizer.decode(processor.collapse(prompt))
    assert theirs(prompt.pictures[0].image(), text)["input_ids"][0] == list(prompt.ids)


@pytest.mark.parametrize(
    ("name", "reply", "grammar", "written_as"),
    [
        ("tiny-smolvlm", "click red", "", "click red"),
        ("tiny-qwen3-vl", "click red", "click (red|green|r)", "click red"),
        ("tiny-qwen3-vl", "né 世界", "(né|no) 世界?", "né 世界"),
        ("tiny-gemma3", "a<end_of_turn>", "", "a< end_of_turn>"),
    ],
)
def test_another_policys_reply_is_spelled_as_this_one_would(name, reply, grammar, written_as):
    processor = Processor(ModelConfig(name=name))
    ids, masked_by = processor.reply_ids(reply, grammar)
    assert (processor.text(ids).lstrip(), masked_by) == (written_as, grammar)
    ending = {"tiny-smolvlm": "<end_of_utterance>", "tiny-gemma3": "<end_of_turn>"}
    assert processor.token_texts(ids[-1:]) == [ending.get(name, "<|im_end|>")]
    assert processor.text(ids).startswith(" ") == (name == "tiny-smolvlm")  # as its template has it
    processor.grammars.masks(grammar, ids)
    assert processor.reply_ids(reply, "other")[1] == ""
