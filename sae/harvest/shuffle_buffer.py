"""Shuffling in bounded memory: each epoch partitions the spans at random into buffers, and permutes each buffer."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae import distributed
from sae.errors import require_positive
from sae.harvest.prefetch import prefetch_items
from sae.harvest.spans import SpanReader

MAX_BUFFER_ROWS = 65_536
MAX_BUFFER_VALUES = 2**27


class ShuffleBuffer(NamedTuple):
    tensors: list[Tensor]
    """[n, width] for each hook point. A row index is the same token in all."""
    order: Tensor
    """The indexes of the rows to serve, in order."""
    epoch: int


def compute_buffer_capacity(width: int) -> int:
    """The number of rows that are shuffled together."""
    return min(MAX_BUFFER_ROWS, MAX_BUFFER_VALUES // width)


def gather_batches(
    iterate_buffers: Callable[[int, int, int, torch.device], Iterator[ShuffleBuffer]],
    report_repetition: Callable[[], None],
    batch_size: int,
    seed: int,
    start: int,
    device: str | torch.device,
) -> Iterator[list[Tensor]]:
    """Yield one batch of each tensor of the buffers of `iterate_buffers(batch_size, seed, skipped_rows, device)`."""
    require_positive(batch_size=batch_size)
    parts = []
    missing_rows = batch_size
    for tensors, order, epoch in iterate_buffers(batch_size, seed % 2**63, start * batch_size, torch.device(device)):
        if epoch:
            report_repetition()
        while len(order):
            row_indexes = order[:missing_rows]
            parts.append([rows.index_select(0, row_indexes) for rows in tensors])
            order = order[missing_rows:]
            missing_rows -= len(row_indexes)
            if not missing_rows:
                yield parts[0] if len(parts) == 1 else [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
                parts = []
                missing_rows = batch_size
        del tensors  # so that this buffer is freed before the next is allocated


def sample_row_order(row_count: int, seed: int, epoch: int, buffer_index: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, buffer_index + 1]).permutation(row_count)


def plan_buffers(
    reader: SpanReader, capacity: int, seed: int, skipped_rows: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each buffer's epoch, sorted span ids and row order, endlessly, starting after `skipped_rows` rows."""
    first_epoch, skipped_rows = divmod(skipped_rows, reader.row_count)
    buffer_count = _count_buffers_per_epoch(reader, capacity)
    for epoch in count(first_epoch):
        shuffled_span_ids = np.random.default_rng([seed, epoch]).permutation(reader.span_count)
        for buffer_index, span_ids in enumerate(np.array_split(shuffled_span_ids, buffer_count)):
            row_count = reader.count_rows(span_ids)
            if skipped_rows < row_count:
                yield epoch, np.sort(span_ids), sample_row_order(row_count, seed, epoch, buffer_index)[skipped_rows:]
            skipped_rows = max(0, skipped_rows - row_count)


def load_buffers(
    reader: SpanReader,
    capacity: int,
    seed: int,
    skipped_rows: int,
    device: torch.device,
    validate_rows: Callable[[Tensor], None],
) -> Iterator[ShuffleBuffer]:
    """Yield the planned buffers on `device`. The next one loads in the background, and may overwrite the previous."""
    is_cuda = device.type == "cuda"
    buffer_count = _count_buffers_per_epoch(reader, capacity)
    shape = (math.ceil(reader.span_count / buffer_count) * reader.span_rows, reader.width)
    # On a CPU the host buffer itself is served, so two alternate.
    host_buffers = [
        torch.empty(shape, dtype=reader.dtype, device="cpu", pin_memory=is_cuda) for _ in range(1 if is_cuda else 2)
    ]
    output_dtype = torch.float32 if reader.dtype.itemsize == 8 else reader.dtype
    copy_stream = torch.cuda.Stream(device) if is_cuda else None
    thread_count = min(8, os.cpu_count() or 1) if is_cuda else 1

    def read_rank_rows(span_ids: np.ndarray, host_buffer: Tensor) -> Tensor:
        span_ids_per_thread = np.array_split(span_ids[distributed.get_shard_slice(len(span_ids))], thread_count)
        row_counts = [reader.count_rows(thread_span_ids) for thread_span_ids in span_ids_per_thread]
        host_rows = host_buffer[: sum(row_counts)]
        list(executor.map(reader.read_spans, span_ids_per_thread, host_rows.split(row_counts)))
        rows = host_rows.to(device, output_dtype)
        if len(rows):
            validate_rows(rows)
        return rows

    def iterate_rank_buffers() -> Iterator[ShuffleBuffer]:
        if copy_stream:  # set for the prefetch thread only, so that its copies overlap with training
            torch.cuda.set_stream(copy_stream)
        rows = None
        for index, (epoch, span_ids, order) in enumerate(plan_buffers(reader, capacity, seed, skipped_rows)):
            if rows is None or buffer_count > 1:  # a source that fits in one buffer is read once
                rows = read_rank_rows(span_ids, host_buffers[index % len(host_buffers)])
            buffer = ShuffleBuffer([rows], torch.from_numpy(order).to(device), epoch)
            if copy_stream:
                copy_stream.synchronize()
            yield buffer

    with ThreadPoolExecutor(thread_count) as executor:
        for (rows,), order, epoch in prefetch_items(iterate_rank_buffers()):
            if is_cuda:
                rows.record_stream(torch.cuda.current_stream(device))
                order.record_stream(torch.cuda.current_stream(device))
            # The all-gather runs in the consumer's thread, so that it is ordered with the trainer's collectives.
            yield ShuffleBuffer([distributed.all_gather_rows(rows)], order, epoch)


def _count_buffers_per_epoch(reader: SpanReader, capacity: int) -> int:
    spans_per_buffer = max(1, capacity // reader.span_rows)
    return math.ceil(reader.span_count / spans_per_buffer)
