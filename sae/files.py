"""Atomic writes, directory locks, and reads that name a damaged file."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from rich.filesize import decimal
from safetensors import SafetensorError, safe_open

from sae.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL_PREFIX = ".partial."


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A directory, since safetensors creates its own temporary file; a unique one, since writers may be concurrent.
    temporary_directory = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=path.parent))
    temporary_path = temporary_directory / path.name
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the directory's write lock. It is reentrant, and released when the process exits."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory.resolve() / ".lock", timeout=0, is_singleton=True).acquire()
    except Timeout:
        raise InputError(f"another command is writing {directory}") from None
    with lock:
        remove_partial_files(directory)
        yield


def remove_partial_files(*directories: Path) -> None:
    """Remove the temporary files of killed writers. The caller must hold the write lock."""
    for path in [path for directory in directories for path in directory.glob(f"{PARTIAL_PREFIX}*")]:
        shutil.rmtree(path, ignore_errors=True)


def is_unused_directory(path: Path) -> bool:
    """Whether `path` is absent, or a directory with only hidden entries."""
    return not path.exists() or (path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir()))


def require_disk_space(directory: Path, byte_count: int) -> None:
    """Raise `InputError` if `byte_count` bytes do not fit on the directory's disk."""
    existing_parent = next(path for path in (directory, *directory.resolve().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_parent).free
    if byte_count > free_bytes:
        raise InputError(f"{directory} needs {decimal(byte_count)} of disk, but has {decimal(free_bytes)} free")


def require_version(path: Path, version: object, latest_version: int) -> None:
    if not isinstance(version, int) or not 1 <= version <= latest_version:
        raise InputError(
            f"{path} has format version {version!r}; this release of sparsescope reads up to {latest_version}"
        )


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return content


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    from safetensors.torch import save_file

    with write_atomically(path) as temporary_path:
        host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # follows the umask, which cannot be read without setting it
        try:
            save_file(host_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        # safetensors creates files with mode 600, which other users of a shared disk could not read.
        temporary_path.chmod(default_mode)


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors of a safetensors file, on the CPU, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
