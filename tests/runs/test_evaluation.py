from hypothesis import given, settings
from hypothesis import strategies as st

from sae.runs.evaluation import EvaluationRecord, StoredEvaluations

RECORDS = st.builds(
    lambda tokens, held_out: EvaluationRecord({"tokens": tokens}, held_out=held_out), st.integers(1, 9), st.booleans()
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(RECORDS, min_size=1, max_size=6))
def test_in_any_order_the_largest_evaluation_and_the_largest_held_out_one_are_kept(records):
    stored = StoredEvaluations()
    for record in records:
        stored = stored.add_record(record, overwrite=False)
    held_out_counts = [record.metrics["tokens"] for record in records if record.held_out]
    assert stored.main.metrics["tokens"] == max(record.metrics["tokens"] for record in records)
    assert (stored.held_out and stored.held_out.metrics["tokens"]) == max(held_out_counts, default=None)


def test_cross_entropy_figures_outrank_more_tokens_without_them():
    of_rows = EvaluationRecord({"tokens": 16_384}, held_out=True)
    of_sequences = EvaluationRecord({"tokens": 5_000, "delta_ce": 0.1}, held_out=True)
    expected = StoredEvaluations(of_sequences, of_sequences)
    assert StoredEvaluations(of_rows, of_rows).add_record(of_sequences, overwrite=False) == expected
    assert expected.add_record(of_rows, overwrite=False) == expected
