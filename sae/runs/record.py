"""`train.json`, which records what a run needs in order to resume."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sae import files
from sae.errors import InputError

RECORD_VERSION = 2


@dataclass(frozen=True)
class RunRecord:
    """The field names are the keys of the file. Version 1 has only the first three."""

    settings: dict[str, Any]
    source: str
    """The stream's fingerprint."""
    finished: bool
    held_out: bool = False
    """Whether training excludes the data in held_out.safetensors. False if version 1 started the run."""
    extent: Any = None
    """The part of the source that the run uses, so that a store may grow."""
    origin: dict[str, Any] | None = None
    """The fields of the stream's `Origin`, which include the model's revision and fingerprint."""
    diverged_step: int | None = None
    """The step by which training diverged. A resumed suite skips such a run."""


def read_record(path: Path) -> RunRecord:
    remedy = "without it the run cannot resume: restore it from a copy, or train again with another --out"
    try:
        content = files.read_json(path)
    except InputError as error:
        raise InputError(f"{error}; {remedy}") from None
    files.require_version(path, content.get("version"), RECORD_VERSION)
    if not isinstance(content.get("settings"), dict) or not {"source", "finished"} <= content.keys():
        raise InputError(f"{path} is damaged: expected the entries settings, source and finished; {remedy}")
    return RunRecord(**{field.name: content[field.name] for field in fields(RunRecord) if field.name in content})


def write_record(path: Path, record: RunRecord) -> None:
    files.write_json(path, {"version": RECORD_VERSION} | vars(record))
