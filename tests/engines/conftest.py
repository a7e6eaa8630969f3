import pytest

from tests.processes import service


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with service("checkpoints", f"checkpoints.url={tmp_path_factory.mktemp('store')}") as running:
        yield running.address
