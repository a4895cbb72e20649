"""Padding and grouping of sequences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.errors import InputError
from sae.models.token_batch import TokenBatch, plan_batches


def test_sequences_are_padded_on_the_requested_side():
    right = TokenBatch.from_token_ids([[1, 2], np.array([3], np.int32)], 9)
    left = TokenBatch.from_token_ids([[1, 2], [9]], 9, length=3, padding_side="left", document_ids=[7, 4])
    assert right.input_ids.tolist() == [[1, 2], [3, 9]]
    assert right.document_ids.tolist() == [0, 1]
    assert left.input_ids.tolist() == [[9, 1, 2], [9, 9, 9]]
    assert left.attention_mask.tolist() == [[False, True, True], [False, False, True]]
    assert left.document_ids.tolist() == [7, 4]
    assert left.lengths.tolist() == right.lengths.tolist() == [2, 1]


@pytest.mark.parametrize("options", [{"length": 1}, {"padding_side": "both"}, {"document_ids": [1, 2]}])
def test_an_invalid_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        TokenBatch.from_token_ids([[1, 2]], 0, **options)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(1, 40), max_size=30),
    max_positions=st.integers(1, 120),
    sort=st.booleans(),
    multiple=st.sampled_from([1, 8]),
    max_rows=st.none() | st.integers(1, 5),
)
def test_batches_cover_every_sequence_and_are_as_full_as_the_limits_allow(
    lengths, max_positions, sort, multiple, max_rows
):
    def round_length(length):
        return length + -length % multiple

    def is_within_limits(batch):
        position_count = len(batch) * max(round_length(lengths[index]) for index in batch)
        return position_count <= max_positions and len(batch) <= (max_rows or len(batch))

    batches = plan_batches(lengths, max_positions, sort=sort, round_length=round_length, max_rows=max_rows)
    expected_order = np.argsort(-np.array(lengths), kind="stable") if sort else np.arange(len(lengths))
    assert [index for batch in batches for index in batch] == expected_order.tolist()
    assert all(len(batch) == 1 or is_within_limits(batch) for batch in batches)
    assert not any(is_within_limits([*batches[index - 1], batches[index][0]]) for index in range(1, len(batches)))
