"""Reading delimited files (CSV, TSV) as spreadsheets and programs save them."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from sae.errors import InputError
from sae.text.columns import Record, create_missing_column_error, find_column_index, normalize_name
from sae.text.file_formats import get_file_format

HEADER_SEARCH_LINES = 20
UNIT_SEPARATOR = "\x1f"  # the delimiter of a single column: it does not occur in text
QUOTED_CELL_PATTERN = re.compile(r'"((?:[^"]|"")*+)"')


def _load_private_csv_module() -> Any:
    """A second instance of `csv`'s C module. Its `field_size_limit` is separate from the process's."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


csv = _load_private_csv_module()


def read_table(path: Path, lines: Iterator[str], columns: Sequence[str], max_cell_length: int) -> Iterator[Record]:
    """Yield one record per non-empty row, numbered by its first line."""
    csv.field_size_limit(max_cell_length)
    header_line_number, header_line, delimiter, header = _find_header(path, lines, columns)
    column_indexes = [find_column_index(path, header, column) for column in columns]
    header_names = list(map(normalize_name, header))
    if get_file_format(path) == "tsv" and delimiter in ("\t", UNIT_SEPARATOR):
        rows = _parse_tsv_rows(path, lines, header_line_number + 1, len(header))
    else:
        rows = _parse_csv_rows(path, lines, header_line_number + 1, delimiter, f"{delimiter} " in header_line)
    max_name_length = 2 * max(map(len, header))  # longer cells are not normalized, for speed
    for line_number, cells in rows:
        if not any(map(str.strip, cells)) or cells == header:  # concatenated files repeat their header
            continue
        if len(cells) == len(header) > 1 and len(cells[column_indexes[0]]) <= max_name_length:
            names = list(map(normalize_name, cells))
            if names == header_names:
                continue
            if sorted(names) == sorted(header_names):
                raise InputError(f"{path}, line {line_number}: a second header has the columns in another order")
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{path}, line {line_number}: {len(cells)} cells under a header of {len(header)}; "
                "check its delimiters and quotation marks"
            )
        yield line_number, [cells[index] if index < len(cells) else None for index in column_indexes]


def _parse_csv_rows(
    path: Path, lines: Iterator[str], line_number: int, delimiter: str, has_padded_header: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """A cell's leading spaces are text, unless the header has them too, or its row has them before a quoted cell."""
    exact_dialect = csv.Dialect(delimiter=delimiter, strict=True)
    padded_dialect = csv.Dialect(delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for line in lines:
            is_padded = has_padded_header or (' "' in line and _has_padded_quoted_cell(line, delimiter))
            reader = csv.reader(chain([line], lines), padded_dialect if is_padded else exact_dialect)
            yield line_number, next(reader)
            line_number += reader.line_num
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise InputError(f"{path}, line {line_number}: {reason}; check its quotation marks") from None


def _has_padded_quoted_cell(line: str, delimiter: str) -> bool:
    return re.search(f'(?:^|[{delimiter}]) +"(?!"[^{delimiter}\\n])', line) is not None


def _parse_tsv_rows(
    path: Path, lines: Iterator[str], line_number: int, column_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Lines that have every cell are never joined, since many programs write TSV without quoting."""
    (lines,) = tee(lines, 1)  # copying a `tee` iterator reads ahead without consuming it
    for line in lines:
        cells = line.removesuffix("\n").split("\t")
        line_count = 1
        if '"' in line:
            next_line = next(filter(str.strip, copy(lines)), line)
            if _has_every_cell(line, column_count) and _has_every_cell(next_line, column_count):
                cells = list(map(_unquote_cell, cells))
            else:
                _, cells = next(_parse_csv_rows(path, chain([line], lines), line_number, "\t"))
                line_count += sum(cell.count("\n") for cell in cells)
        yield line_number, cells
        line_number += line_count


def _has_every_cell(line: str, column_count: int) -> bool:
    """Whether a tab-separated line has `column_count` cells. Further empty cells are ignored."""
    return line.rstrip().count("\t") < column_count <= line.count("\t") + 1


def _unquote_cell(cell: str) -> str:
    """Unquote a cell that is wholly quoted, as spreadsheets write it. Other quotation marks are text."""
    match = QUOTED_CELL_PATTERN.fullmatch(cell.strip(" "))
    return match[1].replace('""', '"') if match else cell


def _find_header(path: Path, lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, str, list[str]]:
    """The number, text, delimiter and cells of the first line that names `columns`. Title lines may precede it."""
    expected_names = set(map(normalize_name, columns))
    rejected_rows = []
    previous_line = ""
    non_empty_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",;\t \n"))
    for line_number, line in islice(non_empty_lines, HEADER_SEARCH_LINES):
        for delimiter in [character for character in ",;\t|" if character in line] or [UNIT_SEPARATOR]:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if not expected_names <= set(map(normalize_name, cells)):
                rejected_rows.append(cells)
                continue
            # Below a line that fills every column, this is a data row whose values equal the column names.
            previous_cells = previous_line.strip().split(delimiter)
            if not (len(previous_cells) == len(cells) > 1 and all(cell[:1].strip() for cell in previous_cells)):
                return line_number, line, delimiter, cells
        previous_line = "" if line.lower().startswith("sep=") else line
    if not rejected_rows:
        raise InputError(f"{path} is empty")
    names = max(rejected_rows[:4], key=len)
    missing_column = next(column for column in columns if normalize_name(column) not in map(normalize_name, names))
    raise create_missing_column_error(path, missing_column, names)
