"""Recognition of a directory of runs. Importing this module does not import torch."""

import re
from pathlib import Path

from sae.dictionary.stored_identity import CONFIG_FILE, WEIGHTS_FILE
from sae.errors import InputError
from sae.progress import log_message
from sae.runs.directory import RunDirectory
from sae.runs.record import RunRecord
from sae.runs.suite_directory import SUITE_FILE, read_suite_record


def is_suite_directory(path: str | Path) -> bool:
    """Whether `path` has a suite.json, or has runs as subdirectories and is no run itself."""
    directory = Path(path).expanduser()
    if (directory / SUITE_FILE).is_file():
        return True
    is_run = any((directory / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE, "train.json"))
    return not is_run and bool(_list_runs(directory))


def find_runs(directory: Path) -> list[Path]:
    """The subdirectories that hold a dictionary, sorted by name. Raises `InputError` if there is none.

    A run that diverged is omitted. A message names such runs, and another says if a suite is unfinished.
    """
    if (directory / CONFIG_FILE).exists():
        raise InputError(f"{directory} is one run, not a directory of runs; use Scope.load, or pass a list")
    dictionary_paths = _list_runs(directory)
    suite_paths = [directory / name for name in _read_run_names(directory)]
    records = {path: _read_run_record(path) for path in [*suite_paths, *dictionary_paths]}
    diverged_paths = [path for path, record in records.items() if record and record.diverged_step is not None]
    runs = [path for path in dictionary_paths if path not in diverged_paths]

    notes = []
    if diverged_paths:
        notes.append(f"runs that diverged are omitted: {', '.join(path.name for path in diverged_paths)}")
    unfinished_count = 0
    for path in suite_paths:
        record = records[path]
        is_finished = record.finished if record else path in dictionary_paths
        unfinished_count += not is_finished and path not in diverged_paths
    if unfinished_count:
        notes.append(
            f"{unfinished_count} of {len(suite_paths)} runs have not finished training; "
            f"continue with: {RunDirectory(directory).resume_command}"
        )
    if not runs:
        cause = "; ".join(notes) or f"expected subdirectories with a {CONFIG_FILE}"
        raise InputError(f"no runs in {directory}: {cause}")
    for note in notes:
        log_message(note)
    return runs


def require_single_run(path: str | Path, operation: str) -> None:
    """Raise `InputError`, naming `operation` and one of the runs, if `path` is a suite."""
    if is_suite_directory(path):
        runs = _list_runs(Path(path).expanduser())
        example = f", such as {Path(path) / runs[0].name}" if runs else ""
        raise InputError(f"{path} is a suite, but {operation} takes one run; name one{example}")


def _list_runs(directory: Path) -> list[Path]:
    return sorted((path.parent for path in directory.glob(f"[!.]*/{CONFIG_FILE}")), key=_split_numbers)


def _split_numbers(path: Path) -> list[str | float]:
    """A sort key by which `resid-0-l0-8` precedes `resid-0-l0-16`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _read_run_names(directory: Path) -> list[str]:
    """The runs that suite.json lists. Only a resume needs that file, so an absent or damaged one gives none."""
    try:
        record = read_suite_record(directory, resume=True)
    except InputError:
        return []
    return [str(name) for name in record.runs] if record else []


def _read_run_record(run: Path) -> RunRecord | None:
    """None for an absent or damaged train.json, which only a resume needs."""
    try:
        return RunDirectory(run).read_optional_record()
    except InputError:
        return None
