"""The shard files of a store. Each is written atomically, and is replaced only if it is damaged."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from sae import distributed, files
from sae.errors import InputError
from sae.fingerprint import compute_fingerprint
from sae.harvest import version_1
from sae.harvest.arrays import (
    CHECKSUM_BYTES,
    SAFETENSORS_DTYPES,
    SHARD_REMEDY,
    ArrayFile,
    compute_checksums,
    create_checksum_error,
    read_safetensors_header,
)
from sae.harvest.rows import (
    ActivationRows,
    allocate_buffers,
    fill_buffers,
    get_storage_dtype,
    require_finite_activations,
    sum_row_widths,
)
from sae.harvest.sequence_packing import SEQUENCE_TENSOR_NAMES, pack_sequences
from sae.harvest.sequences import CHUNK_ROWS, TokenSequence
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import show_progress

ROW_TENSOR_NAMES = ("sums", "tokens", "positions")
METADATA_BYTES_PER_ROW = 4 + 4 + 4 + CHECKSUM_BYTES  # token, position, sequence token and checksum


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"shard-{index:06}.safetensors"


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("shard-*"))


def open_shard(path: Path) -> tuple[ArrayFile, str]:
    """The shard's activations and its digest, from its header alone."""
    entries, metadata = read_safetensors_header(path, SHARD_REMEDY)
    names = set(entries) - {"x"}
    has_known_names = names in ({*ROW_TENSOR_NAMES}, {*ROW_TENSOR_NAMES, *SEQUENCE_TENSOR_NAMES})  # versions 1 and 2
    if "x" not in entries or not has_known_names or "digest" not in metadata:
        raise InputError(f"{path} is damaged: it is not a shard of a store; {SHARD_REMEDY}")
    x = entries["x"]
    array = ArrayFile(path, x["offset"], tuple(x["shape"]), SAFETENSORS_DTYPES[x["dtype"]], entries["sums"]["offset"])
    return array, metadata["digest"]


def read_shard(path: Path) -> ActivationRows:
    """Memory-map the shard, and verify its rows against its checksums."""
    tensors = _map_tensors(path)
    if not np.array_equal(compute_checksums(tensors["x"]), tensors["sums"].numpy()):
        raise create_checksum_error(path)
    return ActivationRows(tensors["x"], tensors["tokens"].long(), tensors["positions"].long())


def read_packed_sequences(path: Path) -> dict[str, Tensor]:
    """The shard's sequences, as `pack_sequences` gives them. Its activations are not read."""
    tensors = _map_tensors(path)
    if "sequence_tokens" in tensors:
        return tensors
    return pack_sequences(version_1.restore_sequences(tensors["tokens"].numpy(), tensors["positions"].numpy()))


def _map_tensors(path: Path) -> dict[str, Tensor]:
    """Verify all but the activations against the digest."""
    _, digest = open_shard(path)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _compute_digest(tensors) != digest:
        raise create_checksum_error(path)
    return tensors


def _compute_digest(tensors: dict[str, Tensor]) -> str:
    return compute_fingerprint(tensors[name] for name in ROW_TENSOR_NAMES + SEQUENCE_TENSOR_NAMES if name in tensors)


def require_shard_space(model: LanguageModel, directories: Mapping[HookPoint, Path], out: Path, row_count: int) -> None:
    """Raise `InputError` if the disk of `out` cannot hold the missing shards of stores of `row_count` rows."""
    activation_bytes = sum_row_widths(directories, model.hidden_size) * get_storage_dtype(model).itemsize
    bytes_per_row = activation_bytes + len(directories) * METADATA_BYTES_PER_ROW
    paths = [path for directory in directories.values() for path in list_shard_paths(directory)]
    files.require_disk_space(out, row_count * bytes_per_row - sum(path.stat().st_size for path in paths))


def write_shards(
    model: LanguageModel,
    context: int,
    chunks: Iterable[list[TokenSequence]],
    directories: Mapping[HookPoint, Path],
    expected_rows: int,
) -> int:
    """Write each chunk to the stores in which its shard is missing or damaged, and return the row count of all chunks.

    Rank r writes shards r, r + world size, and so on.
    """
    buffers = allocate_buffers(model, list(directories), CHUNK_ROWS + context, get_storage_dtype(model))
    total_rows = 0
    with show_progress("harvest", expected_rows) as update_progress:

        def report_rows(row_count: int) -> None:
            nonlocal total_rows
            total_rows += row_count
            update_progress(total_rows)

        for index, chunk in enumerate(chunks):
            tokens = torch.from_numpy(
                np.concatenate([sequence.token_ids[sequence.row_positions] for sequence in chunk])
            )
            paths = {hook_point: get_shard_path(directory, index) for hook_point, directory in directories.items()}
            is_own_shard = index % distributed.get_world_size() == distributed.get_rank()
            pending_buffers = {
                hook_point: buffers[hook_point][: len(tokens)]
                for hook_point, path in paths.items()
                if is_own_shard and not _is_shard_complete(path, tokens)
            }
            if not pending_buffers:
                report_rows(len(tokens))
                continue
            fill_buffers(model, context, chunk, pending_buffers, report_rows=report_rows)
            token_tensors = {"tokens": tokens} | pack_sequences(chunk)
            for hook_point, x in pending_buffers.items():
                require_finite_activations(model, hook_point, x)
                _write_shard(paths[hook_point], x.cpu(), token_tensors)
        update_progress(max(total_rows, expected_rows))
    return total_rows


def _write_shard(path: Path, x: Tensor, token_tensors: dict[str, Tensor]) -> None:
    tensors = {"x": x, "sums": torch.from_numpy(compute_checksums(x))} | token_tensors
    files.write_tensors(path, tensors, {"digest": _compute_digest(tensors)})


def _is_shard_complete(path: Path, expected_tokens: Tensor) -> bool:
    try:
        stored_tokens = read_shard(path).tokens
    except (InputError, FileNotFoundError):
        return False
    if not torch.equal(stored_tokens, expected_tokens.long()):
        raise InputError(f"{path.parent} holds a store made from other text; choose another directory")
    return True
