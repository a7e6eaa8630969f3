"""What only a real server can show."""

import ipaddress

import psutil
import pytest

from surfrl.errors import RunError
from tests.engines.bench import FULL, open_bench
from tests.models import png

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

GAP = 1e-3


def listening_addresses(engine):
    processes = psutil.Process(engine.launched.group).children(recursive=True)
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("name", ["sglang", "vllm"])
async def test_qwen_2_5_is_served_and_updated_on_loopback_alone(name, store):
    async with open_bench(name, store, *FULL, "model.name=tiny-qwen2.5-vl") as bench:
        await bench.new_run()
        assert await bench.load(await bench.train()) < GAP
        reply = await bench.generate(png(1, (640, 384)), " and ", png(2), temperature=0.7)
        assert await bench.gap(reply.sample) < GAP
        addresses = listening_addresses(bench.engine)
        assert addresses
        assert all(ipaddress.ip_address(each).is_loopback for each in addresses)


async def test_an_attached_sglang_takes_a_broadcast_and_its_stale_image_cache_is_found(store):
    # For a frozen vision tower, SGLang is launched as it comes: with its cache of image features.
    async with open_bench("sglang", store, "model.lora_rank=0") as owner:
        attach = f"inference.url={owner.engine.server.url}", "inference.transfer=broadcast"
        async with open_bench("sglang", store, *FULL, *attach) as bench:
            await bench.new_run()
            for _ in range(2):
                assert await bench.load(await bench.train(only="language_model")) < GAP
            sample = (await bench.generate("Go", png(1))).sample
            assert await bench.gap(sample) < GAP < await bench.gap(sample, version=0)
            with pytest.raises(RunError, match="image cache outlived the update"):
                await bench.load(await bench.train(only="visual"))
