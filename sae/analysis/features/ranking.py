"""Streaming top-k selection of each latent's firings, in memory that is independent of the token count.

Every score depends only on the text and the activation, so the result is the same for any order of the batches and any
split of them over ranks.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae import distributed
from sae.analysis.features.feature import HISTOGRAM_BIN_COUNT, TOKENS_AFTER_FOCUS, TOKENS_BEFORE_FOCUS
from sae.dictionary.codes import Codes
from sae.jit import compile_function

TOP_TOKEN_COUNT = 10
TOP_EXAMPLE_COUNT = 12
SAMPLED_EXAMPLE_COUNT = 8
PASSAGE_LENGTH = 6  # firings that end the same n-gram of this length belong to one passage
TOP_TOKEN_CONTEXT = 3  # tokens kept on each side of a top token, enough to complete a UTF-8 character
SEQUENCE_HASH_MASK = 0xFFFFFFFF  # the bits of a score that identify the sequence
LATENT_CHUNK_SIZE = 2048  # latents that are gathered, compared or decoded at a time


def iterate_latent_chunks(width: int) -> Iterator[slice]:
    return (slice(start, start + LATENT_CHUNK_SIZE) for start in range(0, width, LATENT_CHUNK_SIZE))


class TopKBuffer(NamedTuple):
    """For each latent, the highest-scoring firings with distinct keys, unordered."""

    scores: NDArray
    """[width, slots] int64: the priority in the high 32 bits and the sequence hash in the low; 0 for an empty slot."""
    keys: NDArray
    """[width, slots] int64"""
    min_scores: NDArray
    """[width] int64: each latent's lowest score, which rejects most firings with one comparison."""
    tokens: NDArray
    """[width, slots, window] int32; -1 outside the sequence."""
    values: NDArray
    """[width, slots, window] fp32"""
    focus: int
    """The index of the firing in its window."""

    @classmethod
    def create_empty(cls, width: int, slot_count: int, tokens_before: int, tokens_after: int) -> "TopKBuffer":
        window_shape = width, slot_count, tokens_before + 1 + tokens_after
        return cls(
            scores=np.zeros((width, slot_count), np.int64),
            keys=np.zeros((width, slot_count), np.int64),
            min_scores=np.zeros(width, np.int64),
            tokens=np.full(window_shape, -1, np.int32),
            values=np.zeros(window_shape, np.float32),
            focus=tokens_before,
        )

    def select_latents(self, latents: slice) -> "TopKBuffer":
        """A view of some latents."""
        scores, keys, min_scores, tokens, values = (array[latents] for array in self[:-1])
        return TopKBuffer(scores, keys, min_scores, tokens, values, self.focus)


class Rankings(NamedTuple):
    """Everything that the index accumulates from the codes."""

    max_activations: NDArray
    """[width] fp32"""
    histogram: NDArray
    """[width, bins] int64, from 0 to the power of two above the maximum, so bins merge exactly as the maximum grows."""
    top_tokens: TopKBuffer
    top_examples: TopKBuffer
    sampled_examples: TopKBuffer

    @classmethod
    def create_empty(cls, width: int) -> "Rankings":
        example_window = TOKENS_BEFORE_FOCUS, TOKENS_AFTER_FOCUS
        return cls(
            max_activations=np.zeros(width, np.float32),
            histogram=np.zeros((width, HISTOGRAM_BIN_COUNT), np.int64),
            top_tokens=TopKBuffer.create_empty(width, TOP_TOKEN_COUNT, TOP_TOKEN_CONTEXT, TOP_TOKEN_CONTEXT),
            top_examples=TopKBuffer.create_empty(width, TOP_EXAMPLE_COUNT, *example_window),
            sampled_examples=TopKBuffer.create_empty(width, SAMPLED_EXAMPLE_COUNT, *example_window),
        )

    @property
    def buffers(self) -> tuple[TopKBuffer, TopKBuffer, TopKBuffer]:
        return self.top_tokens, self.top_examples, self.sampled_examples

    def select_latents(self, latents: slice) -> "Rankings":
        """A view of some latents."""
        buffers = (buffer.select_latents(latents) for buffer in self.buffers)
        return Rankings(self.max_activations[latents], self.histogram[latents], *buffers)

    def add_codes(self, codes: Codes, tokens: NDArray, positions: NDArray) -> None:
        """Add the codes of whole sequences. A gap in `positions`, as at a special token, ends a sequence."""
        latents, order = codes.latents.sort(stable=True)
        firings = (tensor.cpu().numpy() for tensor in (latents, codes.rows[order], codes.values[order]))
        _add_firings(self, *firings, tokens.astype(np.int64), positions.astype(np.int64))

    def merge_rankings(self, other: "Rankings") -> None:
        _merge_histograms(self.max_activations, self.histogram, other.max_activations, other.histogram)
        for buffer, other_buffer in zip(self.buffers, other.buffers, strict=True):
            _merge_buffers(buffer, other_buffer)

    def reduce_to_rank_zero(self) -> None:
        """Merge the rankings of all other ranks into those of rank 0."""
        for latents in iterate_latent_chunks(len(self.max_activations)):
            local_chunk = self.select_latents(latents)
            remote_chunks = distributed.all_gather_objects(local_chunk)[1:]
            if distributed.get_rank() == 0:
                for remote_chunk in remote_chunks:
                    local_chunk.merge_rankings(remote_chunk)


