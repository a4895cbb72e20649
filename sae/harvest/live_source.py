"""Shuffle buffers that one pass of the model fills on demand, for any number of hook points."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sae import distributed
from sae.dictionary.origin import Origin
from sae.errors import InputError, require_positive
from sae.harvest.held_out import MAX_HELD_OUT_TOKENS, HeldOutData, select_held_out_hashes
from sae.harvest.rows import (
    allocate_buffers,
    fill_buffers,
    get_row_width,
    get_storage_dtype,
    require_finite_activations,
    sum_row_widths,
)
from sae.harvest.sequences import (
    ESTIMATED_CHARACTERS_PER_TOKEN,
    PASSAGE_CHARACTERS_PER_POSITION,
    TokenSequence,
    convert_passages,
    count_rows,
    is_passage_in,
    iterate_sequences,
    plan_forward_passes,
    split_into_chunks,
)
from sae.harvest.shuffle_buffer import ShuffleBuffer, compute_buffer_capacity, sample_row_order
from sae.models.hook_points import HookPoint
from sae.models.int8 import Int8Blocks, create_int8_blocks
from sae.models.language_model import LanguageModel
from sae.text.corpus import SHUFFLE_CHARACTERS, Corpus
from sae.text.passages import take_characters
from sae.text.source import TextInput

MIN_INT8_TOKENS = 30_000  # fewer do not repay the conversion
MIN_PASSES_PER_RANK = 8  # with fewer, whole passes are not an even division of the work
MIN_BUFFER_SEQUENCES = 256
MAX_ENLARGED_BUFFER_VALUES = 2**29  # limits MIN_BUFFER_SEQUENCES for a wide model
MIN_GROUP_BUFFER_SEQUENCES = 64  # however many hook points share that limit
# Generating text costs more than harvesting it, so a smaller share is held out.
GENERATED_HELD_OUT_FRACTION = 0.02
MIN_GENERATED_HELD_OUT_TOKENS = 5000


class LiveSource:
    """Alternately fills a buffer from the model and serves it, for a run of about `token_count` rows.

    `origin` gives the context and the BOS convention. The rows of `hook_points` are computed, with the buffer size and
    the precision of `group_hook_points`, which include them. The ranks divide the sequences of each buffer.
    """

    def __init__(
        self,
        model: LanguageModel,
        origin: Origin,
        hook_points: list[HookPoint],
        group_hook_points: list[HookPoint],
        data: TextInput,
        token_count: int,
    ):
        require_positive(tokens=token_count)
        self.model = model
        self.origin = origin
        self.hook_points = hook_points
        self.group_hook_points = group_hook_points
        self.rows: int | None = None  # per epoch, known after the first
        self._token_count = token_count
        self._cached_buffer: tuple[tuple, list[Tensor]] | None = None

        self.corpus = Corpus(data)
        if not (self.corpus.source or isinstance(data, Collection)):  # an iterator cannot be read twice
            character_count = ESTIMATED_CHARACTERS_PER_TOKEN * token_count + SHUFFLE_CHARACTERS
            self.corpus = Corpus(take_characters(self.corpus.documents, character_count))

        self._excluded_hashes: frozenset[int] = frozenset()

    def estimate_buffer_bytes(self) -> int:
        width = sum_row_widths(self.hook_points, self.model.hidden_size)
        return self._compute_buffer_rows(self._token_count) * width * self._get_buffer_dtype().itemsize

    def hold_out_rows(self) -> HeldOutData:
        excluded_hashes, sequences = self._split
        if excluded_hashes != self._excluded_hashes:
            self._excluded_hashes = excluded_hashes
            self._cached_buffer = None
            self.rows = None
        return HeldOutData(sequences)

    @cached_property
    def _split(self) -> tuple[frozenset[int], list[TokenSequence]]:
        """The hashes of the excluded documents and passages, and the held-out sequences."""
        source = self.corpus.source
        if not (source and self.corpus.is_generated):
            return _split_corpus(self.model, self.origin, self.corpus)
        other_split = Corpus(replace(source, split="test" if source.split == "validation" else "validation"))
        token_count = max(MIN_GENERATED_HELD_OUT_TOKENS, int(GENERATED_HELD_OUT_FRACTION * self._token_count))
        sequences = iterate_sequences(self.model, other_split, self.origin)
        return frozenset(), _take_rows(sequences, min(token_count, MAX_HELD_OUT_TOKENS))

    @cached_property
    def _int8_blocks(self) -> Int8Blocks | None:
        if self._token_count < MIN_INT8_TOKENS:
            return None
        return create_int8_blocks(self.model, self.group_hook_points)

    def _get_buffer_dtype(self) -> torch.dtype:
        """bf16 halves the memory of a group, and its rounding error is far below that of int8 blocks."""
        if len(self.group_hook_points) > 1 and self._int8_blocks:
            return torch.bfloat16
        return get_storage_dtype(self.model)

    def _compute_buffer_rows(self, required_rows: int) -> int:
        """Buffers have equal sizes, so that the last one does not run the model on unused tokens."""
        window_length = self.model.get_window_length(self.origin)
        widths = [get_row_width(hook_point, self.model.hidden_size) for hook_point in self.group_hook_points]
        min_rows = min(MIN_BUFFER_SEQUENCES * window_length, MAX_ENLARGED_BUFFER_VALUES // max(widths))  # of one alone
        budget_rows = max(MAX_ENLARGED_BUFFER_VALUES // sum(widths), MIN_GROUP_BUFFER_SEQUENCES * window_length)
        min_rows = min(min_rows, budget_rows)
        buffer_count = math.ceil(required_rows / compute_buffer_capacity(sum(widths)))
        buffer_count = max(1, min(buffer_count, required_rows // min_rows))
        return math.ceil(required_rows / buffer_count)

    def iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        """As `Stream._iterate_buffers`, with one tensor for each of `hook_points`."""
        required_rows = math.ceil(self._token_count / batch_size) * batch_size
        buffer_rows = self._compute_buffer_rows(required_rows)
        first_chunk: list[TokenSequence] = []
        chunks: Iterable[list[TokenSequence]]
        for epoch in count():
            if epoch and self.rows == count_rows(first_chunk):  # the whole corpus fits in the cached buffer
                corpus_seed = seed
                chunks = [first_chunk]
            else:
                corpus_seed = seed + epoch
                sequences = iterate_sequences(
                    self.model, self.corpus, self.origin, required_rows, corpus_seed, self._excluded_hashes
                )
                chunks = split_into_chunks(sequences, chunk_rows=buffer_rows)
            epoch_rows = 0
            for index, chunk in enumerate(chunks):
                first_chunk = first_chunk or chunk
                row_count = count_rows(chunk)
                epoch_rows += row_count
                if skipped_rows < row_count:
                    order = torch.from_numpy(sample_row_order(row_count, seed, epoch, index)[skipped_rows:])
                    cache_key = (buffer_rows, corpus_seed, index)
                    yield ShuffleBuffer(self._get_rows(chunk, cache_key, device), order.to(device), epoch)
                skipped_rows = max(0, skipped_rows - row_count)
            self.rows = epoch_rows

    def _get_rows(self, chunk: list[TokenSequence], cache_key: tuple, device: torch.device) -> list[Tensor]:
        """The last result is cached, since a corpus that fits in one buffer is served again in each epoch."""
        if self._cached_buffer is None or self._cached_buffer[0] != cache_key:
            self._cached_buffer = None  # free it before the next allocation
            self._cached_buffer = (cache_key, self._compute_rows(chunk))
        return [rows.to(device) for rows in self._cached_buffer[1]]

    def _compute_rows(self, chunk: list[TokenSequence]) -> list[Tensor]:
        model = self.model
        context = self.origin.context
        buffers = allocate_buffers(model, self.hook_points, count_rows(chunk), self._get_buffer_dtype())
        if distributed.get_world_size() > 1:
            for rows in buffers.values():
                rows.zero_()
        with self._int8_blocks.use_int8() if self._int8_blocks else nullcontext():
            fill_buffers(model, context, chunk, buffers, _plan_rank_passes(model, chunk, context))
        for hook_point, rows in buffers.items():
            # Each row is zero on all ranks but one, so the bytewise sum is exact.
            distributed.all_reduce_sum(rows.view(torch.uint8))
            require_finite_activations(model, hook_point, rows)
        return list(buffers.values())


def _plan_rank_passes(model: LanguageModel, chunk: list[TokenSequence], context: int) -> list[list[int]]:
    """The sequence indexes of this rank's passes. Whole passes are preferred, since they round as one process does."""
    rank_slice = slice(distributed.get_rank(), None, distributed.get_world_size())
    passes = plan_forward_passes(model, chunk, context)
    if len(passes) >= MIN_PASSES_PER_RANK * distributed.get_world_size():
        return passes[rank_slice]
    rank_indexes = [index for indexes in passes for index in indexes][rank_slice]  # in order of length
    rank_passes = plan_forward_passes(model, [chunk[index] for index in rank_indexes], context)
    return [[rank_indexes[index] for index in indexes] for indexes in rank_passes]


