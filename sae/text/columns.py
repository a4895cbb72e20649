"""Case-insensitive column lookup, and conversion of cells to text."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sae.errors import InputError

Record = tuple[int, list[str | None]]
"""A row's number, counted from 1, and its cells."""


def select_columns(source: object, rows: Iterable[tuple[int, Any]], columns: Sequence[str]) -> Iterator[Record]:
    """Convert numbered mappings to records. Every non-empty row must have every column, which may be null."""
    for row_number, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{source}, row {row_number}: expected an object with the key '{columns[0]}'")
        if row:
            yield row_number, [_read_cell(source, row_number, row, column) for column in columns]


def convert_class_labels(
    rows: Iterable[dict[str, Any]], class_names: Mapping[str, Sequence[str]], unlabelled_value: str | None
) -> Iterator[dict[str, Any]]:
    """Replace the class indexes in the columns of `class_names` by their names, and -1 by `unlabelled_value`."""
    names_by_index: dict[str, dict[int, str | None]] = {
        column: {-1: unlabelled_value, **dict(enumerate(names))} for column, names in class_names.items()
    }
    for row in rows:
        for column, names in names_by_index.items():
            row[column] = names.get(row[column], row[column])
        yield row


def _read_cell(source: object, row_number: int, row: Mapping[str, Any], column: str) -> str | None:
    if column in row:
        value = row[column]
    else:
        keys = list(row)
        value = row[keys[find_column_index(f"{source}, row {row_number}", keys, column)]]
    if isinstance(value, list | dict):
        raise InputError(f"{source}, row {row_number}: '{column}' holds a {type(value).__name__}, not text")
    if value is None or value != value:  # pandas saves an empty cell as NaN
        return None
    return value.decode() if isinstance(value, bytes) else str(value)


def normalize_name(name: str) -> str:
    """The form in which names are compared: NFKC-normalized, stripped and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column_index(source: object, names: Sequence[str], column: str) -> int:
    """The index of `column` in `names`. An exact match takes precedence over a normalized one."""
    indexes = [index for index, name in enumerate(names) if name == column]
    if not indexes:
        indexes = [index for index, name in enumerate(names) if normalize_name(name) == normalize_name(column)]
    if len(indexes) > 1:
        raise InputError(f"{source} has {len(indexes)} columns named '{column}'")
    if not indexes:
        raise create_missing_column_error(source, column, names)
    return indexes[0]


def create_missing_column_error(source: object, column: str, names: Sequence[str]) -> InputError:
    return InputError(f"{source} has no column '{column}'; it has {', '.join(repr(name[:30]) for name in names[:12])}")
