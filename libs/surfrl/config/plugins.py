"""Functions of the user's own, named in the settings."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surfrl.errors import InputError


def load_function(name: str) -> Callable[..., Any]:
    """The function named as `module:function` or `path/to/file.py:function`."""
    origin, _, attribute = name.rpartition(":")
    if not origin:
        raise InputError(f"'{name}' names no function. Write module:function or file.py:function.")
    try:
        if origin.endswith(".py"):
            module_name = f"surfrl_plugin_{Path(origin).stem}"
            spec = importlib.util.spec_from_file_location(module_name, origin)
            assert spec is not None and spec.loader is not None
            module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            module = importlib.import_module(origin)
    except Exception as error:
        raise InputError(f"Cannot import {origin}: {type(error).__name__}: {error}") from None
    function: object = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{origin} has no function '{attribute}'.")
    return function
