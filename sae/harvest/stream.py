"""Endless shuffled training batches from a store or an array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.devices import select_device
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest import version_1
from sae.harvest.arrays import ArrayFile, is_finite, open_array, require_float_matrix
from sae.harvest.held_out import HeldOutData, select_held_out_rows
from sae.harvest.row_hashing import (
    DEVICE_PREFIX,
    MAX_CHUNK_VALUES,
    compute_device_fingerprint,
    compute_host_fingerprint,
    hash_rows,
    hash_sampled_columns,
)
from sae.harvest.shuffle_buffer import (
    ShuffleBuffer,
    compute_buffer_capacity,
    gather_batches,
    load_buffers,
    plan_buffers,
)
from sae.harvest.spans import SpanReader, invert_row_ranges
from sae.harvest.store import Store
from sae.harvest.store_split import select_held_out_sequences
from sae.progress import log_message


class Stream(ABC):
    """A source of training batches.

    Attributes:
        d: The size of one activation. A transcoder's batches have 2d columns.
        rows: The number of rows per epoch, without the held-out ones, or None while it is unknown.
        origin: The model, layer and site of the activations, or None for a plain array.
        store: The store that the rows are read from, or None for any other source.
        fingerprint: A hash of the data, by which a resumed run recognizes it.
        extent: JSON with which the source gives the same batches after a store is extended, or outside the suite that
            it was read in. None if it needs none.
        corpus_fingerprint: A hash of the text that the rows came from, or None for a plain array.
        has_unread_rows: Whether the source is an iterable of unknown length whose end has not been reached.
    """

    d: int
    rows: int | None = None
    origin: Origin | None = None
    store: Store | None = None
    fingerprint: str
    extent: dict[str, Any] | None = None
    corpus_fingerprint: str | None = None
    has_unread_rows = False
    _has_logged_repetition = False

    @abstractmethod
    def hold_out_rows(self) -> HeldOutData:
        """Exclude about 5% of the source from all later calls of `batches`.

        Returns:
            The excluded data, or a sample of it. A second call returns the same, except that from a long iterable it
            returns a sample of all that has been read by then.

        Raises:
            InputError: If the source has only one row, or only one short text.
        """

    def matches_fingerprint(self, stored: str) -> bool:
        """Whether `stored` is a fingerprint of this data, in any format version."""
        return stored == self.fingerprint

    def batches(
        self, batch_size: int, seed: int = 0, start: int = 0, device: str | torch.device = "cpu"
    ) -> Iterator[Tensor]:
        """Iterate over batches endlessly, repeating the data in a new order each epoch. All ranks get the same ones.

        Args:
            batch_size: The number of rows per batch.
            seed: The seed of the order. Default 0.
            start: The number of batches to skip. Default 0.
            device: The device of the batches. Default "cpu".

        Yields:
            Tensors [batch_size, d], or [batch_size, 2d] for a transcoder.

        Raises:
            InputError: If the data is damaged, or holds NaN or infinity.
        """
        for (batch,) in gather_batches(self._iterate_buffers, self._log_repetition, batch_size, seed, start, device):
            yield batch

    def _log_repetition(self) -> None:
        if not self._has_logged_repetition:
            log_message(f"the source has only {self.rows:,} rows, so they are repeated")
            self._has_logged_repetition = True

    @abstractmethod
    def _iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        """Yield the buffers after the first `skipped_rows` rows. Each is valid until the next is requested.

        `self.rows` must be set before the first buffer of epoch 1.
        """


class StoreStream(Stream):
    store: Store
    extent: dict[str, Any]

    def __init__(self, store: Store, extent: Mapping[str, Any] | None = None):
        self.store = store
        self._reader = SpanReader(store.shards)
        self.width = self._reader.width
        self.d = store.d
        self.rows = store.rows
        self.origin = store.origin
        self.fingerprint = store.fingerprint
        self.extent = dict(extent or {"rows": store.rows})
        self._is_order_fixed = bool(extent)
        self.corpus_fingerprint = store.corpus_fingerprint

    @property
    def buffer_rows(self) -> int:
        return self.extent.get("buffer_rows") or compute_buffer_capacity(self.width)

    def limit_buffer(self, row_count: int) -> None:
        """Shuffle at most `row_count` rows together, unless the stream was opened with an extent."""
        if row_count < self.buffer_rows and not self._is_order_fixed:
            self.extent = self.extent | {"buffer_rows": row_count}

    def hold_out_rows(self) -> HeldOutData:
        excluded_ranges, held_out = self._split
        self._reader = SpanReader(self.store.shards, invert_row_ranges(excluded_ranges, self.store.rows))
        self.rows = self._reader.row_count
        return held_out

    @cached_property
    def _split(self) -> tuple[np.ndarray, HeldOutData]:
        return select_held_out_sequences(self.store)

    def _iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        # The rows were validated when they were written.
        return load_buffers(self._reader, self.buffer_rows, seed, skipped_rows, device, validate_rows=lambda rows: None)


class _ArrayStream(Stream):
    def __init__(self, array: ArrayFile | Tensor | np.ndarray, name: str):
        self._array = array
        self._name = name
        self._reader = SpanReader([array])
        self.d = self._reader.width
        self.rows = self._reader.row_count

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self._compute_fingerprint(on_device=self._is_on_accelerator)

    def matches_fingerprint(self, stored: str) -> bool:
        if len(stored) == version_1.FINGERPRINT_LENGTH:
            return stored == version_1.compute_array_fingerprint(SpanReader([self._array]))
        on_device = stored.startswith(DEVICE_PREFIX)
        if on_device == self._is_on_accelerator:
            return stored == self.fingerprint
        return stored == self._compute_fingerprint(on_device)  # the array has moved to another device

    def hold_out_rows(self) -> HeldOutData:
        x = self._array
        held_out_ranges, excluded_ranges = self._split
        reader = SpanReader([x], held_out_ranges)
        if isinstance(x, Tensor):
            rows = x[torch.from_numpy(reader.list_row_indexes(np.arange(reader.span_count))).to(x.device)]
        else:
            rows = reader.read_rows()
        if rows.itemsize == 8:
            rows = rows.float()
        self._require_finite(rows)
        self._reader = SpanReader([x], invert_row_ranges(excluded_ranges, len(x)))
        self.rows = self._reader.row_count
        return HeldOutData(rows=rows)

    @cached_property
    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        row_hashes = self._hash_rows(hash_sampled_columns)
        if not np.diff(np.sort(row_hashes)).all():  # equal hashes are duplicates only if all the columns agree
            row_hashes = self._hash_rows(hash_rows)
        return select_held_out_rows(row_hashes)

    def _hash_rows(self, hash_function: Callable[[Tensor], Tensor]) -> np.ndarray:
        x = self._array
        chunks = (
            x.split(max(1, MAX_CHUNK_VALUES // self.d)) if isinstance(x, Tensor) else SpanReader([x]).iterate_rows()
        )
        return torch.cat([hash_function(chunk) for chunk in chunks]).cpu().numpy()

    @property
    def _is_on_accelerator(self) -> bool:
        return isinstance(self._array, Tensor) and not self._array.is_cpu

    def _compute_fingerprint(self, on_device: bool) -> str:
        x = self._array
        if on_device:
            return compute_device_fingerprint([x] if isinstance(x, Tensor) else SpanReader([x]).iterate_rows())
        return compute_host_fingerprint(SpanReader([x]).iterate_rows())

    def _iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        x = self._array
        capacity = compute_buffer_capacity(self.d)
        if not isinstance(x, Tensor) or x.device != select_device(device):
            yield from load_buffers(self._reader, capacity, seed, skipped_rows, device, self._require_finite)
            return
        # A tensor that is already on the device is indexed directly, in the same order.
        is_fp64 = x.itemsize == 8
        for rows in x.split(capacity):
            self._require_finite(rows.float() if is_fp64 else rows)
        reader = self._reader
        for epoch, span_ids, order in plan_buffers(reader, capacity, seed, skipped_rows):
            row_indexes = torch.from_numpy(reader.list_row_indexes(span_ids)[order]).to(device)
            if is_fp64:  # converted to fp32 one buffer at a time
                yield ShuffleBuffer([x[row_indexes].float()], torch.arange(len(order), device=device), epoch)
            else:
                yield ShuffleBuffer([x], row_indexes, epoch)

    def _require_finite(self, rows: Tensor) -> None:
        if not is_finite(rows):
            raise InputError(f"{self._name} holds NaN or infinite values")


def open_activations(path: str | Path, extent: Mapping[str, Any] | None = None) -> Stream:
    """Open activations on disk as a source of shuffled batches.

    Args:
        path: A store's directory, or a .npy or .safetensors file that holds one [n, d] array of floats.
        extent: The `extent` of an earlier stream, to read the rows that a store had then, in the same order.
            Default None: all rows.

    Returns:
        A stream, whose `batches(batch_size)` yields tensors [batch_size, d].

    Raises:
        InputError: If `path` is missing, damaged, or neither a store nor such an array.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"no such file or directory: {path}")
    if path.is_dir():
        return StoreStream(Store.open(path, extent["rows"] if extent else None), extent)
    return _ArrayStream(open_array(path), str(path))


def create_array_stream(x: Tensor | np.ndarray) -> Stream:
    """A stream over the in-memory array `x` [n, d], which is not copied."""
    is_float = x.is_floating_point() if isinstance(x, Tensor) else x.dtype.kind == "f"
    require_float_matrix("the activations", x.shape, x.dtype, is_float)
    return _ArrayStream(x.detach() if isinstance(x, Tensor) else x, "the array of activations")
