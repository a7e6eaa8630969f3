import re
from pathlib import Path

import pytest

from tests import runs
from tests.processes import surfrl

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_loss_of_ones_own_trains_as_documented(tmp_path):
    [code], [command] = blocks("docs/algorithms.md", "python"), blocks("docs/algorithms.md", "sh")
    (tmp_path / "my_loss.py").write_text(
        code.replace("    return", "    open('called', 'w')\n    return")
    )
    done = surfrl(*command.split()[1:], *runs.BRIEF, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "called").exists() and runs.metrics(tmp_path / "runs/my-loss")[0][
        "grad_norm"
    ] > 0
