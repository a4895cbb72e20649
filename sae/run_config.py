"""The settings of `sae train`, which add the data source and the output directory to `TrainConfig`, and their files."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from tyro.conf import arg

from sae import flags
from sae.dictionary.origin import Site
from sae.errors import InputError
from sae.training.config import TrainConfig
from sae.training.setting_types import convert_setting, format_device

LIST_SETTINGS = ("layer", "site", "l0")  # a list of any of them asks for a suite
SOURCE_SETTINGS = {"model", "data", "activations"}  # they may move before a resume; their fingerprint must match
UNRECORDED_SETTINGS = {"out", "resume", "device", "kernels", "upload_text"}


@dataclass(frozen=True)
class RunConfig(TrainConfig):
    model: str | None = None
    """A language model: a hub id or a directory."""
    layer: int | None = None
    """The index of the block, from 0."""
    site: Site = "resid"
    """The block's output, its MLP's or attention's output, or its MLP's input mapped to its output."""
    context: int = 128
    """Tokens per sequence."""
    data: Annotated[str | None, arg(help=flags.DATA_HELP)] = None
    split: flags.Split = "train"
    data_config: flags.DataConfig = None
    column: flags.Column = None
    activations: str | None = None
    """Instead of a model: one or more stores from `sae harvest`, or an [n, d] array in .npy or .safetensors."""
    out: str | None = None
    """The directory of the run or the suite: new or empty."""
    resume: bool = False
    """Continue the run or the suite in --out, with its own settings. If there is none, start one."""
    wandb: flags.Wandb = None
    upload_text: flags.UploadText = None
    artifact: bool = False
    """Also log the finished run's directory to wandb."""


def validate_settings(settings: Iterable[tuple[Any, Any]], source_name: str) -> dict[str, Any]:
    """The (key, value) `settings` that are not None, with the names and types of `RunConfig`'s fields.

    The `LIST_SETTINGS` may also be lists, and `layer` may be "all". `source_name` says in error messages where the
    settings come from.
    """
    annotations = get_type_hints(RunConfig)
    validated: dict[str, Any] = {}
    for key, value in settings:
        name = _normalize_name(key)
        if name not in annotations:
            suggestion = "".join(f"; did you mean {match}?" for match in get_close_matches(name, annotations, n=1))
            raise InputError(f"{source_name} has an unknown setting {key!r}{suggestion}")
        if name in validated:
            raise InputError(f"{source_name} sets {name} twice")
        if name == "device":
            value = format_device(value)
        if name in ("data", "activations") and _is_data_source(value):
            validated[name] = value
        elif name == "layer" and isinstance(value, str) and value.strip().lower() == "all":
            validated[name] = "all"
        elif name in LIST_SETTINGS and _is_list(value):
            validated[name] = _convert_list(value, annotations[name], f"{source_name}: {key}")
        else:
            validated[name] = convert_setting(value, annotations[name], f"{source_name}: {key}")
    return {name: value for name, value in validated.items() if value is not None}


def _normalize_name(key: Any) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def find_list_settings(settings: Mapping[str, Any]) -> list[str]:
    """The names of the validated `settings` that ask for a suite."""
    return [name for name in LIST_SETTINGS if isinstance(settings.get(name), list) or settings.get(name) == "all"]


def _is_list(value: Any) -> bool:
    """True for ranges and arrays too."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1


def _convert_list(values: Any, annotation: Any, label: str) -> list[Any]:
    items = values.tolist() if hasattr(values, "tolist") else values
    converted = [convert_setting(item, annotation, label) for item in items]
    if not converted or None in converted or len(set(converted)) < len(converted):
        raise InputError(f"{label} must list one or more distinct values, got {converted}")
    return converted


def _is_data_source(value: Any) -> bool:
    """Whether `value` is a path, an iterable, a torch dataset or a stream. Their readers validate them."""
    return isinstance(value, Iterable | Path) or hasattr(value, "__getitem__") or hasattr(value, "batches")


def read_config(path: Path) -> dict[str, Any]:
    """The validated settings in a TOML or YAML file."""
    import yaml

    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise InputError(f"{path} is not a .toml, .yaml or .yml file")
    try:
        text = path.read_text(encoding="utf-8-sig")
        entries = list(tomllib.loads(text).items()) if suffix == ".toml" else _get_yaml_entries(yaml.compose(text))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    for key, value in entries:
        if isinstance(value, dict) or (isinstance(value, list) and _normalize_name(key) not in LIST_SETTINGS):
            raise InputError(
                f"{path}: {key} holds a list or a section; settings are at the top level, "
                f"and only {', '.join(LIST_SETTINGS)} take lists"
            )
    return validate_settings(entries, str(path))


def _get_yaml_entries(root_node: Any) -> list[tuple[Any, Any]]:
    """The values as source text. Loading them would drop a repeated key, and read 010 as 8 and 1.10 as 1.1."""
    if root_node is None:
        return []
    if root_node.id != "mapping":
        raise ValueError("it must hold settings such as `l0: 32`")
    return [(key.value, _get_yaml_value(value)) for key, value in root_node.value]


def _get_yaml_value(node: Any) -> Any:
    """Text, None, or a list of them. A mapping or a node with a Python tag gives an empty section, which is refused."""
    if node.id == "scalar":
        return None if node.tag.endswith(":null") else node.value
    return [_get_yaml_value(item) for item in node.value] if node.tag.endswith(":seq") else {}
