import numpy as np
import pytest
from scipy import sparse

from probes.selection import select_columns


@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
def test_selection_skips_duplicates_and_constants_and_covers_every_class(array_type):
    rng = np.random.default_rng(0)
    y = np.arange(300) % 3
    strong_column = (y == 0) * rng.uniform(1, 2, 300)
    weak_column = (y == 1) * (rng.random(300) < 0.6)
    X = np.column_stack([np.ones(300), strong_column, 2 * strong_column, rng.random(300), weak_column])
    columns = select_columns(array_type(X), y, 9)
    assert columns[0] in (1, 2)
    assert columns[1:3] == [4, 3]
    assert sorted(columns) == list(range(5))
