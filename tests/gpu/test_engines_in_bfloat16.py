import asyncio

import pytest

from tests.engines.bench import FULL, LORA, open_bench
from tests.engines.loop import assert_trains
from tests.models import png

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]

GPUS = 2
GAP = 0.15  # for any one token, against float32; bfloat16 has 8 bits of precision
ENGINES = ["embedded", "sglang", "vllm"]
SLOW_START = "rpc.patience_seconds=1800"  # kernels are compiled at the first start
SPLIT = (*FULL, "inference.tensor_parallel=2")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(pytest.param(name, FULL, id=f"{name}-full") for name in ENGINES),
        *(pytest.param(name, LORA, id=f"{name}-lora") for name in ENGINES),
        *(pytest.param(name, SPLIT, id=f"{name}-split") for name in ENGINES[1:]),
        pytest.param("sglang", (*SPLIT, "inference.transfer=broadcast"), id="sglang-broadcast"),
    ],
)
async def test_an_engine_follows_three_updates_under_load(name, settings, store):
    async with open_bench(name, store, *settings, "model.dtype=bfloat16", SLOW_START) as bench:
        await bench.new_run()

        def ask(seed):
            grammar = "[a-z ]{8}" if seed % 2 else ""
            options = {"grammar": grammar, "temperature": 0.8, "max_tokens": 12, "seed": seed}
            return bench.generate(png(seed % 3, (1280, 768)), "What now?", **options)

        for _ in range(3):
            version = await bench.train()
            _, *replies = await asyncio.gather(bench.load(version), *map(ask, range(16)))
            assert max([await bench.gap(reply.sample) for reply in replies]) < GAP
        sample = (await ask(0)).sample
        assert sample.version == 3
        assert await bench.gap(sample) < await bench.gap(sample, version=0) / 2


@pytest.mark.parametrize("name", ENGINES)
def test_the_training_loop_runs_on_an_engine(name, tmp_path):
    assert_trains(tmp_path, name, "model.dtype=bfloat16", SLOW_START, bound=0.05)
