import argparse
import json
import re
import socket
import sys
from pathlib import Path

import pytest

from surfrl.cli import services
from surfrl.config.loading import load_config
from surfrl.doctor import capacity, memory, software
from surfrl.doctor.environments import TESTED, Environment, known_faults, read_environment
from surfrl.errors import InputError
from surfrl.host.gpus import Gpu, find_cuda_toolkit, find_gpus, gpu_variables
from surfrl.models.shapes import KNOWN_SHAPES, shape_of

EIGHT_B = KNOWN_SHAPES["Qwen/Qwen3-VL-8B-Instruct"]
SGLANG = {"sglang": "0.5.23", "torch": "2.14.1", "flashinfer-python": "0.7.2"}


def gpus(count, gib=80, capability=9.0, driver="580.95.05"):
    return [Gpu(n, f"GPU-{n}", gib * 2**30, capability, driver, "H100") for n in range(count)]


def errors(findings):
    return "\n".join(f"{each.text}: {each.fix}" for each in findings if each.level == "error")


@pytest.mark.parametrize(
    ("versions", "symptom"),
    [
        ({"transformers": "4.57.0"}, "no Qwen3-VL"),
        ({"sglang": "0.5.7"}, "garbage"),
        ({"sglang": "0.5.8.post1"}, "garbage"),
        ({"torch": "2.9.1+cu128", "nvidia-cudnn-cu12": "9.10.2.21"}, "Conv3d"),
        ({"vllm": "0.11.0"}, "not the tested"),
    ],
)
def test_a_bad_combination_is_named_with_its_fix(versions, symptom):
    found = known_faults("engine", Environment("3.12.1", versions))
    assert any(symptom in each.text and each.fix for each in found)


@pytest.mark.parametrize(
    "versions",
    [
        {"transformers": "4.57.1"},
        {"torch": "2.9.1", "nvidia-cudnn-cu12": "9.16.0.29"},
        {"torch": "2.9.1"},
        TESTED,
    ],
)
def test_their_good_neighbours_pass(versions):
    assert not list(known_faults("engine", Environment("3.12.1", versions)))


def test_a_missing_compiler_is_noted_only_where_the_cpu_trains(monkeypatch):
    own = read_environment(Path(sys.executable))
    monkeypatch.setattr(software.platform, "machine", lambda: "x86_64")

    def noted(machine):
        return any("gcc" in e.fix for e in software.check_own(load_config(None), own, machine))

    assert not noted([])
    monkeypatch.setenv("PATH", "")
    assert noted([]) and not noted(gpus(1))


@pytest.mark.parametrize("engine", TESTED)
def test_the_locks_hold_the_tested_engines_and_no_bad_combination(engine):
    text = (Path(__file__).parents[2] / "locks" / f"{engine}.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+)", text, re.M))
    environment = Environment("3.12.1", pins, "13.0", nvcc=Path("bin/nvcc"))
    found = list(software.check_engine(engine, environment, gpus(1)))
    assert {each.level for each in found} == {"ok"}


def test_an_engine_forced_beside_other_pins_is_found():
    pins = {"sglang": ["transformers==5.6.0", "numpy<2; extra == 'test'"]}
    versions = SGLANG | {"transformers": "5.2.0", "numpy": "2.2.0"}
    engine = Environment("3.12.1", versions, "13.0", pins)
    assert engine.unmet("sglang") == ["transformers==5.6.0, not 5.2.0"]
    assert "environment of its own" in errors(software.check_engine("sglang", engine, gpus(1)))


@pytest.mark.parametrize(
    ("engine", "machine", "fault"),
    [
        (Environment("3.12.1", {}), gpus(1), "sglang is missing"),
        (Environment("3.12.1", SGLANG, None), gpus(1), "no CUDA"),
        (Environment("3.12.1", SGLANG, "13.0"), gpus(1, driver="570.86"), "driver 580"),
        (Environment("3.12.1", SGLANG, "13.0", stand_ins=True), gpus(1), "stand-in"),
        (Environment("3.12.1", SGLANG, "13.0"), [], "need a GPU"),
        (Environment("3.12.1", {"sglang": "0.5.23"}, "13.0"), gpus(1), "FlashInfer"),
        (Environment("3.12.1", SGLANG, "13.0"), gpus(1), "no nvcc"),
    ],
)
def test_an_engine_that_cannot_run_here_is_an_error(engine, machine, fault):
    assert fault in errors(software.check_engine("sglang", engine, machine))


