"""The identity of a dictionary on disk, by which derived files name it. Importing this module does not import torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sae import files
from sae.errors import InputError
from sae.fingerprint import compute_fast_fingerprint

CONFIG_FILE = "cfg.json"
WEIGHTS_FILE = "sae_weights.safetensors"
PAGE_FILE = "dashboard/index.html"
_READ_CHUNK_BYTES = 1 << 18
_ENCODING_SETTINGS = (
    "architecture",
    "k",
    "apply_b_dec_to_input",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
)


def compute_stored_fingerprint(directory: Path) -> str:
    """Covers every stored weight and each setting that changes the codes, but not notes or the model's path."""
    return compute_fast_fingerprint(iterate_stored_content(directory))


@contextmanager
def remove_page_if_changed(directory: Path) -> Iterator[None]:
    """Remove a run's page if the block stores another dictionary. Other derived files are checked when they open."""
    if not (directory / PAGE_FILE).exists():
        yield
        return
    previous_fingerprint = None
    with suppress(InputError, OSError):
        previous_fingerprint = compute_stored_fingerprint(directory)
    yield
    if compute_stored_fingerprint(directory) != previous_fingerprint:
        (directory / PAGE_FILE).unlink(missing_ok=True)


def iterate_stored_content(directory: Path) -> Iterator[bytes | str]:
    """The items that a fingerprint of the stored dictionary hashes: the tensors' bytes, then the settings."""
    config = read_stored_config(directory)
    metadata = config["metadata"] if isinstance(config.get("metadata"), dict) else config
    with (directory / WEIGHTS_FILE).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        file.seek(header_size, os.SEEK_CUR)
        yield from iter(partial(file.read, _READ_CHUNK_BYTES), b"")
    yield json.dumps([metadata.get("hook_name"), *map(config.get, _ENCODING_SETTINGS)])


def read_stored_config(directory: Path) -> dict[str, Any]:
    """The content of cfg.json, or of its copy in the weights' header if the file is absent."""
    header = read_weights_header(directory)
    if CONFIG_FILE in header and not (directory / CONFIG_FILE).exists():
        return json.loads(header[CONFIG_FILE])
    try:
        return files.read_json(directory / CONFIG_FILE)
    except InputError as error:
        remedy = f"delete it to use the copy in {WEIGHTS_FILE}" if CONFIG_FILE in header else "restore it from a copy"
        raise InputError(f"{error}; correct it, or {remedy}") from None


def read_weights_header(directory: Path) -> dict[str, str]:
    """The metadata of the weights file. Raises `InputError` with a remedy if the file is absent or truncated."""
    path = directory / WEIGHTS_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} has no {WEIGHTS_FILE}: pass a run, or create one with `sae train` or `sae import`"
        )
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        remedy = "restore it from a copy, download it again, or create the run again in another directory"
        if (directory / "checkpoint.safetensors").exists():
            remedy = f"rebuild it from the checkpoint with `sae train --resume --out {directory}`"
        raise InputError(f"{path} is damaged ({error}); {remedy}") from None
