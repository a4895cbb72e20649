import os
import subprocess
import sys
from pathlib import Path

KERNEL = """
from neighbour import FACTOR
from sae.jit import compile_function

@compile_function()
def scale(x):
    return FACTOR * x

print(scale(2), sum(scale.stats.cache_hits.values()))
"""


def test_a_cached_kernel_is_reused_until_a_neighbouring_file_changes(tmp_path):
    def run_kernel(factor):
        (tmp_path / "neighbour.py").write_text(f"FACTOR = {factor}")
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "kernel.py"], text=True, env=environment)

    (tmp_path / "kernel.py").write_text(KERNEL)
    assert [run_kernel(factor).split() for factor in (3, 3, 5)] == [["6", "0"], ["6", "1"], ["10", "0"]]


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    from sae.jit import compile_function

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compile_function()(lambda x: x + 1)(2) == 3
