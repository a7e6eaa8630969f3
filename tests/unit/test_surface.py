"""What programs may rely on. A line of surface.txt is never removed or changed."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

from surfrl import api
from surfrl.cli.main import parser
from surfrl.config.documents import keys_of
from surfrl.config.schema import Config

PINNED = Path(__file__).parents[1] / "fixtures/surface.txt"


def surface():
    yield from (f"key {key}" for key in keys_of(Config))
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        for action in command._actions[1:]:
            flag = "/".join(action.option_strings) or action.dest
            for choice in action.choices or [""]:
                yield f"command {name} {flag} {choice}".strip()
    for name in api.__all__:
        thing = getattr(api, name)
        yield f"api {name}"
        if inspect.isfunction(thing):
            for place, each in enumerate(inspect.signature(thing).parameters.values()):
                yield f"api {name} {place} {each.name} {each.kind.name.lower()}"
        elif dataclasses.is_dataclass(thing):
            yield from (f"api {name}.{field.name}" for field in dataclasses.fields(thing))
        elif hasattr(thing, "model_fields"):
            yield from (f"api {name}.{key}" for key in keys_of(thing))


def test_the_public_surface_is_the_pinned_one():
    assert set(surface()) == set(PINNED.read_text().splitlines())


def test_help_imports_nothing_heavy():
    code = "import sys; from surfrl.cli.main import parser; parser(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "argparse" in loaded and not {"pydantic", "grpc", "torch", "rich"} & set(loaded)
