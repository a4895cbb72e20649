import numpy as np
import pytest

from probes import JointTable, bayes_rule


def test_bayes_rule_gives_the_known_posterior():
    np.testing.assert_allclose(bayes_rule([0.4, 0.6], [0.6, 0.3]), [0.571, 0.429], atol=5e-4)
    table = JointTable.from_prior([0.4, 0.6], [[0.6, 0.3], [0.4, 0.7]])
    np.testing.assert_allclose(table.y_given_x[0], [0.571, 0.429], atol=5e-4)
    np.testing.assert_allclose(table.x_given_y, [[0.6, 0.3], [0.4, 0.7]])
    np.testing.assert_allclose([table.marginal_x, table.marginal_y], [[0.42, 0.58], [0.4, 0.6]])


def test_a_joint_gives_the_known_conditionals():
    table = JointTable([[1 / 8, 1 / 8], [1 / 8, 5 / 8]])
    np.testing.assert_allclose(table.y_given_x, [[1 / 2, 1 / 2], [1 / 6, 5 / 6]])


def test_samples_follow_the_table():
    table = JointTable([[0.1, 0.2, 0], [0.3, 0.4, 0]])
    x, y = table.sample(40_000, random_state=0)
    np.testing.assert_allclose(np.bincount(3 * x + y, minlength=6) / 40_000, table.table.ravel(), atol=0.01)
    x, y = table.sample(40_000, y=0, random_state=0)
    assert not y.any()
    assert x.mean() == pytest.approx(0.75, abs=0.01)
    with pytest.raises(ValueError, match="has probability 0"):
        table.sample(1, y=2)


@pytest.mark.parametrize("table", [[[0.5, 0.6]], [[1.5, -0.5]], [0.5, 0.5], [[np.nan, 1]]])
def test_an_invalid_distribution_is_refused(table):
    with pytest.raises(ValueError, match="the table must"):
        JointTable(table)
