"""Reading JSON Lines, and files that hold one JSON array."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sae.errors import InputError
from sae.text.columns import Record, select_columns


class _JsonNumber(str):
    """A number as it was written. Unlike a JSON string, it is not a document on its own."""


def read_json(path: Path, lines: Iterator[str], columns: Sequence[str], max_array_length: int) -> Iterator[Record]:
    """Yield one record per object. If there is one column, a string is a record too."""
    rows = _parse_rows(path, lines, max_array_length)
    if len(columns) == 1:
        rows = ((number, {columns[0]: row} if type(row) is str else row) for number, row in rows)
    return select_columns(path, rows, columns)


def _parse_rows(path: Path, lines: Iterator[str], max_array_length: int) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(parse_int=_JsonNumber, parse_float=_JsonNumber, parse_constant=lambda _: None)
    for line_number, line in enumerate(lines, 1):
        try:
            if line.lstrip().startswith("["):
                yield from enumerate(decoder.decode(_join_lines(path, chain([line], lines), max_array_length)), 1)
            elif line.strip():
                yield line_number, decoder.decode(line)
        except json.JSONDecodeError as error:
            error_line_number = line_number + error.doc.rstrip().count("\n", 0, error.pos)
            raise InputError(
                f"{path}, line {error_line_number}: not JSON Lines or one JSON array ({error.msg})"
            ) from None
        except RecursionError:
            raise InputError(f"{path}, line {line_number}: the JSON is nested too deeply") from None


def _join_lines(path: Path, lines: Iterator[str], max_length: int) -> str:
    buffer = io.StringIO()
    for line in lines:
        buffer.write(line)
        if buffer.tell() > max_length:
            raise InputError(f"{path}: a JSON array may hold {max_length:,} characters; use JSON Lines")
    return buffer.getvalue()
