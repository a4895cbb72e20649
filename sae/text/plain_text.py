"""Reading a plain text file as one document."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from sae.errors import InputError
from sae.text.columns import Record
from sae.text.file_formats import get_file_format

MAX_DOCUMENT_CHARACTERS = 2**16  # a longer file becomes several documents, so memory does not grow with its size


def read_plain_text(path: Path, file: IO[str], columns: Sequence[str]) -> Iterator[Record]:
    """Yield the text as it was saved, without trailing blank lines. Each record is numbered by its first line."""
    if len(columns) != 1:
        raise InputError(f"{path} is plain text, without the columns {', '.join(columns)}; use CSV or JSON Lines")
    line_number = 1
    for text in _read_blocks(file):
        if (zero_index := text.find("\0")) >= 0:
            line_number += text.count("\n", 0, zero_index)
            raise InputError(f"{path} is not UTF-8 text: line {line_number} holds a zero byte")
        if line_number == 1 and not get_file_format(path):
            _require_not_json_lines(path, text)
        if not text.isspace():
            yield line_number, [text]
        line_number += text.count("\n")


def _read_blocks(file: IO[str]) -> Iterator[str]:
    """Yield consecutive blocks of at most MAX_DOCUMENT_CHARACTERS. The last ends with the last non-blank line."""
    text = ""
    while chunk := file.read(MAX_DOCUMENT_CHARACTERS):
        text += chunk
        # Trailing whitespace stays in the buffer, so blank lines at the end of the file do not move a cut.
        while len(text) > MAX_DOCUMENT_CHARACTERS and (
            not text[MAX_DOCUMENT_CHARACTERS:].isspace() or len(text) > 3 * MAX_DOCUMENT_CHARACTERS
        ):
            end = _find_block_end(text)
            yield text[:end]
            text = text[end:]
    if content_length := len(text.rstrip()):
        yield text[: text.find("\n", content_length) + 1 or len(text)]


def _find_block_end(text: str) -> int:
    """The index after the last line break within the size limit, else of the last space, else the limit."""
    if (index := text.rfind("\n", 0, MAX_DOCUMENT_CHARACTERS)) >= 0:
        return index + 1
    if (index := text.rfind(" ", 0, MAX_DOCUMENT_CHARACTERS)) > 0:
        return index
    return MAX_DOCUMENT_CHARACTERS


def _require_not_json_lines(path: Path, text: str) -> None:
    """Refuse a file without a known suffix whose first line is a JSON object, since its format is ambiguous."""
    first_line = text.lstrip().partition("\n")[0]
    if not first_line.startswith("{"):
        return
    with suppress(json.JSONDecodeError, RecursionError):
        json.loads(first_line)
        raise InputError(
            f"{path} starts with a JSON object, but its suffix names no format; "
            "add .jsonl to its name to parse it, or .txt to read it as plain text"
        )
