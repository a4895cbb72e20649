"""Resolving a data name to local files. Every entry of a directory is either read or named in a message."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from sae.errors import InputError
from sae.progress import log_message
from sae.text.file_formats import get_file_format
from sae.text.splits import ALL_SPLITS, select_split

HUB_NAME_PATTERN = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@\S+)?")
METADATA_FILE_PATTERN = re.compile(r"(readme|licen[sc]es?)\..*|(dataset_\w+|state)\.json", re.IGNORECASE)
# Every command locks its output directory before it writes. A copy may lack the lock file, but has the data.
OUTPUT_FILE_PATTERN = re.compile(r"\.lock|sweep\.json|.*\.safetensors")
MAX_LISTED_NAMES = 10


def find_local_files(data: str | Path, split: str) -> list[Path] | None:
    """The files that `data` names, or None for a hub dataset. A directory that has splits gives only `split`."""
    root = Path(data).expanduser()
    if not str(data):
        raise InputError("the name of the data is empty")
    if not root.exists():
        if _is_hub_name(data):
            return None
        hint = "; a hub dataset is named OWNER/NAME" if re.fullmatch(r"[\w-]+", str(data)) else ""
        raise InputError(f"no such file or directory: {data}{hint}")
    if root.is_dir():
        return _find_directory_files(root, split)
    if not root.is_file():
        raise InputError(f"{data} is a pipe or a device, which cannot be read twice; save it as a file")
    return [root]


def _is_hub_name(data: str | Path) -> bool:
    # Only OWNER/NAME goes to the hub. Given `text` or `json`, `datasets` would read the working directory.
    match = HUB_NAME_PATTERN.fullmatch(data) if isinstance(data, str) else None
    if not match:
        return False
    repository = Path(match["repository"])
    return not get_file_format(repository) and not repository.parent.is_dir()


def _find_directory_files(root: Path, split: str) -> list[Path]:
    if (root / "sae_weights.safetensors").exists() or (root / "shard-000000.safetensors").exists():
        raise InputError(f"{root} is a run or an activation store, not text")
    paths = []
    skipped_paths: dict[str, list[Path]] = defaultdict(list)
    for path, skip_reason in _walk_directory(root, frozenset([root.resolve()])):
        if skip_reason:
            skipped_paths[skip_reason].append(path)
        else:
            paths.append(path)
    if not paths:
        details = "".join(f"; {line}" for line in _describe_skipped_paths(root, skipped_paths))
        raise InputError(f"{root} holds no text, CSV, JSON Lines or Parquet file{details}")

    selected_paths, ambiguous_paths = select_split(root, paths, split)
    if ambiguous_paths:
        names = _format_paths(root, ambiguous_paths)
        _log_once(f"{root}: the split 'train' includes {names} (no split in the name); rename any that is test data")
    if other_paths := sorted(set(paths) - set(selected_paths)):
        skipped_paths[f"not in the split '{split}'; the split '{ALL_SPLITS}' has every file"] = other_paths
    for line in _describe_skipped_paths(root, skipped_paths):
        _log_once(f"{root}: {line}")
    return selected_paths


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield each file and each skipped directory in sorted order, with the reason to skip it. Links are followed."""
    for path in _list_directory(directory):
        if path.name.startswith("."):
            yield path, "hidden"
        elif not path.is_dir():
            yield path, _find_skip_reason(path)
        elif path.resolve() in ancestors:
            yield path, "link to a parent directory"
        elif any(OUTPUT_FILE_PATTERN.fullmatch(child.name) for child in _list_directory(path)):
            yield path, "run, store or model"
        else:
            yield from _walk_directory(path, ancestors | {path.resolve()})


def _list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}") from None


def _find_skip_reason(path: Path) -> str | None:
    if not path.is_file():
        return "broken link, pipe or device"
    if METADATA_FILE_PATTERN.fullmatch(path.name):
        return "README, licence or dataset metadata"
    return None if get_file_format(path) else "unknown suffix"


def _describe_skipped_paths(root: Path, paths_by_reason: dict[str, list[Path]]) -> Iterator[str]:
    for reason, paths in paths_by_reason.items():
        yield f"skipped {_format_paths(root, paths)} ({reason})"


def _format_paths(root: Path, paths: list[Path]) -> str:
    names = ", ".join(repr(path.relative_to(root).as_posix()) for path in paths[:MAX_LISTED_NAMES])
    remainder = f" and {len(paths) - MAX_LISTED_NAMES:,} more" if len(paths) > MAX_LISTED_NAMES else ""
    return names + remainder


@cache
def _log_once(message: str) -> None:
    """One command resolves its data several times."""
    log_message(message)
