"""The bytes that a full bf16 weight update takes in the store, after real AdamW steps.

fp32 master weights of a real language model are trained on text and cast to bf16. A fresh run's
masters sit exactly on bf16 values, so at first few of them cross to a neighbour. `settled` starts
each master at a random place between its neighbours, as in a long run; that is the harder case.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from surfrl.config.rpc import RpcConfig
from surfrl.store.client import Store
from surfrl.v1 import checkpoints_pb2 as pb
from tests.processes import service

MODEL, NAME, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors", 64


def trained(settled, steps, rate):
    """Yields the bf16 weights at the start and after each step."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    masters = {
        name: master
        for name, master in model.named_parameters()
        if name.startswith(("model.text_model.", "lm_head."))
    }
    if settled:
        for master in masters.values():
            spacing = torch.finfo(torch.bfloat16).eps * master.data.abs().log2().floor().exp2()
            master.data += spacing * (torch.rand_like(master) - 0.5)
    text = (Path(__file__).parents[1] / "LICENSE").read_text() * steps
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(masters.values(), lr=rate, fused=True)
    yield {name: master.data.bfloat16() for name, master in masters.items()}
    for batch in ids.split(TOKENS, dim=1)[:steps]:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield {name: master.data.bfloat16() for name, master in masters.items()}


async def measure(store, work, run, versions):
    replica, base, last = work / "replica", None, None
    for number, weights in enumerate(versions):
        path = work / f"learner-{number % 2}" / NAME
        path.parent.mkdir(exist_ok=True)
        save_file(weights, path)
        version = pb.VersionId(run=run, kind=pb.KIND_WEIGHTS, number=number)
        start = time.perf_counter()
        file = await store.upload(run, path, base)
        await store.commit(version, [file])
        middle = time.perf_counter()
        await store.fetch(version, replica, have=replica)
        end = time.perf_counter()
        assert (replica / NAME).read_bytes() == path.read_bytes(), "not bit-exact"
        folder = work / "store" / run / "uploads" / file.upload
        sent = sum((folder / chunk).stat().st_size for chunk in file.chunks)
        changed = sum((weights[name] != last[name]).sum().item() for name in last or ())
        print(
            f"{run:8} step {number}: {sent / file.size:7.2%} of {file.size / 2**20:.0f} MiB, "
            f"{2 * changed / file.size:5.1%} of values changed, "
            f"upload {middle - start:.2f} s, fetch {end - middle:.2f} s, bit-exact",
            flush=True,
        )
        base, last = (number, path), weights


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=5e-6)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as work,
        service("checkpoints", f"checkpoints.url={work}/store") as running,
    ):
        store = Store(running.address, RpcConfig())
        for run in ("fresh", "settled"):
            versions = trained(run == "settled", arguments.steps, arguments.learning_rate)
            await measure(store, Path(work), run, versions)
        await store.close()


if __name__ == "__main__":
    asyncio.run(main())
