import pytest

from tests.engines.loop import assert_trains

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

WEIGHTS = ("model.lora_rank=0", "model.train_vision=true", "optimizer.learning_rate=0.0003")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_loop_runs_on_a_real_engine_with_proven_updates(engine, tmp_path):
    assert_trains(tmp_path, engine, *WEIGHTS, bound=1e-4)
