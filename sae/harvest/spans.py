"""Random access to arrays in spans of consecutive rows."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from sae.harvest.arrays import ArrayFile

SPAN_ROWS = 128
READ_BYTES = 2**24


class SpanReader:
    """Numbers the spans of several arrays [n, width] consecutively.

    `row_ranges` [ranges, 2] restricts it to sorted, disjoint starts and ends, counted over all the arrays. A segment is
    the part of one range within one array, and only the last span of a segment can be short.
    """

    def __init__(self, arrays: Sequence[ArrayFile | Tensor | np.ndarray], row_ranges: np.ndarray | None = None):
        self._arrays = arrays
        array_offsets = np.cumsum([0, *map(len, arrays)])
        if row_ranges is None:
            row_ranges = array_offsets[[0, -1]]
        boundaries = np.union1d(array_offsets, row_ranges)
        is_included = np.searchsorted(row_ranges.ravel(), boundaries[:-1], side="right") % 2 == 1
        segment_starts = boundaries[:-1][is_included]
        self._segment_arrays = np.searchsorted(array_offsets, segment_starts, side="right") - 1
        self._segment_first_rows = segment_starts - array_offsets[self._segment_arrays]
        self._segment_row_counts = np.diff(boundaries)[is_included]
        self._span_offsets = np.cumsum([0, *((self._segment_row_counts + SPAN_ROWS - 1) // SPAN_ROWS)])
        self.span_rows = SPAN_ROWS
        self.span_count = int(self._span_offsets[-1])
        self.row_count = int(self._segment_row_counts.sum())
        first_array = arrays[0]
        self.width: int = first_array.shape[1]
        self.dtype = (first_array if isinstance(first_array, ArrayFile) else _convert_to_tensor(first_array[:1])).dtype

    def count_rows(self, span_ids: np.ndarray) -> int:
        _, _, row_counts = self._locate_spans(span_ids)
        return int(row_counts.sum())

    def read_spans(self, span_ids: np.ndarray, output: Tensor) -> Tensor:
        """Write the concatenated spans to the start of `output` [capacity, width], and return that part of it."""
        locations = zip(*(column.tolist() for column in self._locate_spans(span_ids)), strict=True)
        start = 0
        for array_index, group in groupby(locations, key=itemgetter(0)):
            array = self._arrays[array_index]
            spans = [(first_row, row_count) for _, first_row, row_count in group]
            row_counts = [row_count for _, row_count in spans]
            destination = output[start : start + sum(row_counts)]
            if isinstance(array, ArrayFile):
                array.read_spans(spans, destination)
            else:
                for (first_row, row_count), span_output in zip(spans, destination.split(row_counts), strict=True):
                    span_output.copy_(_convert_to_tensor(array[first_row : first_row + row_count]))
            start += len(destination)
        return output[:start]

    def read_rows(self) -> Tensor:
        """[row_count, width] on the CPU."""
        return self.read_spans(np.arange(self.span_count), self._allocate_rows(self.row_count))

    def iterate_rows(self) -> Iterator[Tensor]:
        """Yield all the rows in order, in one reused buffer on the CPU."""
        step = max(1, READ_BYTES // (self.span_rows * self.width * self.dtype.itemsize))
        buffer = self._allocate_rows(min(self.row_count, step * self.span_rows))
        for start in range(0, self.span_count, step):
            yield self.read_spans(np.arange(start, min(start + step, self.span_count)), buffer)

    def list_row_indexes(self, span_ids: np.ndarray) -> np.ndarray:
        """For each row that `read_spans` would return, its index in its array."""
        _, first_rows, row_counts = self._locate_spans(span_ids)
        output_offsets = row_counts.cumsum() - row_counts
        return np.repeat(first_rows - output_offsets, row_counts) + np.arange(row_counts.sum())

    def _allocate_rows(self, row_count: int) -> Tensor:
        return torch.empty(row_count, self.width, dtype=self.dtype, device="cpu")

    def _locate_spans(self, span_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each span's array index, first row and row count."""
        segments = np.searchsorted(self._span_offsets, span_ids, side="right") - 1
        offsets = (span_ids - self._span_offsets[segments]) * self.span_rows
        row_counts = np.minimum(self.span_rows, self._segment_row_counts[segments] - offsets)
        return self._segment_arrays[segments], self._segment_first_rows[segments] + offsets, row_counts


def invert_row_ranges(row_ranges: np.ndarray, row_count: int) -> np.ndarray:
    """The ranges [ranges + 1, 2] of the rows that are not in `row_ranges`. Some may be empty."""
    return np.concatenate([[0], row_ranges.ravel(), [row_count]]).reshape(-1, 2)


def _convert_to_tensor(rows: Tensor | np.ndarray) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.from_numpy(rows.astype(rows.dtype.newbyteorder("=")))
