"""The docs' code blocks, and a shell that runs them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def lines(block):
    """The commands of a shell block, each on one line and without its comment."""
    joined = re.sub(r"\s+#.*", "", block.replace("\\\n", ""))
    return [line for line in joined.splitlines() if line.strip()]


def start(command, folder, *more):
    """Starts one documented command, with more arguments, as after `. .venv/bin/activate`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        ["bash", "-c", f"exec env {command} {shlex.join(map(str, more))}"],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(command, folder, *more):
    """The output of a command that must succeed."""
    with start(command, folder, *more) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output
