"""Holding rows out of a source that is read once, in order, and whose length is unknown."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sae.harvest.held_out import HELD_OUT_FRACTION, MAX_HELD_OUT_ROWS
from sae.harvest.row_hashing import hash_sampled_columns


class HeldOutReservoir:
    """Keeps the distinct rows with the lowest hashes, which are a uniform sample of all that has been read.

    A row is excluded from training if its hash is at most a threshold. The threshold only falls, so no kept row was
    served. Hashing the values keeps this true for a source that reshuffles or repeats its rows.
    """

    def __init__(self) -> None:
        self.scanned_row_count = 0
        self._threshold = int(HELD_OUT_FRACTION * 2**64) - 2**63
        self._rows: list[Tensor] = []
        self._hashes: list[np.ndarray] = []
        self._kept_row_count = 0

    def add_batches(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield `batches` unchanged, keeping their held-out rows."""
        for batch in batches:
            self.split_batch(batch, add_rows=True)
            self.scanned_row_count += len(batch)
            yield batch

    def split_batch(self, batch: Tensor, add_rows: bool) -> Tensor:
        """The indexes of the rows of `batch` [n, d] to train on, on the CPU. With `add_rows`, the others are kept."""
        hashes = hash_sampled_columns(batch).cpu().numpy()
        is_excluded = hashes <= self._threshold
        if add_rows and (is_excluded.any() or not self._rows):
            self._rows.append(batch[torch.from_numpy(is_excluded.nonzero()[0]).to(batch.device)])
            self._hashes.append(hashes[is_excluded])
            self._kept_row_count += len(self._hashes[-1])
            if self._kept_row_count > 2 * MAX_HELD_OUT_ROWS:
                self.discard_excess_rows()
        return torch.from_numpy((~is_excluded).nonzero()[0])

    def discard_excess_rows(self) -> None:
        """Keep at most MAX_HELD_OUT_ROWS, and lower the threshold to match."""
        rows, hashes = self._select_lowest_hashes()
        self._rows = [rows]
        self._hashes = [hashes]
        self._kept_row_count = len(hashes)
        if len(hashes) == MAX_HELD_OUT_ROWS:
            self._threshold = int(hashes[-1])

    def get_rows(self) -> Tensor:
        """[at most MAX_HELD_OUT_ROWS, d], on the source's device. Calling this does not affect later batches."""
        rows, _ = self._select_lowest_hashes()
        return rows.float() if rows.itemsize == 8 else rows

    def _select_lowest_hashes(self) -> tuple[Tensor, np.ndarray]:
        hashes, indexes = np.unique(np.concatenate(self._hashes), return_index=True)
        rows = torch.cat(self._rows)
        return rows[torch.from_numpy(indexes[:MAX_HELD_OUT_ROWS]).to(rows.device)], hashes[:MAX_HELD_OUT_ROWS]
