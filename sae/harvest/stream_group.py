"""The streams of several hook points, read together."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sae.harvest.shuffle_buffer import compute_buffer_capacity
from sae.harvest.stream import StoreStream, Stream

MIN_STORE_BUFFER_ROWS = 16_384  # however many stores share the memory budget


class StreamGroup:
    """One stream per hook point. Stores share the memory budget of one, which their `extent` then records."""

    def __init__(self, streams: Sequence[Stream]):
        self.streams = list(streams)
        self._store_streams = [stream for stream in streams if isinstance(stream, StoreStream)]
        total_width = sum(stream.width for stream in self._store_streams)
        for stream in self._store_streams:
            stream.limit_buffer(max(MIN_STORE_BUFFER_ROWS, compute_buffer_capacity(total_width)))

    def batches(
        self, batch_size: int, seed: int = 0, start: int = 0, device: str | torch.device = "cpu"
    ) -> Iterator[list[Tensor]]:
        """Yield, for each step, the batch that each stream's `batches` gives. All ranks get the same ones."""
        return map(
            list, zip(*(stream.batches(batch_size, seed, start, device) for stream in self.streams), strict=True)
        )

    def estimate_buffer_bytes(self) -> int:
        """The memory of the shuffle buffers on the training device. Arrays and iterables are not counted."""
        byte_count = 0
        for stream in self._store_streams:
            row_count = min(stream.store.rows, 2 * stream.buffer_rows)  # one buffer loads while another is served
            byte_count += row_count * stream.width * stream.store.shards[0].dtype.itemsize
        return byte_count