@compile_function(nogil=True)
def _add_firings(
    rankings: Rankings, latents: NDArray, rows: NDArray, values: NDArray, tokens: NDArray, positions: NDArray
) -> None:
    """`latents`, `rows` and `values` have one entry per firing, sorted by latent and then by row."""
    sequence_starts, sequence_ends, sequence_hashes, passage_hashes = _hash_sequences(tokens, positions)
    value_bits = values.view(np.int32)  # positive floats have the same order as their bit patterns
    max_activations = rankings.max_activations
    histogram = rankings.histogram
    min_token_scores = rankings.top_tokens.min_scores
    min_example_scores = rankings.top_examples.min_scores
    min_sample_scores = rankings.sampled_examples.min_scores

    def insert_firing(buffer: TopKBuffer, firing: int, score: int, key: int) -> None:
        latent = latents[firing]
        row = rows[firing]
        slot = _claim_slot(buffer.scores, buffer.keys, buffer.min_scores, latent, score, key)
        if slot < 0:
            return
        window_start = row - buffer.focus
        window_size = buffer.tokens.shape[2]
        valid_start = max(window_start, sequence_starts[row])
        valid_end = min(window_start + window_size, sequence_ends[row])
        for offset in range(window_size):
            window_row = window_start + offset
            buffer.tokens[latent, slot, offset] = tokens[window_row] if valid_start <= window_row < valid_end else -1
            buffer.values[latent, slot, offset] = 0
        for other in range(max(firing - window_size, 0), min(firing + window_size, len(rows))):
            if latents[other] == latent and valid_start <= rows[other] < valid_end:
                buffer.values[latent, slot, rows[other] - window_start] = values[other]

    strongest_firing = 0
    for firing in range(len(rows)):
        latent = latents[firing]
        row = rows[firing]
        value = values[firing]
        if value > max_activations[latent]:
            _rebin_histogram(histogram[latent], max_activations[latent], value)
            max_activations[latent] = value
        range_fraction = math.ldexp(np.float64(value), -math.frexp(max_activations[latent])[1])
        histogram[latent, int(range_fraction * HISTOGRAM_BIN_COUNT)] += 1

        # The position breaks ties between the tokens of one sequence.
        token_score = np.int64(value_bits[firing]) << 32 | (sequence_hashes[row] + positions[row]) & SEQUENCE_HASH_MASK
        if token_score > min_token_scores[latent]:
            insert_firing(rankings.top_tokens, firing, token_score, tokens[row])

        # The passages with the highest hashes are a uniform sample.
        sample_priority = _update_hash(passage_hashes[row], np.int64(latent)) & 0x7FFFFFFF | 1
        sample_score = sample_priority << 32 | sequence_hashes[row]
        if sample_score > min_sample_scores[latent]:
            insert_firing(rankings.sampled_examples, firing, sample_score, passage_hashes[row])

        # Only the strongest firing of a sequence is a candidate, so that top examples never overlap.
        if value > values[strongest_firing]:
            strongest_firing = firing
        next_firing = firing + 1
        if next_firing == len(rows) or latents[next_firing] != latent or rows[next_firing] >= sequence_ends[row]:
            example_score = np.int64(value_bits[strongest_firing]) << 32 | sequence_hashes[row]
            if example_score > min_example_scores[latent]:
                passage_hash = passage_hashes[rows[strongest_firing]]
                insert_firing(rankings.top_examples, strongest_firing, example_score, passage_hash)
            strongest_firing = next_firing