def test_an_environment_is_read_as_torch_itself_reports_it():
    import torch

    own = read_environment(Path(sys.executable))
    assert (own.versions["torch"].partition("+")[0], own.cuda) == (
        torch.__version__.partition("+")[0],
        torch.version.cuda,
    )
    with pytest.raises(InputError, match="no Python"):
        read_environment(Path(__file__))


def test_the_compiler_is_found_in_the_engines_wheels_unless_cuda_home_has_one(
    tmp_path, monkeypatch
):
    wheels, own = tmp_path / "env/lib/python3.12/site-packages/nvidia/cu13", tmp_path / "cuda"
    for toolkit in (wheels, own):
        (toolkit / "bin").mkdir(parents=True)
        (toolkit / "bin/nvcc").touch(0o755)
    for home, found in ((tmp_path / "empty", wheels), (own, own)):
        monkeypatch.setenv("CUDA_HOME", str(home))
        assert find_cuda_toolkit(tmp_path / "env/bin/python") == found


def test_gpus_are_read_from_the_driver_and_filtered_like_cuda_does(tmp_path, monkeypatch):
    lines = (
        "0, GPU-aa, 81559, 9.0, 580.95.05, NVIDIA H100\\n1, GPU-bb, [N/A], 12.1, 580.95.05, GB10"
    )
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{lines}\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [gpu.memory >> 20 for gpu in find_gpus()] == [81559, 0]
    for visible, indices in (("1,0", [1, 0]), ("GPU-b", [1]), ("", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu.index for gpu in find_gpus()] == indices


@pytest.mark.parametrize(
    ("count", "overrides", "shares"),
    [
        (8, ["learner.ranks=4", "inference.tensor_parallel=2"], ["0,1,2,3", "4,5", "6,7"]),
        (1, [], ["0", "0", "0"]),
        (0, [], [None, None, None]),
    ],
)
def test_gpus_are_shared_out_among_the_learner_and_the_replicas(count, overrides, shares):
    config = load_config(None, ["inference.engine=sglang", *overrides])
    processes = [("learner", 0), ("inference", 0), ("inference", 1), ("browsers", 0)]
    given = [gpu_variables(config, *each, gpus(count)) for each in processes]
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in given] == [*shares, None]


def test_the_parameter_count_is_close_to_a_real_models():
    from tests.models import load_policy

    policy = load_policy("tiny-qwen3-vl", lora_rank=0)
    shape = shape_of(json.loads((policy.processor.folder / "config.json").read_text()))
    # It leaves out norms, biases and the patch embedding, which a tiny model has much of.
    counted = [p for name, p in policy.named_parameters() if "_embed." not in name]
    assert shape.parameters == pytest.approx(sum(p.numel() for p in counted), rel=0.01)


@pytest.mark.parametrize("recipe", ["asyncwebrl", "webgym"])
@pytest.mark.parametrize(
    ("machine", "overrides", "fault"),
    [
        (gpus(8), [], "^$"),
        (gpus(8, gib=40), [], "each learner GPU.*learner.ranks"),
        (gpus(8), ["learner.activation_checkpointing=false"], "each learner GPU"),
        (gpus(8), ["learner.ranks=2"], "each learner GPU"),
        (gpus(8), ["learner.ranks=2", "learner.cpu_offload=true"], "^$"),
        (gpus(8), ["learner.ranks=1", "learner.cpu_offload=true"], "^$"),
        (gpus(8), ["learner.ranks=1", "model.lora_rank=16"], "^$"),
        (gpus(8), ["learner.ranks=7"], "needs 7 GPUs and the replicas 2, of 8"),
        (gpus(8, capability=7.0), [], "no bfloat16"),
        (gpus(4), [], "for this machine"),
        ([], [], "need 8 GPUs"),
    ],
)
def test_a_recipe_is_fitted_to_the_gpus(recipe, machine, overrides, fault):
    found = capacity.check_gpus(load_config(recipe, overrides), EIGHT_B, machine)
    assert re.search(fault, errors(found))


