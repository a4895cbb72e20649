"""numba's disk cache changes no result. Run as a script, this file prints a hash of the updated weights."""

import os
import subprocess
import sys

import torch

from sae.fingerprint import compute_fingerprint
from sae.kernels.cpu import CpuKernels
from sae.kernels.types import AdamSettings, LatentGroups, WeightMatrix


def test_an_update_rounds_alike_after_compiling_and_after_loading_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    compiled_hash = subprocess.check_output([sys.executable, __file__], env=environment)
    assert list(tmp_path.rglob("*update_weights*"))
    assert subprocess.check_output([sys.executable, __file__], env=environment) == compiled_hash


def compute_updated_weights(width=64, d=100, row_count=8):
    torch.manual_seed(0)
    kernels = CpuKernels(training=True)
    first_moment = torch.zeros(width, d, dtype=kernels.moment_dtype)
    matrix = WeightMatrix(torch.randn(width, d), first_moment, torch.zeros(width), torch.rand(d) + 0.5)
    order = torch.arange(width * row_count, dtype=torch.int32)
    groups = LatentGroups(row_count * torch.arange(width + 1, dtype=torch.int32), order)
    adam = AdamSettings(torch.tensor(0.1), torch.tensor(False), 0.7, 0.999, 1e-5)
    for unit_norm in (False, True):
        vectors = torch.randn(row_count, d)
        kernels.update_weights(groups, order % row_count, torch.randn(len(order)), vectors, matrix, adam, unit_norm)
    return matrix.weight


if __name__ == "__main__":
    print(compute_fingerprint([compute_updated_weights().numpy().tobytes()], length=16))
