"""The directory of a suite, and its `suite.json`, which records what the suite needs in order to resume."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sae import files
from sae.errors import InputError

SUITE_FILE = "suite.json"
SUITE_VERSION = 1


@dataclass(frozen=True)
class SuiteRecord:
    """The field names are the keys of the file."""

    settings: dict[str, Any]
    """As they were given, with their lists. Each run's train.json has the resolved defaults."""
    runs: list[str]
    """The names of the runs' subdirectories."""


def read_suite_record(directory: Path, resume: bool) -> SuiteRecord | None:
    """The record of the suite to resume, or None if `directory` is free for a new suite."""
    path = directory / SUITE_FILE
    if not path.exists():
        if directory.is_file():
            raise InputError(f"{directory} is a file; --out names a directory")
        if not files.is_unused_directory(directory):
            raise InputError(f"{directory} is not empty, and holds no suite to resume; choose another --out")
        return None
    if not resume:
        # A suite that was refused for its data has only its record and the runs' locks.
        if all(files.is_unused_directory(entry) for entry in directory.glob("[!.]*") if entry != path):
            return None
        raise InputError(f"{directory} already holds a suite; continue it with --resume, or choose another --out")
    remedy = "restore it from a copy, or resume each run alone"
    try:
        content = files.read_json(path)
    except InputError as error:
        raise InputError(f"{error}; {remedy}") from None
    files.require_version(path, content.get("version"), SUITE_VERSION)
    if not isinstance(content.get("settings"), dict) or not isinstance(content.get("runs"), list):
        raise InputError(f"{path} is damaged: expected the entries settings and runs; {remedy}")
    return SuiteRecord(content["settings"], content["runs"])


def write_suite_record(directory: Path, record: SuiteRecord) -> None:
    """The caller must hold the directory's lock."""
    files.write_json(directory / SUITE_FILE, {"version": SUITE_VERSION} | vars(record))
