"""Option parsing and result printing, shared by the subcommands."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from itertools import takewhile
from typing import Annotated, Any, TypeVar

import tyro

from sae.errors import InputError

T = TypeVar("T")
Texts = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="TEXT ...")]
"""Accepts `--flag A B` as well as `--flag A --flag B`."""


def flatten_groups(groups: Texts) -> list[str]:
    return [text for group in groups for text in group]


def parse_options(options_type: type[T], command: str, args: list[str]) -> T:
    """Fill a dataclass from the command line. The fields of nested dataclasses become flags without a prefix."""
    try:
        with redirect_stderr(io.StringIO()) as error_output:
            return tyro.cli(options_type, prog=f"sae {command}", args=args, config=[tyro.conf.OmitArgPrefixes])
    except SystemExit as error:
        if not error.code:
            raise
        if isinstance(error.__context__, InputError):
            raise error.__context__ from None
        # tyro prints a panel. The cause runs from its title to the first separator or blank line.
        lines = [line.strip("│| ") for line in error_output.getvalue().splitlines()[1:]]
        cause = takewhile(lambda line: line.strip("─-"), lines[bool(lines and not lines[0].strip("-")) :])
        raise InputError(f"{' '.join(cause).rstrip('.')}; see `sae {command} --help`") from None


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Print one JSON object, or one line per entry."""
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(result, default=str))
        return
    name_width = max(map(len, result))
    for name, value in result.items():
        print(f"{name:<{name_width}}  {_format_value(value)}")


def print_results(results: Sequence[Mapping[str, Any]], as_json: bool, columns: Sequence[str]) -> None:
    """Print a suite's results: `{"runs": results}` as JSON, or a table of those `columns` that any result has."""
    if as_json:
        print_result({"runs": results}, as_json=True)
        return
    if os.environ.get("RANK", "0") != "0":
        return
    names = [name for name in columns if any(name in result for result in results)]
    rows = [names, *([_format_value(result.get(name, "-")) for name in names] for result in results)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
