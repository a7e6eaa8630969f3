"""Every link, command and setting in the docs exists, also those that cannot run here."""

import itertools
import re
import shlex

import pytest

from surfrl.cli.main import parser
from surfrl.config.documents import keys_of
from surfrl.config.loading import load_config, recipe_names
from surfrl.config.schema import Config
from tests.manual import PAGES, ROOT, blocks, lines

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page, program):
    for block in blocks(page, "sh"):
        for words in map(shlex.split, lines(block)):
            names = [word.removeprefix(".venv/bin/") for word in words]
            if program in names:
                yield words[names.index(program) + 1 :]


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_commands_take_their_flags_and_settings(page):
    for words in commands(page, "surfrl"):
        arguments, rest = parser().parse_known_args(words)
        given = vars(arguments)
        named = given.get("config") or given.get("source")
        recipe = named if named in recipe_names() else None
        if named and (ROOT / named).is_file():
            recipe = ROOT / named
        settings = [*given.get("overrides", []), *rest]
        if arguments.command == "view" or given.get("service") == "agent":  # folders come first
            settings = itertools.dropwhile(lambda word: "=" not in word, settings)
        load_config(recipe, settings)


@each_page
def test_make_targets_exist(page):
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())) <= set(targets)


@each_page
def test_named_settings_exist(page):
    keys = set(keys_of(Config))
    sections = "|".join({key.split(".")[0] for key in keys})
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]+)[=`]", page.read_text()))
    files = {name for name in named if re.search(r"\.(txt|proto|py|log|jsonl?)$", name)}
    assert named - files - keys <= {"eval.after.success_rate"}  # a key of summary.json
