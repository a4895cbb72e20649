"""A training stream over a user's own batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

import numpy as np
import torch
from torch import Tensor

from sae.errors import InputError
from sae.harvest import version_1
from sae.harvest.arrays import is_finite
from sae.harvest.held_out import HeldOutData
from sae.harvest.reservoir import HeldOutReservoir
from sae.harvest.row_hashing import compute_device_fingerprint, compute_host_fingerprint
from sae.harvest.shuffle_buffer import ShuffleBuffer
from sae.harvest.stream import Stream, create_array_stream

MAX_IN_MEMORY_VALUES = 2**27


def create_batch_stream(batches: Iterable[Tensor]) -> Stream:
    """A source of up to MAX_IN_MEMORY_VALUES is held in memory and shuffled. A longer one is read batch by batch."""
    remaining_batches = _validate_batches(batches)
    first_batches = []
    value_count = 0
    for batch in remaining_batches:
        first_batches.append(batch)
        value_count += batch.numel()
        if value_count > MAX_IN_MEMORY_VALUES:
            return _SequentialStream(batches, first_batches, remaining_batches)
    if not value_count:
        raise InputError("the source of activations is empty")
    return create_array_stream(torch.cat(first_batches))


class _SequentialStream(Stream):
    """A list is scanned whole at the start. Any other source may be endless or costly, so only `first_batches` are."""

    def __init__(self, source: Iterable[Tensor], first_batches: list[Tensor], remaining_batches: Iterator[Tensor]):
        self._source = source
        self._is_holding_out = False
        self._reservoir = HeldOutReservoir()
        self._version_1_fingerprint_batch = first_batches[0]
        self.d = first_batches[0].shape[1]
        is_list = isinstance(source, Sequence)
        scanned_batches = self._reservoir.add_batches(chain(first_batches, remaining_batches if is_list else []))
        compute_fingerprint = compute_host_fingerprint if first_batches[0].is_cpu else compute_device_fingerprint
        self.fingerprint = compute_fingerprint(scanned_batches)
        self._reservoir.discard_excess_rows()
        self.has_unread_rows = not is_list
        self._list_row_count = self._reservoir.scanned_row_count if is_list else None
        self.rows = self._list_row_count
        # `iter` lets the list be freed once it is exhausted.
        self._first_epoch = None if is_list else chain(iter(first_batches), remaining_batches)

    def matches_fingerprint(self, stored: str) -> bool:
        if len(stored) == version_1.FINGERPRINT_LENGTH:
            return stored == version_1.compute_iterable_fingerprint(self._version_1_fingerprint_batch)
        return stored == self.fingerprint

    def hold_out_rows(self) -> HeldOutData:
        rows = self._reservoir.get_rows()
        if not len(rows):
            raise InputError("the source of activations has too few distinct rows to hold some out")
        if not is_finite(rows):
            raise InputError("the source of activations holds NaN or infinite values")
        if self._list_row_count:
            self.rows = self._list_row_count - len(rows)
        self._is_holding_out = True
        return HeldOutData(rows=rows)

    def _iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        is_iterator = isinstance(self._source, Iterator)
        for epoch in count():
            row_count = 0
            source_row_count = 0
            for batch in self._read_epoch(epoch, seed):
                source_row_count += len(batch)
                if not self._is_holding_out:
                    order = torch.arange(len(batch), device=batch.device)
                else:
                    order = self._reservoir.split_batch(batch, add_rows=self.has_unread_rows)
                    if is_iterator:  # it has no second epoch, so repeated rows replace the held-out ones
                        order = torch.cat([order, order[: source_row_count - row_count - len(order)]])
                if skipped_rows < len(order):
                    yield ShuffleBuffer([batch.to(device)], order[skipped_rows:].to(device), epoch)
                row_count += len(order)
                skipped_rows = max(0, skipped_rows - len(order))
            self.has_unread_rows = False
            if is_iterator or not row_count:
                raise InputError(
                    f"the iterator ended after {row_count:,} rows and cannot be repeated; request fewer tokens"
                )
            self.rows = row_count

    def _read_epoch(self, epoch: int, seed: int) -> Iterator[Tensor]:
        source = self._source
        if (
            isinstance(source, Sequence) and self._is_holding_out
        ):  # a version-1 run holds nothing out, and keeps its order
            batch_indexes = np.random.default_rng([seed, epoch]).permutation(len(source)).tolist()
            return _validate_batches(source[index] for index in batch_indexes)
        return self._first_epoch if self._first_epoch and not epoch else _validate_batches(source)


def _validate_batches(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield a copy of each batch [n, d], since a source may reuse one buffer."""
    d = None
    for item in batches:
        if isinstance(item, list | tuple) and len(item) == 1:  # as a DataLoader over a TensorDataset yields
            item = item[0]
        try:
            batch = torch.as_tensor(item).detach()
        except (TypeError, ValueError, RuntimeError):
            hint = "; texts go in `data`, with `model` and `layer`" if isinstance(item, str) else ""
            raise InputError(f"expected float batches of shape [n, d], got a {type(item).__name__}{hint}") from None
        if batch.ndim == 2 and not d:
            d = batch.shape[1]
        if batch.ndim != 2 or batch.shape[1] != d or not batch.is_floating_point():
            raise InputError(f"expected float batches of shape [n, {d or 'd'}], got {batch.dtype} {list(batch.shape)}")
        yield batch.clone()
