import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from sae.training.running_metrics import RunningMetrics


@settings(max_examples=30, deadline=None, derandomize=True)
@given(batch_sizes=st.lists(st.integers(0, 40), min_size=1, max_size=5), offset=st.sampled_from([0, 1000]))
def test_any_split_into_batches_gives_scikit_learns_r2(batch_sizes, offset):
    generator = torch.Generator().manual_seed(len(batch_sizes))
    batch_sizes = [*batch_sizes, 2]
    row_count = sum(batch_sizes)
    targets = torch.randn(row_count, 5, generator=generator) + torch.arange(row_count)[:, None] / 20 + offset
    errors = torch.randn(targets.shape, generator=generator) / 3 + 0.1
    metrics = RunningMetrics()
    for batch_targets, batch_errors in zip(targets.split(batch_sizes), errors.split(batch_sizes), strict=True):
        metrics.add_batch(batch_targets, batch_errors, active_count=3 * len(batch_targets))
    expected = r2_score(targets.double(), targets.double() + errors, multioutput="variance_weighted")
    assert metrics.explained_variance == pytest.approx(expected, abs=1e-3)
    assert metrics.mse == pytest.approx(errors.square().sum(1).mean().item(), rel=1e-5)
    assert metrics.token_count == row_count
    assert metrics.l0 == 3
