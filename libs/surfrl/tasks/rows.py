"""The rows of a JSON Lines, JSON, CSV or Parquet file, however it was saved."""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json

from surfrl.errors import InputError
from surfrl.tasks.columns import columns_of, field_of

MAX_LINE_CHARS = 2**20
MAX_DOCUMENT_CHARS = 2**30
MAX_COLUMNS = 1000
_TITLE_LINES = 30  # how far down a table's header may be
_COMMENTS = ("#", "//", "```")
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\{[^\[]{0,4096}?"(?:tasks|data)"\s*:\s*(?=\[)', re.IGNORECASE)

Row = tuple[int, object]
"""A line's number, with its value or the InputError that it holds in place of one."""


def read_rows(path: Path) -> tuple[str, Iterator[Row]]:
    """What the numbers count ("line" or "row"), and the rows. The content decides the format."""
    try:
        file = io.BufferedReader(io.FileIO(path), 2**16)
        head = file.peek(4096)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if head.startswith(b"PAR1"):
        return "row", _parquet_rows(file, path)
    return "line", _text_rows(file, head, path)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[:4].count(0) == 2:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8-sig"


def _text_rows(file: BinaryIO, head: bytes, path: Path) -> Iterator[Row]:
    # Bad bytes become surrogates, so that their fault comes with a line and a field.
    with io.TextIOWrapper(file, _encoding(head), errors="surrogateescape") as text:
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or an archive. Save the tasks as CSV (UTF-8).")
        if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
            raise InputError(f"{path} is compressed. Unpack it first.")
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Run: git lfs pull")
        try:
            yield from _sniffed_rows(text, path)
        except UnicodeError:
            raise InputError(f"{path} is cut short, or is not text. Save it as UTF-8.") from None


def _sniffed_rows(text: io.TextIOWrapper, path: Path) -> Iterator[Row]:
    lines = iter(functools.partial(text.readline, MAX_LINE_CHARS + 1), "")
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(_COMMENTS):
            if _header(line.lstrip("# ")) is None or not re.search(r"[,;|\t]", line):
                continue
            line = line.lstrip("# ")  # as NumPy writes a header
        first = line.lstrip()
        if not first.startswith(("{", "[")):
            return _table_rows(_bounded(itertools.chain([line], lines), number, path), number, path)
        whole = first.rstrip().endswith("}") or (path.suffix != ".json" and first.strip() != "{")
        if first.startswith("{") and whole and not _WRAPPER.match(first):
            return _json_lines(itertools.chain([line], lines), number, path)
        pieces = itertools.islice(iter(lambda: text.read(2**20), ""), MAX_DOCUMENT_CHARS >> 20)
        document = "".join(["\n" * (number - 1), line, *pieces])
        if text.read(1):
            raise InputError(f"{path} is a JSON document of over 1 GiB. Write one task a line.")
        return _document_rows(document, path)
    return iter(())


def _bounded(lines: Iterator[str], start: int, path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, start):
        if len(line) > MAX_LINE_CHARS:
            raise _too_long(path, number)
        yield line


def _too_long(path: Path, number: int) -> InputError:
    return InputError(f"{path}, line {number} is longer than 1 MiB, which no task is.")


def _json_lines(lines: Iterator[str], start: int, path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, start):
        if len(line) > MAX_LINE_CHARS:
            raise _too_long(path, number)
        try:
            yield number, from_json(line, cache_strings="keys")
        except (ValueError, TypeError):
            # Files that were joined end to end have a byte order mark in the middle.
            line = line.strip().strip("\ufeff\x1a").removesuffix(",")
            if line and not line.startswith(_COMMENTS):
                yield number, _second_try(line)


def _second_try(line: str) -> object:
    if re.search("[\udc80-\udcff]", line):
        return InputError("this is not UTF-8 text. Save the file as UTF-8.")
    try:
        return from_json(line)
    except ValueError as error:
        return InputError(f"not valid JSON: {str(error).replace('line 1 ', '')}.")


def _document_rows(text: str, path: Path) -> Iterator[Row]:
    """An array, an array under "tasks" or "data", or objects one after another."""
    decode = json.JSONDecoder().raw_decode
    line, counted = 1, 0

    def skip(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    position = skip(0)
    if wrapper := _WRAPPER.match(text, position):
        position = wrapper.end()
    try:
        start = position
        if array := text.startswith("[", position):
            position = skip(position + 1)
        while not text.startswith("]", position) if array else position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            value, end = decode(text, position)
            yield line, value
            position = skip(end)
            if text.startswith(",", position):
                position = skip(position + 1)
            elif array and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if wrapper:
            json.loads(text[:start] + "[" + text[position:])
        elif array and skip(position + 1) < len(text):
            raise json.JSONDecodeError("More text after the list", text, skip(position + 1))
    except json.JSONDecodeError as error:
        where = max(error.lineno, line)
        raise InputError(f"{path}, line {where}: not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}, line {line}: nested too deeply, or a huge number.") from None


def _header(line: str) -> tuple[str, list[str]] | None:
    """The separator and the names, if this line names a task's columns."""
    for separator in ",;\t|":
        try:
            names = next(
                csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True), []
            )
        except csv.Error:
            continue
        fields = {field_of(name) for name in names} - {None}
        if len(fields) > 1 or (fields and len(names) > 1) or fields == {"website"}:
            return separator, [name.strip() for name in names]
    return None


def _table_rows(lines: Iterator[str], start: int, path: Path) -> Iterator[Row]:
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), start):
        if line.lstrip().startswith('{"'):
            yield start, InputError("not valid JSON. If it is a title, start it with #.")
            yield from _json_lines(itertools.chain([line], lines), number, path)
            return
        if (header := _header(line)) and "website" in map(field_of, header[1]):
            break
    else:
        raise InputError(
            f"{path}, line {start}: found neither JSON nor a header with the columns task_name "
            "(or instruction) and website (or url)."
        )
    separator, names = header
    named = [name for name in names if name]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path}, line {number}: more than {MAX_COLUMNS} columns.")
    try:
        columns_of(tuple(named))
    except InputError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = number + 1
    try:
        for cells in reader:
            if (row := _table_row(names, cells, separator)) is not None:
                yield line_number, row
            line_number = number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number}: not valid CSV ({error}). Check its quotation marks."
        ) from None


def _table_row(names: list[str], cells: list[str], separator: str) -> object:
    if not "".join(cells).strip("\x1a \t\xa0") or cells == names:
        return None
    if cells[0].startswith(_COMMENTS) and len(cells) < len(names) and not "".join(cells[1:]):
        return None
    if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
        return InputError(
            f"{len(cells)} cells under {len(names)} columns. "
            f"Put text that holds {separator!r} in quotation marks."
        )
    row = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    row.pop("", None)
    return row


def _parquet_rows(file: BinaryIO, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with file:
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from None
