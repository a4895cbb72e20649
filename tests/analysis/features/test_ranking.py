import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.analysis.features.feature import HISTOGRAM_BIN_COUNT, compute_bin_width
from sae.analysis.features.ranking import PASSAGE_LENGTH, TOP_EXAMPLE_COUNT, TOP_TOKEN_COUNT, Rankings
from sae.dictionary.codes import Codes

FIRING_PROBABILITIES = [0, 0.01, 0.1, 0.5, 1]
WIDTH = len(FIRING_PROBABILITIES)


def generate_sequences(seed, sequence_count, vocabulary_size, with_ties=False):
    """(token ids, dense codes) per sequence, with activations that span many powers of two."""
    rng = np.random.default_rng(seed)
    sequences = []
    for length in rng.integers(1, 40, sequence_count):
        values = rng.integers(1, 4, (length, WIDTH)) if with_ties else np.exp(rng.normal(0, 3, (length, WIDTH)))
        is_active = rng.random((length, WIDTH)) < FIRING_PROBABILITIES
        sequences.append((rng.integers(0, vocabulary_size, length), (values * is_active).astype(np.float32)))
    return sequences


def compute_rankings(sequences, batch_size):
    rankings = Rankings.create_empty(WIDTH)
    for start in range(0, len(sequences), batch_size):
        batch = sequences[start : start + batch_size]
        dense_codes = torch.from_numpy(np.concatenate([codes for _, codes in batch]))
        rows, latents = dense_codes.nonzero().int().T
        offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(dense_codes) + 1))
        positions = np.concatenate([np.arange(len(token_ids)) + 1 for token_ids, _ in batch])
        codes = Codes(offsets, rows, latents, dense_codes[rows, latents], WIDTH)
        rankings.add_codes(codes, np.concatenate([token_ids for token_ids, _ in batch]), positions)
    return rankings


def list_entries(buffer, latent):
    """(focus activation, token ids, activations) per occupied slot, strongest first."""
    entries = [
        (values[buffer.focus], tokens[tokens >= 0].tolist(), values[tokens >= 0].tolist())
        for tokens, values in zip(buffer.tokens[latent], buffer.values[latent], strict=True)
        if tokens[buffer.focus] >= 0
    ]
    return sorted(entries, reverse=True)


def find_top_examples(sequences, latent):
    entries_by_passage = {}
    for token_ids, codes in sequences:
        values = codes[:, latent]
        if values.any():
            focus = values.argmax()
            passage = tuple(token_ids[max(focus + 1 - PASSAGE_LENGTH, 0) : focus + 1])
            window = slice(max(focus - 19, 0), focus + 9)
            entry = values[focus], token_ids[window].tolist(), values[window].tolist()
            entries_by_passage[passage] = max(entry, entries_by_passage.get(passage, entry))
    return sorted(entries_by_passage.values(), reverse=True)[:TOP_EXAMPLE_COUNT]


def find_top_tokens(sequences, latent):
    max_by_token = {}
    for token_ids, codes in sequences:
        for token_id, value in zip(token_ids, codes[:, latent], strict=True):
            if value:
                max_by_token[token_id] = max(value, max_by_token.get(token_id, 0))
    return set(sorted((value, token_id) for token_id, value in max_by_token.items())[-TOP_TOKEN_COUNT:])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([1, 2, 50]), st.integers(1, 9))
def test_rankings_equal_brute_force(seed, sequence_count, vocabulary_size, batch_size):
    sequences = generate_sequences(seed, sequence_count, vocabulary_size)
    rankings = compute_rankings(sequences, batch_size)
    for latent in range(WIDTH):
        assert list_entries(rankings.top_examples, latent) == find_top_examples(sequences, latent)
        buffer = rankings.top_tokens
        pairs = zip(buffer.values[latent, :, buffer.focus], buffer.tokens[latent, :, buffer.focus], strict=True)
        assert {(value, token_id) for value, token_id in pairs if value} == find_top_tokens(sequences, latent)
        values = np.concatenate([codes[:, latent] for _, codes in sequences])
        edges = np.arange(HISTOGRAM_BIN_COUNT + 1) * compute_bin_width(values.max())
        assert rankings.max_activations[latent] == values.max()
        assert rankings.histogram[latent].tolist() == np.histogram(values[values > 0], edges)[0].tolist()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(2, 4), st.booleans())
def test_any_partition_merges_to_the_same_rankings_even_with_ties(seed, shard_count, with_ties):
    sequences = generate_sequences(seed, 50, 1000, with_ties)
    expected = compute_rankings(sequences, 50)
    merged = Rankings.create_empty(WIDTH)
    for shard_index in range(shard_count):
        merged.merge_rankings(compute_rankings(sequences[::-1][shard_index::shard_count], 3))
    assert np.array_equal(merged.histogram, expected.histogram)
    assert np.array_equal(merged.max_activations, expected.max_activations)
    for merged_buffer, expected_buffer in zip(merged.buffers, expected.buffers, strict=True):
        for latent in range(WIDTH):
            assert list_entries(merged_buffer, latent) == list_entries(expected_buffer, latent)


def test_the_sample_is_uniform_over_the_firings():
    quantiles = []
    for seed in range(40):
        sequences = generate_sequences(seed, 30, 1000)
        values = np.concatenate([codes[:, -1] for _, codes in sequences])
        samples = list_entries(compute_rankings(sequences, 7).sampled_examples, -1)
        quantiles += [(values < value).mean() for value, _, _ in samples]
    assert len(quantiles) == 320
    assert all(55 < count < 105 for count in np.histogram(quantiles, 4, (0, 1))[0])
