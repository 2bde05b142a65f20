"""Reading a text, CSV, JSON or JSONL file as numbered records, whatever they mean."""

import csv
import io
import itertools
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import msgspec

from loadtests.errors import LoadTestError

MAX_FILE_BYTES = 1024**3
HEADER_SEARCH_ROWS = 20
DELIMITERS = ",;\t|"

Record = tuple[int, Any]  # its line, or its place in a JSON array, and its value


def field_name(header: str) -> str:
    """`Context Tokens`, `ContextTokens` and `context_tokens` are one name."""
    return re.sub(r"[\W_]", "", header).lower()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_FILE_BYTES or len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise LoadTestError("it is larger than 1 GiB: use a part of it")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise LoadTestError(error.strerror) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadTestError(f"line {line} is not UTF-8: save the file as UTF-8 text") from None
    if "\0" in text:
        raise LoadTestError("it holds NUL bytes: save the file as UTF-8 text")
    return io.StringIO(text, newline=None).read()


def text_records(text: str) -> Iterator[Record]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def json_records(text: str) -> Iterator[Record]:
    """One document, or one on each line."""
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        first_line = text.lstrip().partition("\n")[0].rstrip()
        if first_line.startswith("[") or first_line == "{":
            raise LoadTestError(f"line {_line_of(error, text)}: {error}") from None
    else:
        yield from enumerate(document if isinstance(document, list) else [document], 1)
        return
    for number, line in text_records(text):
        try:
            yield number, msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise LoadTestError(f"line {number}: {error}") from None


def _line_of(error: Exception, text: str) -> int:
    place = re.search(r"\(byte (\d+)\)", str(error))
    return text.encode().count(b"\n", 0, int(place[1]) if place else None) + 1


def csv_records(text: str, wanted: Container[str]) -> Iterator[Record]:
    """The header is the first row that names a wanted column; rows above it are titles."""
    csv.field_size_limit(MAX_FILE_BYTES)
    delimiter, header_line, header = _find_header(text, wanted)
    source = io.StringIO(text)
    reader = csv.reader(
        itertools.islice(source, header_line, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if any(cells[len(header) :]):
                raise LoadTestError(
                    f"line {line} has more cells than the header: put quotes around text with {delimiter!r}"
                )
            if any(cells) and cells != header:
                yield line, dict(zip(header, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise LoadTestError(f"line {line}: {error}: check its quotes") from None


def _find_header(text: str, wanted: Container[str]) -> tuple[str, int, list[str]]:
    for number, line in enumerate(itertools.islice(io.StringIO(text), HEADER_SEARCH_ROWS), 1):
        for delimiter in DELIMITERS:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if names := [field_name(cell) for cell in header if field_name(cell) in wanted]:
                if len(set(names)) < len(names):
                    raise LoadTestError(f"line {number} names one column twice")
                return delimiter if len(header) > 1 else "\0", number, header  # one column is never split
    raise LoadTestError("no header names a `prompt` column, or `input_tokens` and `output_tokens`")
