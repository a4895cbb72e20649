"""Resolution of a path or a hub id to one weights file."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from sae.errors import InputError
from sae.progress import log_message

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_WEIGHTS_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.safetensors", "params.npz", "ae.pt")
_CONFIG_FILES = ("cfg.json", "config.json", "activation_scaler.json")
_LISTED_CHOICE_COUNT = 3


def find_weights_file(source: str | Path) -> Path:
    """`source` is a file, a directory with one dictionary, or a URL or OWNER/REPOSITORY[/PATH] on the hub."""
    path = Path(source).expanduser()
    if path.is_file() and path.name in _CONFIG_FILES:
        path = path.parent
    if path.is_file():
        return path
    if path.is_dir():
        return path / _select_weights_file(source, _list_files(path))
    if isinstance(source, Path) or not re.match(r"\w+://|\w[\w.-]*/\w", source) or Path(path.parts[0]).is_dir():
        raise InputError(f"{source} does not exist")
    return _download_weights_file(source)


def _download_weights_file(source: str) -> Path:
    """Download one dictionary and the configs in the directories above it, or use the cache if the hub fails."""
    from huggingface_hub import parse_hf_uri

    uri = None
    try:
        uri = parse_hf_uri((source if "://" in source else f"hf://{source}").rstrip("/"))
        return _download_files(source, uri)
    except InputError:
        raise
    except Exception as error:  # the hub client and its HTTP library each raise their own types
        reason = _describe_hub_error(error)
        cached_path = None if uri is None else _find_cached_weights_file(source, uri)
        if cached_path is None:
            raise InputError(
                f"{source} is not a local path, and downloading it from the hub failed: {reason}"
            ) from error
        log_message(f"using the cached {cached_path}, since the hub request failed: {reason}")
        return cached_path


def _download_files(source: str, uri: "HfUri") -> Path:
    from huggingface_hub import HfApi

    hub = HfApi()
    repository_options: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
    file_names = hub.list_repo_files(uri.id, **repository_options)
    weights_name = _select_repository_file(source, uri.path_in_repo, file_names)
    config_names = {str(parent / name) for parent in PurePosixPath(weights_name).parents for name in _CONFIG_FILES}
    # The configs come first, so that cached weights imply cached configs.
    for name in sorted(config_names.intersection(file_names)):
        hub.hf_hub_download(uri.id, name, **repository_options)
    return Path(hub.hf_hub_download(uri.id, weights_name, **repository_options))


def _find_cached_weights_file(source: str, uri: "HfUri") -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # With no allowed pattern, a snapshot that has only some of the repository's files counts as complete.
        snapshot = Path(
            snapshot_download(
                uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True, allow_patterns=[]
            )
        )
        return snapshot / _select_repository_file(source, uri.path_in_repo, _list_files(snapshot))
    except (OSError, ValueError):
        return None


def _describe_hub_error(error: Exception) -> str:
    """One line. The hub client puts only the HTTP status on its first line, and the reason on later ones."""
    from huggingface_hub.errors import GatedRepoError

    reason = " ".join(str(error).split())
    if isinstance(error, GatedRepoError):
        return f"{reason} Request access on the repository's page, then run `hf auth login`."
    return reason


def _list_files(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()]


def _select_repository_file(source: str, path_in_repository: str, file_names: list[str]) -> str:
    """`path_in_repository` if it is a file, else the only dictionary below it."""
    if path_in_repository in file_names:
        return path_in_repository
    prefix = f"{path_in_repository}/" if path_in_repository else ""
    relative_names = (name.removeprefix(prefix) for name in file_names if name.startswith(prefix))
    return prefix + _select_weights_file(source, relative_names)


def _select_weights_file(source: str | Path, file_names: Iterable[str]) -> str:
    """The only dictionary among the files. A top-level one takes precedence over checkpoints in subdirectories."""
    # Hidden files come from macOS, Jupyter and interrupted saves.
    paths = sorted(PurePosixPath(name) for name in file_names if "/." not in f"/{name}")
    candidates = [path for path in paths if path.name in _WEIGHTS_FILES]
    candidates = [path for path in candidates if len(path.parts) == 1] or candidates
    candidates = candidates or [path for path in paths if path.suffix.lower() in (".pt", ".pth", ".npz")]
    if not candidates:
        raise InputError(f"{source} contains no dictionary: expected {', '.join(_WEIGHTS_FILES)}, *.pt or *.npz")
    if len(candidates) > 1:
        choices = [
            str(path.parent if path.name in _WEIGHTS_FILES and len(path.parts) > 1 else path)
            for path in candidates[:_LISTED_CHOICE_COUNT]
        ]
        if len(candidates) > _LISTED_CHOICE_COUNT:
            choices.append("...")
        raise InputError(f"{source} contains {len(candidates)} dictionaries; add one to the path: {', '.join(choices)}")
    return str(candidates[0])
