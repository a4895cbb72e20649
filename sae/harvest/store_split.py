"""Selecting the held-out sequences of a store."""

import numpy as np
import torch

from sae.harvest.held_out import (
    HELD_OUT_FRACTION,
    MAX_HELD_OUT_ROWS,
    MAX_HELD_OUT_TOKENS,
    HeldOutData,
    select_held_out_blocks,
    select_held_out_hashes,
)
from sae.harvest.sequence_packing import unpack_sequences
from sae.harvest.sequences import TokenSequence
from sae.harvest.shards import read_packed_sequences
from sae.harvest.spans import SpanReader
from sae.harvest.store import Store

COLUMN_NAMES = ("document_hashes", "passage_hashes", "row_counts")


def select_held_out_sequences(store: Store) -> tuple[np.ndarray, HeldOutData]:
    """The sorted row ranges [ranges, 2] to exclude from training, and a sample of their data."""
    tables = []
    for shard in store.shards:
        tensors = read_packed_sequences(shard.path)
        tables.append(np.stack([tensors[name].numpy() for name in COLUMN_NAMES]))
    table = np.concatenate(tables, axis=1)
    document_hashes, passage_hashes, row_counts = table
    row_ends = row_counts.cumsum()
    row_ranges = np.stack([row_ends - row_counts, row_ends], 1)

    # Selecting from a sample keeps the held-out tokens spread over many documents, however long those are.
    shuffled_indexes = np.random.default_rng(0).permutation(len(row_counts))
    sample = _take_rows(shuffled_indexes, row_counts, int(MAX_HELD_OUT_TOKENS / HELD_OUT_FRACTION))
    hashes = select_held_out_hashes(*table[:, sample])
    is_excluded = np.isin(document_hashes, hashes) | np.isin(passage_hashes, hashes)
    if is_excluded.all() or not is_excluded.any():  # the store holds a single passage
        blocks = select_held_out_blocks(store.rows)
        return blocks, HeldOutData(rows=SpanReader(store.shards, blocks).read_rows())

    indexes = _take_rows(sample[is_excluded[sample]], row_counts, MAX_HELD_OUT_TOKENS)
    sequences = _read_sequences(store, np.cumsum([0, *(table.shape[1] for table in tables)]), indexes)
    leading_ranges = row_ranges[_take_rows(indexes, row_counts, MAX_HELD_OUT_ROWS)]
    rows = torch.cat([SpanReader(store.shards, row_range).read_rows() for row_range in leading_ranges])
    return row_ranges[is_excluded], HeldOutData(sequences, rows[:MAX_HELD_OUT_ROWS])


def _take_rows(indexes: np.ndarray, row_counts: np.ndarray, row_count: int) -> np.ndarray:
    """The leading sequence `indexes`, up to the one that brings their rows to `row_count`."""
    return indexes[: np.searchsorted(row_counts[indexes].cumsum(), row_count) + 1]


def _read_sequences(store: Store, shard_offsets: np.ndarray, indexes: np.ndarray) -> list[TokenSequence]:
    """The sequences at `indexes`, in that order. `shard_offsets` has the index of each shard's first sequence."""
    shard_indexes = np.searchsorted(shard_offsets, indexes, side="right") - 1
    sequences_by_index = {}
    for shard_index in np.unique(shard_indexes):
        sequences = unpack_sequences(read_packed_sequences(store.shards[shard_index].path))
        for index in indexes[shard_indexes == shard_index]:
            sequence = sequences[index - shard_offsets[shard_index]]
            # Copied, since a view would keep the whole shard's tokens in memory.
            sequences_by_index[index] = sequence.replace_tokens(
                sequence.token_ids.copy(), sequence.row_positions.copy()
            )
    return [sequences_by_index[index] for index in indexes]
