"""Task files from a dataset on the Hugging Face Hub."""

import fnmatch
import re
from pathlib import Path

from surfrl.errors import InputError

PREFIX = "hf://"
_NAME = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_SUFFIXES = (".jsonl", ".parquet", ".csv", ".tsv", ".json")


def download(name: str, split: str) -> list[Path]:
    """The files of `hf://OWNER/NAME[@REVISION][/FILE]`; without FILE, those named for the split."""
    from huggingface_hub import snapshot_download

    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"'{name}' is not of the form hf://OWNER/NAME or hf://OWNER/NAME/FILE.")
    repository, revision, file = match.groups()
    stems = (split, f"{split}[-_/]*", f"*/{split}", f"*/{split}[-_/]*")
    patterns = [file] if file else [stem + suffix for stem in stems for suffix in _SUFFIXES]
    try:
        folder = Path(
            snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        )
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot fetch {name}: {cause} Check the name, the network and, for a private "
            "dataset, HF_TOKEN."
        ) from None
    # The cached folder also holds what earlier calls fetched.
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and any(fnmatch.fnmatchcase(path.relative_to(folder).as_posix(), p) for p in patterns)
    )
    if not files:
        wanted = f"'{file}'" if file else f"named for the split '{split}'"
        raise InputError(f"{name} has no file {wanted}. Name one: hf://{repository}/FILE.")
    if not file and len({(path.parent, path.suffix) for path in files}) > 1:
        listed = ", ".join(path.relative_to(folder).as_posix() for path in files[:5])
        raise InputError(f"{name} has several '{split}' sets ({listed}). Add /FILE to name one.")
    return files
