"""Reading named columns as text from a file, a directory or a hub dataset."""

import io
import lzma
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from sae.errors import InputError
from sae.text.arrow_files import read_arrow_file
from sae.text.columns import Record
from sae.text.file_discovery import find_local_files
from sae.text.file_formats import get_file_format, open_decompressed
from sae.text.hub_datasets import read_hub_dataset
from sae.text.json_files import read_json
from sae.text.plain_text import read_plain_text
from sae.text.tables import read_table

MAX_RECORD_CHARACTERS = 2**26  # for CSV and JSON


def read_records(
    data: str | Path,
    columns: Sequence[str],
    split: str = "train",
    config: str | None = None,
    unlabelled_value: str | None = None,
) -> Iterator[Record]:
    """Yield each row's number and its cells in `columns`, exactly as written. A missing cell is None.

    A ClassLabel column gives its class names, and `unlabelled_value` for -1.
    """
    paths = find_local_files(data, split)
    if paths is None:
        yield from read_hub_dataset(str(data), columns, split, config, unlabelled_value=unlabelled_value)
        return
    for path in paths:
        yield from read_file(path, columns, unlabelled_value)


def read_file(path: Path, columns: Sequence[str], unlabelled_value: str | None = None) -> Iterator[Record]:
    """Yield the records of one file. An unknown suffix means plain text."""
    file_format = get_file_format(path) or "text"
    try:
        if file_format in ("parquet", "arrow"):
            yield from read_arrow_file(path, file_format, columns, unlabelled_value)
            return
        with io.TextIOWrapper(open_decompressed(path), encoding="utf-8-sig") as file:
            if file_format == "text":
                yield from read_plain_text(path, file, columns)
            elif file_format == "json":
                yield from read_json(path, _read_lines(path, file), columns, MAX_RECORD_CHARACTERS)
            else:
                yield from read_table(path, _read_lines(path, file), columns, MAX_RECORD_CHARACTERS)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 text, CSV, JSON Lines or Parquet") from None
    except InputError:
        raise
    except (ValueError, OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_lines(path: Path, file: IO[str]) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{path}, line {line_number}: a record may hold at most {MAX_RECORD_CHARACTERS:,} characters"
            )
        yield line.removeprefix("\ufeff")  # concatenated files keep each byte-order mark
