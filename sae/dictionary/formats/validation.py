"""Reading of a dictionary's files, and checks of the settings in its config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sae import files
from sae.errors import InputError

DAMAGED_FILE_REMEDY = "copy or download it again, or repeat the command that wrote it"


def read_weights_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header of a safetensors file."""
    try:
        return files.read_tensors(path)
    except InputError as error:
        raise InputError(f"{error}; {DAMAGED_FILE_REMEDY}") from None


def read_config(path: Path, remedy: str = DAMAGED_FILE_REMEDY) -> dict[str, Any]:
    try:
        return files.read_json(path)
    except InputError as error:
        raise InputError(f"{error}; {remedy}") from None


def read_optional_config(path: Path) -> dict[str, Any]:
    """The JSON object at `path`, or {} if there is no such file."""
    return read_config(path) if path.is_file() else {}


def require_known_names(path: Path, kind: str, names: Iterable[str], known_names: Iterable[str]) -> None:
    unknown_names = sorted(map(str, set(names) - set(known_names)))
    if unknown_names:
        raise InputError(f"{path} has the {kind} {unknown_names[0]!r}, which sparsescope does not support")


def get_setting(
    path: Path, config: Mapping[str, Any], key: str, allowed: type | tuple[Any, ...], default: Any = None
) -> Any:
    """config[key], which must have the type `allowed` or be one of its values. Absent and null give `default`."""
    value = config.get(key)
    if value is None:
        return default
    if isinstance(allowed, tuple):
        is_valid = value in allowed
        expected = ", ".join(map(str, allowed))
    else:
        is_valid = type(value) is allowed or (allowed is float and type(value) is int)
        expected = f"values of type {allowed.__name__}"
    if not is_valid:
        raise InputError(f"{path}: {key} is {value!r}, but sparsescope supports only {expected}")
    return value
