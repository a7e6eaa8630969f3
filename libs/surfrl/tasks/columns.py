"""The fields of a task, and the other names that files give them."""

import difflib
import functools
import re
from dataclasses import dataclass

from surfrl.errors import InputError

NAMES = {
    "task_id": ("id",),
    "task_name": ("instruction", "task", "intent", "question", "ques", "goal", "prompt"),
    "website": ("url", "start_url", "web", "site"),
    "difficulty": (),
    "evaluator_reference": ("rubric",),
    "definite_answer": ("reference_answer", "answer"),
    "expect_url": ("expected_url",),
    "expect_text": ("expected_text",),
    "expect_selector": ("expected_selector",),
    "expect_answer": ("expected_answer",),
}
_CHECKS = [field for field in NAMES if field.startswith("expect_")]
_FIELDS = {
    name.replace("_", ""): field for field, others in NAMES.items() for name in (field, *others)
}


@dataclass(frozen=True)
class Columns:
    keys: tuple[str | None, ...]
    """The row's key for each field in `NAMES` that is no check."""
    checks: tuple[tuple[str, str | None], ...]
    """Each `expect_` field with the row's key for it, unless the row has none of them."""
    extra: tuple[str, ...]


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", key[:80]).lower()


def field_of(key: str) -> str | None:
    """The field that a key means, whatever its letter case and separators."""
    return _FIELDS.get(_plain(key))


def misspelt(key: str) -> str | None:
    """The field that an unknown key is close to."""
    if field_of(key):
        return None
    close = difflib.get_close_matches(_plain(key), _FIELDS, 1, 0.85)
    return _FIELDS[close[0]] if close else None


@functools.lru_cache(maxsize=256)
def columns_of(keys: tuple[str, ...]) -> Columns:
    """A field's own name wins over its other names, which then stay as extra fields."""
    candidates: dict[str | None, list[str]] = {}
    for key in keys:
        candidates.setdefault(field_of(key), []).append(key)
    chosen: dict[str, str] = {}
    for field in NAMES:
        found = candidates.get(field, [])
        found = [key for key in found if _plain(key) == _plain(field)] or found
        if len(found) > 1:
            raise InputError(
                f"{field}: both '{found[0][:80]}' and '{found[1][:80]}' could be it. "
                f"Name one of them {field}, and the other something else."
            )
        if found:
            chosen[field] = found[0]
    return Columns(
        keys=tuple(chosen.get(field) for field in NAMES if field not in _CHECKS),
        checks=tuple((f, chosen.get(f)) for f in _CHECKS) if chosen.keys() & _CHECKS else (),
        extra=tuple(key for key in keys if key not in chosen.values()),
    )
