import functools
import subprocess

import pytest

from tests.deploy.checkout import ROOT, Checkout


@pytest.fixture(scope="session")
def tool():
    """The path of a program that scripts/tools.sh installs."""

    @functools.cache
    def install(name):
        subprocess.run([ROOT / "scripts/tools.sh", name], check=True)
        return ROOT / ".tools/bin" / name

    return install


@pytest.fixture
def checkout(tmp_path, tool):
    return Checkout(tmp_path / "a checkout", tool("docker-compose"))
