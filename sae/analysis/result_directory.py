"""Exclusive access to the output directory of a sweep or a probe."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sae.errors import InputError
from sae.files import lock_directory


@contextmanager
def lock_result_directory(path: str | Path, file_names: tuple[str, ...]) -> Iterator[Path]:
    """Yield the locked directory `path`, in which the block writes `file_names`.

    Raises `InputError` if one of them exists. If the block fails, those that it wrote are removed.
    """
    directory = Path(path).expanduser()
    file_paths = [directory / name for name in file_names]
    with lock_directory(directory):
        for file_path in file_paths:
            if file_path.exists():
                raise InputError(f"{directory} already holds a {file_path.stem}; choose another directory")
        try:
            yield directory
        except BaseException:
            for file_path in file_paths:
                file_path.unlink(missing_ok=True)
            raise


def find_parent_run(directory: Path) -> Path | None:
    """The run that holds `directory` as RUN/sweeps/NAME or RUN/probes/NAME, if one does."""
    parent = directory.expanduser().absolute().parent
    return parent.parent if parent.name in ("sweeps", "probes") else None
