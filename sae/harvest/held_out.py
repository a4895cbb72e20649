"""The part of a source that training never sees."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.sequence_packing import pack_sequences, unpack_sequences
from sae.harvest.sequences import TokenSequence, batch_sequences, count_rows
from sae.models.language_model import LanguageModel
from sae.models.token_batch import TokenBatch

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_TOKENS = 100_000
MAX_HELD_OUT_ROWS = 16_384
MAX_GROUP_FRACTION = 0.1  # of the source: the most that is held out, and the largest document that is kept whole
MIN_BLOCK_COUNT = 16
MAX_BLOCK_ROWS = 128
MAX_COPY_COUNT_RATIO = 10  # to the mean; a more frequent row, such as padding, is too important to omit from training
UNKNOWN_BOS = -1  # a version-1 store does not record the id of its BOS


@dataclass(frozen=True, eq=False)
class HeldOutData:
    """Data to evaluate a dictionary on. A store gives both attributes, and every other source gives one.

    Attributes:
        sequences: Token sequences in random order, so that any prefix is a sample. Default None.
        rows: Activations [n, d], or [n, 2d] for a transcoder. From a store, those of the leading `sequences`.
            Default None.
    """

    sequences: list[TokenSequence] | None = None
    rows: Tensor | None = None

    @property
    def token_count(self) -> int:
        """The number of tokens of `sequences` that give a row, or else the number of `rows`."""
        if self.sequences is not None:
            return count_rows(self.sequences)
        return 0 if self.rows is None else len(self.rows)

    def to_tensors(self) -> dict[str, Tensor]:
        """The contents of a safetensors file, for `from_tensors`."""
        tensors = {} if self.sequences is None else pack_sequences(self.sequences)
        return tensors if self.rows is None else tensors | {"rows": self.rows}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "HeldOutData":
        """The inverse of `to_tensors`."""
        return cls(unpack_sequences(tensors) if "sequence_tokens" in tensors else None, tensors.get("rows"))

    def iterate_batches(
        self, model: LanguageModel, origin: Origin, token_count: int | None = None
    ) -> Iterator[TokenBatch]:
        """Right-padded batches of the first `token_count` tokens of `sequences` (default: all), on the model's device.

        Raises:
            InputError: If there are only `rows`.
        """
        if self.sequences is None:
            raise InputError("the held-out data has activations but no tokens, so a model cannot run on it")
        sequences = (_fill_unknown_bos(sequence, model) for sequence in self.sequences)
        return batch_sequences(model, sequences, origin.context, token_count)


def _fill_unknown_bos(sequence: TokenSequence, model: LanguageModel) -> TokenSequence:
    if sequence.token_ids[0] != UNKNOWN_BOS:
        return sequence
    token_ids = np.where(sequence.token_ids == UNKNOWN_BOS, model.bos_token_id, sequence.token_ids)
    return sequence.replace_tokens(token_ids, sequence.row_positions)


def select_held_out_hashes(document_hashes: np.ndarray, passage_hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The hashes of the documents and passages to hold out, given [n] items that are a sample of a source.

    A document is held out whole, unless it exceeds MAX_GROUP_FRACTION of the sample; its passages then count
    separately. The result is empty if nothing would remain to train on.
    """
    max_size = MAX_GROUP_FRACTION * sizes.sum()
    _, document_indexes = np.unique(document_hashes, return_inverse=True)
    is_divided = np.bincount(document_indexes, sizes)[document_indexes] > max_size
    hashes, group_indexes = np.unique(np.where(is_divided, passage_hashes, document_hashes), return_inverse=True)
    if len(hashes) < 2:
        return hashes[:0]
    group_sizes = np.bincount(group_indexes, sizes)
    target_size = HELD_OUT_FRACTION * sizes.sum()
    selected_indexes = []
    selected_size = 0.0
    for index, size in enumerate(group_sizes):  # in order of hash, which is random
        if selected_size + size <= max_size:
            selected_indexes.append(index)
            selected_size += size
        if selected_size >= target_size:
            break
    return hashes[selected_indexes or [int(group_sizes.argmin())]]


def select_held_out_blocks(row_count: int) -> np.ndarray:
    """[blocks, 2] starts and ends: one block of consecutive rows from each of several equal parts of an array."""
    if row_count < 2:
        raise InputError(f"training needs 2 or more rows, since some are held out; got {row_count}")
    held_out_count = min(MAX_HELD_OUT_ROWS, max(1, int(HELD_OUT_FRACTION * row_count)))
    # Neighbouring rows often come from one text, so blocks leak less than single rows.
    block_rows = min(MAX_BLOCK_ROWS, max(1, held_out_count // MIN_BLOCK_COUNT))
    block_count = math.ceil(held_out_count / block_rows)
    block_sizes = np.diff(np.arange(block_count + 1) * held_out_count // block_count)
    part_offsets = np.arange(block_count + 1) * row_count // block_count
    # A random offset within each part, since an array may be periodic.
    starts = np.random.default_rng(0).integers(part_offsets[:-1], part_offsets[1:] - block_sizes + 1)
    return np.stack([starts, starts + block_sizes], 1)


def select_held_out_rows(row_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges [ranges, 2] of distinct rows to evaluate on, and of those rows with all their copies.

    The blocks are selected among the first occurrences in `row_hashes` [n].
    """
    _, first_indexes, copy_counts = np.unique(row_hashes, return_index=True, return_counts=True)
    if len(first_indexes) in (1, len(row_hashes)):  # training refuses an array of one distinct row
        blocks = select_held_out_blocks(len(row_hashes))
        return blocks, blocks
    candidate_indexes = np.sort(first_indexes[copy_counts <= MAX_COPY_COUNT_RATIO * copy_counts.mean()])
    is_held_out = np.zeros(len(row_hashes), dtype=bool)
    for start, end in select_held_out_blocks(len(candidate_indexes)):
        is_held_out[candidate_indexes[start:end]] = True
    return _find_row_ranges(is_held_out), _find_row_ranges(np.isin(row_hashes, row_hashes[is_held_out]))


def _find_row_ranges(is_selected: np.ndarray) -> np.ndarray:
    """[ranges, 2]: the starts and ends of the runs of true values."""
    return np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(-1, 2)