@compile_function()
def _hash_sequences(tokens: NDArray, positions: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """For each row: the start row and the end row of its sequence, its sequence's hash and its passage's hash."""
    sequence_starts = np.zeros(len(tokens), np.int64)
    sequence_ends = np.zeros(len(tokens), np.int64)
    sequence_hashes = np.zeros(len(tokens), np.int64)
    passage_hashes = np.zeros(len(tokens), np.int64)
    start = 0
    sequence_hash = np.int64(0)
    for row in range(len(tokens)):
        end = row + 1
        sequence_hash = _update_hash(sequence_hash, tokens[row])
        for token in tokens[max(start, end - PASSAGE_LENGTH) : end]:
            passage_hashes[row] = _update_hash(passage_hashes[row], token)
        if end == len(tokens) or positions[end] != positions[row] + 1:
            for sequence_row in range(start, end):
                sequence_starts[sequence_row] = start
                sequence_ends[sequence_row] = end
                sequence_hashes[sequence_row] = sequence_hash & SEQUENCE_HASH_MASK
            start = end
            sequence_hash = np.int64(0)
    return sequence_starts, sequence_ends, sequence_hashes, passage_hashes


@compile_function()
def _update_hash(state: np.int64, value: np.int64) -> np.int64:
    """The splitmix64 mixing function."""
    bits = np.uint64(state) + np.uint64(value + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))


@compile_function()
def _claim_slot(scores: NDArray, keys: NDArray, min_scores: NDArray, latent: int, score: int, key: int) -> int:
    """Overwrite the slot with this `key`, or else the lowest-scoring one, if `score` is higher. Returns it, or -1."""
    slot = 0
    for candidate in range(scores.shape[1]):
        if keys[latent, candidate] == key and scores[latent, candidate] > 0:
            slot = candidate
            break
        if scores[latent, candidate] < scores[latent, slot]:
            slot = candidate
    if score <= scores[latent, slot]:
        return -1
    scores[latent, slot] = score
    keys[latent, slot] = key
    min_scores[latent] = score
    for candidate in range(scores.shape[1]):
        min_scores[latent] = min(min_scores[latent], scores[latent, candidate])
    return slot


@compile_function()
def _rebin_histogram(counts: NDArray, old_maximum: np.float32, new_maximum: np.float32) -> None:
    """Convert `counts`, in place, from the range of `old_maximum` to the range of the larger `new_maximum`."""
    exponent_increase = min(math.frexp(new_maximum)[1] - math.frexp(old_maximum)[1], 32)
    if old_maximum > 0 and exponent_increase > 0:
        for bin_index in range(1, len(counts)):
            counts[bin_index >> exponent_increase] += counts[bin_index]
            counts[bin_index] = 0


@compile_function()
def _merge_histograms(maxima: NDArray, counts: NDArray, other_maxima: NDArray, other_counts: NDArray) -> None:
    for latent in range(len(maxima)):
        maximum = max(maxima[latent], other_maxima[latent])
        added_counts = other_counts[latent].copy()
        _rebin_histogram(counts[latent], maxima[latent], maximum)
        _rebin_histogram(added_counts, other_maxima[latent], maximum)
        maxima[latent] = maximum
        for bin_index in range(len(added_counts)):
            counts[latent, bin_index] += added_counts[bin_index]


@compile_function()
def _merge_buffers(buffer: TopKBuffer, other: TopKBuffer) -> None:
    for latent, other_slot in np.ndindex(other.scores.shape):
        score = other.scores[latent, other_slot]
        key = other.keys[latent, other_slot]
        slot = _claim_slot(buffer.scores, buffer.keys, buffer.min_scores, latent, score, key)
        if slot >= 0:
            for offset in range(buffer.tokens.shape[2]):
                buffer.tokens[latent, slot, offset] = other.tokens[latent, other_slot, offset]
                buffer.values[latent, slot, offset] = other.values[latent, other_slot, offset]
