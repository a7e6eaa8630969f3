"""The files of a run folder."""

import contextlib
import fcntl
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from surfrl.config.loading import load_config
from surfrl.config.schema import Config
from surfrl.errors import InputError, RunError
from surfrl.runs.summary import FORMAT, Summary

ACTIVE_FILE = "active.json"  # what a restarted coordinator goes on with


@contextlib.contextmanager
def owning(folder: Path, role: str) -> Iterator[None]:
    """Makes the folder, and keeps any other process of this role out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / f".{role}.lock").open("a")
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {folder}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another surfrl is running in {folder}. Stop it, or choose another run.dir."
            ) from None
        yield


def replace_file(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with _disk_errors(path):
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


def config_text(config: Config) -> str:
    """YAML in which every text is quoted that any reader could take for something else."""

    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: yaml.SafeDumper, value: str) -> yaml.Node:
        style = "'" if re.match(r"[-+.\d]", value) else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)

    Dumper.add_representer(str, text)
    return yaml.dump(config.model_dump(mode="json"), Dumper=Dumper, sort_keys=False)


def read_config(folder: Path, overrides: Sequence[str] = ()) -> Config:
    """A run's settings, pointing at where its folder is now.

    Of its services only the store's address stays, and only if its files are not here.
    """
    read_summary(folder)
    stored = load_config(folder / "config.yaml")
    url, address = stored.checkpoints.url or str(folder / "store"), stored.services.checkpoints
    here = [f"run.dir={json.dumps(str(folder), ensure_ascii=False)}", "services=null"]
    if address and not Path(url).expanduser().is_dir():
        here.append(f"services.checkpoints={address}")
    return load_config(folder / "config.yaml", [*here, *overrides])


def read_summary(folder: Path) -> Summary:
    path = folder / "summary.json"
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise InputError(
                f"{path} has format {document['format']}, and this surfrl reads up to {FORMAT}. "
                "Upgrade surfrl."
            )
        return Summary.model_validate(document)
    except OSError:
        raise InputError(f"{folder} is no run folder: it has no summary.json.") from None
    except (json.JSONDecodeError, UnicodeError, ValidationError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Resuming the run writes it again.") from None


def write_summary(folder: Path, summary: Summary) -> None:
    replace_file(folder / "summary.json", summary.model_dump_json(indent=2) + "\n")


def rewrite_metrics(folder: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    replace_file(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def append_metrics(folder: Path, line: Mapping[str, Any]) -> None:
    path = folder / "metrics.jsonl"
    with _disk_errors(path), path.open("a") as file:
        file.write(json.dumps(line) + "\n")


@contextlib.contextmanager
def _disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. "
            "If the disk is full, free some space and run the same command again."
        ) from None