@pytest.mark.parametrize("name", KNOWN_SHAPES)
@pytest.mark.parametrize("size", [24, 40, 48, 80])
def test_on_one_gpu_learner_and_engine_add_up_and_the_proposed_settings_fit(name, size):
    def check(*overrides):
        config = load_config("one-gpu", [f"model.name={name}", *overrides])
        return config, list(
            capacity.check_gpus(config, KNOWN_SHAPES[config.model.name], gpus(1, size))
        )

    config, found = check()
    parts = [
        each(KNOWN_SHAPES[name], config) for each in (memory.learner_bytes, memory.replica_bytes)
    ]
    assert bool(errors(found)) == (sum(parts) > size * 2**30)
    assert not errors(found) or (name != load_config("one-gpu").model.name and size < 80)
    unbounded = ["inference.cache_tokens=null", "model.lora_rank=0"]
    _, (*_, refusal) = check(*unbounded)
    assert "would fill the GPU" in refusal.text
    assert not errors(check(*unbounded, *refusal.fix.split()[1:])[1])


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["model.name=tiny-text"], "error.*agent.screenshots=false"),
        (["model.name=tiny-qwen3.5", "agent.mode=marks"], "fix: set agent.format=xml"),
        (["model.name=tiny-qwen2.5-vl", "agent.mode=coordinates"], "agent.coordinates=pixels"),
    ],
)
def test_an_agent_that_does_not_suit_the_family_is_named(report, overrides, advice):
    assert re.search(advice, report(*overrides)[1])


@pytest.fixture
def report(capsys, monkeypatch, tmp_path):
    def refuse(*_):
        raise AssertionError("the doctor used the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)

    def run(source, *overrides):
        status = services.doctor(argparse.Namespace(source=source, overrides=overrides))
        return status, capsys.readouterr().out

    return run


def test_a_sound_machine_passes_and_nothing_is_written(report, tmp_path):
    status, text = report("model.name=tiny-qwen3-vl", "tasks.train=[miniwob/click-button]")
    assert status == 0, text
    assert not list(tmp_path.iterdir())


def test_each_missing_font_is_named(report, tmp_path, monkeypatch):
    (tmp_path / "fonts.conf").write_text(f"<fontconfig><dir>{tmp_path}</dir></fontconfig>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(tmp_path / "fonts.conf"))
    status, text = report("model.name=tiny-qwen3-vl")
    assert (status, re.findall(r"^warning +fonts +no (\w+)", text, re.M)) == (0, ["CJK", "emoji"])


def test_what_runs_elsewhere_is_not_looked_for(report):
    elsewhere = "services={coordinator: 'a:1', browsers: ['a:2'], checkpoints: 'a:3'}"
    _, text = report("asyncwebrl", elsewhere, "inference.engine=embedded", "browsers.executable=no")
    assert re.findall(r"^error +(\w+)", text, re.M) == ["gpus"]
    assert not re.search("flash|font", text)


def test_an_image_of_one_service_looks_for_no_other(report, monkeypatch):
    monkeypatch.setenv("SURFRL_ONLY", "learner")
    _, text = report("one-gpu", "browsers.executable=no")
    assert re.findall(r"^error +(\w+)", text, re.M) == ["gpus"]


def test_every_fault_is_listed_and_no_key_is_shown(report, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    monkeypatch.setenv("CPU_CLUSTER_TOKEN", "very-secret")
    status, text = report(
        "asyncwebrl",
        "inference.python=nowhere",
        "browsers.executable=nothing",
        "browsers.omniboxes_port=7000",
        f"run.dir={__file__}/run",
    )
    subjects = re.findall(r"^error +(\w+)", text, re.M)
    assert (status, subjects) == (1, ["engine", "gpus", "disk", "browser", "keys"])
    assert "CPU_CLUSTER_TOKEN is set" in text
    assert "very-secret" not in text