def _split_corpus(model: LanguageModel, origin: Origin, corpus: Corpus) -> tuple[frozenset[int], list[TokenSequence]]:
    """Select from a fixed sample of SHUFFLE_CHARACTERS, and tokenize the sample's distinct held-out passages."""
    passages = corpus.sample_passages(PASSAGE_CHARACTERS_PER_POSITION * origin.context)
    sample = take_characters(passages, SHUFFLE_CHARACTERS)
    if not sample:
        raise InputError(f"{corpus.name} is empty: it holds no text")
    columns = np.array([(passage.document_hash, passage.text_hash, len(passage)) for passage in sample]).T
    excluded_hashes = frozenset(select_held_out_hashes(*columns).tolist())
    held_out_passages = {passage.text_hash: passage for passage in sample if is_passage_in(passage, excluded_hashes)}
    sequences = _take_rows(convert_passages(model, origin, iter(held_out_passages.values())), MAX_HELD_OUT_TOKENS)
    if not sequences:
        raise InputError(f"{corpus.name} has too little text to hold some out: expected 2 or more distinct passages")
    return excluded_hashes, sequences


def _take_rows(sequences: Iterable[TokenSequence], row_count: int) -> list[TokenSequence]:
    return next(split_into_chunks(sequences, row_count, chunk_rows=row_count), [])
