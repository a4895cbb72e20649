import pytest

from sae import TrainConfig


@pytest.mark.parametrize(
    ("token_count", "expected_batch_size"),
    [(100, 100), (1e5, 256), (2.5e5, 512), (5e5, 512), (1e6, 1024), (1e9, 4096)],
)
def test_the_batch_size_grows_with_the_token_count(token_count, expected_batch_size):
    assert TrainConfig(tokens=token_count).create_plan(768).batch_size == expected_batch_size


def test_the_learning_rate_warms_up_for_20_steps_and_decays_over_the_last_80_percent():
    plan = TrainConfig(tokens=1000, batch_size=1, learning_rate=2).create_plan(768)
    rates = [plan.compute_learning_rate(step) for step in (0, 9, 19, 200, 600, 999)]
    assert rates == pytest.approx([0.1, 1, 2, 2, 1, 2 / 800])
