"""surfrl as a user installs it, away from the checkout."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch

from tests import runs

ROOT = Path(__file__).parents[2]
UV = str(Path(sys.executable).with_name("uv"))


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_shows_the_run_and_sweeps(tmp_path, source, request):
    python = request.config.getoption("--install-python") or sys.executable
    sh(python, "-m", "venv", tmp_path / "env")
    python, surfrl = tmp_path / "env/bin/python", tmp_path / "env/bin/surfrl"
    if source == "wheel":
        sh(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    origin = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    # The same build of torch as here, if pip can get it, spares the download of CUDA.
    same_torch = [python, "-m", "pip", "install", "--no-deps", f"torch=={torch.__version__}"]
    subprocess.run(same_torch, capture_output=True)
    sh(UV, "pip", "install", "--python", python, f"surfrl[all] @ {origin}", cwd=tmp_path)
    assert str(tmp_path) in sh(python, "-c", "import surfrl.api as a; print(a)", cwd=tmp_path)

    sh(surfrl, "train", "smoke", cwd=tmp_path)
    result = runs.summary(tmp_path / "runs/smoke")["eval"]
    assert result["after"]["success_rate"] > result["before"]["success_rate"]

    command = [surfrl, "view", "runs/smoke", "--no-open"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+\S*", viewer.stdout.readline())[0]
            assert b"surfrl" in urllib.request.urlopen(url, timeout=60).read()
        finally:
            viewer.terminate()

    (tmp_path / "train.py").write_text(
        "import os\nopen('training_summary.json', 'w').write('{\"score\": %s}' % os.environ['X'])"
    )
    (tmp_path / "sweep.yaml").write_text(
        "dir: out\nfiles: [train.py]\ncommand: python train.py\ngrid: {X: [1, 2]}\nmaximize: score"
    )
    sh(surfrl, "sweep", "sweep.yaml", cwd=tmp_path)
    assert '"score": 2' in (tmp_path / "out/results.json").read_text()
