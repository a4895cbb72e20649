"""What may leave the machine: a run's remembered wandb choices, and the filters for data without that permission."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sae.errors import InputError
from sae.files import read_json, require_version
from sae.fingerprint import compute_fingerprint
from sae.runs.directory import RunDirectory

CHOICES_FILE = "tracking.json"
CHOICES_VERSION = 1
# Settings whose text values come from our own vocabulary. Any other text may be a path, a label or a keyword.
PUBLIC_SETTINGS = {"arch", "corruptions", "device", "kernels", "pooling", "precision", "recipe", "site", "variants"}


@dataclass(frozen=True)
class TrackingChoices:
    enabled: bool = True
    upload_text: bool = False


def resolve_choices(run: Path, enabled: bool | None, upload_text: bool | None) -> TrackingChoices:
    """The run's remembered choices, overridden by those that are not None, which it remembers in turn."""
    remembered = _read_choices(run)
    choices = TrackingChoices(
        remembered.enabled if enabled is None else enabled,
        remembered.upload_text if upload_text is None else upload_text,
    )
    is_run = (run / "train.json").exists() or (run / "cfg.json").exists()
    if is_run and choices != remembered:
        record = {"version": CHOICES_VERSION, **asdict(choices), "location": describe_location(run)}
        with suppress(OSError):  # another user's run
            write_run_record(run, CHOICES_FILE, record)
    return choices


def _read_choices(run: Path) -> TrackingChoices:
    path = run / CHOICES_FILE
    if not path.exists():
        with suppress(OSError, InputError, KeyError, TypeError):
            return TrackingChoices(enabled=read_json(run / "train.json")["settings"]["wandb"] is not False)
        return TrackingChoices()
    try:
        record = read_json(path)
    except InputError as error:
        raise InputError(f"{error}; delete it, and give --no-wandb or --upload-text again") from None
    require_version(path, record.get("version"), CHOICES_VERSION)
    # A copy may belong to someone else, whose text the original's permission does not cover.
    upload_text = record.get("upload_text") is True and is_same_location(record.get("location", {}), run)
    return TrackingChoices(record.get("enabled") is not False, upload_text)


def write_run_record(run: Path, relative_path: str, record: Mapping[str, Any]) -> None:
    with RunDirectory(run).write_file(relative_path) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def describe_location(directory: Path) -> dict[str, Any]:
    return {"path": compute_fingerprint([bytes(directory.resolve())]), "inode": directory.stat().st_ino}


def is_same_location(location: Mapping[str, Any], directory: Path) -> bool:
    """False for a copy. A move keeps the inode, and a remount keeps the path."""
    return any(location.get(name) == value for name, value in describe_location(directory).items())


def select_public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    public = {
        name: value
        for name, value in config.items()
        if name in PUBLIC_SETTINGS or isinstance(value, int | float | None)
    }
    if isinstance(config.get("model"), str):
        public["model"] = _remove_directories(config["model"])
    return public


def write_public_dictionary(run: Path, output_directory: Path) -> None:
    """Save the run's dictionary without the paths in its origin and metadata."""
    from sae.dictionary.sae import SAE

    sae = SAE.load(run)
    if sae.origin is not None:
        sae.origin = replace(sae.origin, model=_remove_directories(sae.origin.model))
    sections = {name: section for name, section in sae.metadata.items() if isinstance(section, Mapping)}
    sae.metadata = {name: select_public_settings(section) for name, section in sections.items()}
    sae.save(output_directory)


def _remove_directories(model_name: str) -> str:
    """A hub id as it is, and of a path only the last component."""
    return Path(model_name).name if Path(model_name).is_absolute() else model_name
