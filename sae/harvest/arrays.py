"""Reading and validating arrays [n, d]. Files are read without a memory map, whose pages would stay resident."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sae.errors import InputError

SAFETENSORS_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
CHECKSUM_BYTES = 2
SHARD_REMEDY = "repeat the harvest command to repair it"
ARRAY_REMEDY = "save or copy it again"


@dataclass(frozen=True)
class ArrayFile:
    """A row-major array in a file. Offsets are in bytes from the start of the file."""

    path: Path
    data_offset: int
    shape: tuple[int, int]
    dtype: torch.dtype
    checksum_offset: int | None = None
    """None if the file has no per-row checksums."""

    def __len__(self) -> int:
        return self.shape[0]

    def read_spans(self, spans: list[tuple[int, int]], output: Tensor) -> None:
        """Fill `output` with the concatenated (first row, row count) spans."""
        output_bytes = output.view(torch.uint8).numpy().reshape(-1).data
        bytes_per_row = self.shape[1] * self.dtype.itemsize
        start = 0
        stored_checksums = b""
        with self.path.open("rb", buffering=0) as file:
            for first_row, row_count in spans:
                byte_count = row_count * bytes_per_row
                file.seek(self.data_offset + first_row * bytes_per_row)
                if file.readinto(output_bytes[start : start + byte_count]) != byte_count:
                    remedy = ARRAY_REMEDY if self.checksum_offset is None else SHARD_REMEDY
                    raise InputError(f"{self.path} is damaged: it is truncated; {remedy}")
                start += byte_count
                if self.checksum_offset is not None:
                    file.seek(self.checksum_offset + CHECKSUM_BYTES * first_row)
                    stored_checksums += file.read(CHECKSUM_BYTES * row_count)
        if self.checksum_offset is not None and stored_checksums != compute_checksums(output).tobytes():
            raise create_checksum_error(self.path)


def compute_checksums(x: Tensor) -> np.ndarray:
    """[n] int16: the wrapping sum of each row's 16-bit words, plus 1 so that a zeroed region does not match."""
    return x.view(torch.int16).numpy().sum(1, dtype=np.int16) + np.int16(1)


def create_checksum_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its checksums do not match; {SHARD_REMEDY}")


def read_safetensors_header(path: Path, remedy: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Each tensor's `dtype`, `shape` and `offset` in the file, by name; and the metadata."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # safe_open checks the header against the file size
            header_length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_length))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}; {remedy}") from None
    metadata = header.pop("__metadata__", None) or {}
    for entry in header.values():
        entry["offset"] = 8 + header_length + entry["data_offsets"][0]
    return header, metadata


def open_array(path: Path) -> ArrayFile | np.ndarray:
    """Open the one matrix in a .safetensors or .npy file. A column-major or byte-swapped one is memory-mapped."""
    if path.suffix.lower() == ".safetensors":
        entries, _ = read_safetensors_header(path, ARRAY_REMEDY)
        matrices = [entry for entry in entries.values() if len(entry["shape"]) == 2 or len(entries) == 1]
        if len(matrices) != 1:
            raise InputError(f"{path} must hold one [n, d] array, but holds {len(matrices)}: {list(entries)[:6]}")
        matrix = matrices[0]
        require_float_matrix(path, matrix["shape"], matrix["dtype"], matrix["dtype"] in SAFETENSORS_DTYPES)
        return ArrayFile(path, matrix["offset"], tuple(matrix["shape"]), SAFETENSORS_DTYPES[matrix["dtype"]])
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        with path.open("rb") as file:
            is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        if is_npy:
            raise InputError(f"cannot read {path}: {error}; {ARRAY_REMEDY}, as an [n, d] array of floats") from None
        raise InputError(f"{path} is not an activation store, a .safetensors file or a .npy array: {error}") from None
    require_float_matrix(path, array.shape, array.dtype, array.dtype.kind == "f" and array.itemsize <= 8)
    if not (array.flags.c_contiguous and array.dtype.isnative):
        return array
    return ArrayFile(path, array.offset, (array.shape[0], array.shape[1]), getattr(torch, array.dtype.name))


def require_float_matrix(name: object, shape: Sequence[int], dtype: object, is_float: bool) -> None:
    if len(shape) != 2 or 0 in shape or not is_float:
        raise InputError(f"{name} must be a non-empty [n, d] array of floats, got {list(shape)} of {dtype}")


def is_finite(x: Tensor) -> bool:
    return bool(torch.stack(x.aminmax()).isfinite().all())  # one pass, with no allocation of x's size
