import pytest
import torch

from tests.engines.conftest import store  # noqa: F401


@pytest.fixture(autouse=True)
def gpus(request):
    """These tests fail without their hardware, so that a green run means that they ran."""
    needed, found = getattr(request.module, "GPUS", 1), torch.cuda.device_count()
    if found < needed:
        pytest.fail(
            f"This test needs {needed} CUDA device(s), and torch {torch.__version__} sees {found}. "
            "Run surfrl doctor.",
            pytrace=False,
        )
