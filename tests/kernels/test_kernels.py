"""Every fast kernel against the reference implementation. Without a GPU, Triton's kernels run in its interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.kernels import _select_cuda_kernels_type
from sae.kernels.cpu import CpuKernels
from sae.kernels.cpu.products import select_fastest_method
from sae.kernels.reference import Kernels
from sae.kernels.self_check import find_incorrect_kernels, find_mismatches, run_all_kernels
from sae.kernels.types import AdamSettings, DictionaryShape, WeightMatrix

CPU = torch.device("cpu")
METHODS = ["amx", "vnni", "avx2", "fp32"]
METHODS = METHODS[METHODS.index(select_fastest_method().replace("vnni", "amx")) :]  # torch's product needs only VNNI


@pytest.fixture(params=[*METHODS, "triton"])
def backend(request, triton_device):
    """A function from `training` to kernels, and their device."""
    if request.param != "triton":
        return lambda training: CpuKernels(training, request.param), CPU
    return pytest.importorskip("sae.kernels.cuda").CudaKernels, triton_device


@pytest.mark.parametrize(
    ("training", "n", "m", "d", "k", "capacity"),
    [(True, 70, 37, 19, None, 4096), (True, 2, 3, 1, None, None), (False, 9, 131, 130, 2, None)],
)
def test_kernels_match_the_reference_on_odd_shapes(backend, training, n, m, d, k, capacity):
    create_kernels, device = backend
    expected = run_all_kernels(Kernels(training), device, n, m, d, k)
    assert expected["screen_pairs"].any()
    assert not find_mismatches(run_all_kernels(create_kernels(training), device, n, m, d, k, capacity), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("n", "m", "d", "k"), [(4096, 12288, 768, 40), (1001, 40001, 2304, None), (300, 999, 77, 7)])
def test_triton_matches_the_reference_at_full_size(training, n, m, d, k):
    from sae.kernels.cuda import CudaKernels

    actual = run_all_kernels(CudaKernels(training), torch.device("cuda"), n, m, d, k)
    expected = run_all_kernels(Kernels(training), torch.device("cuda"), n, m, d, k)
    assert not find_mismatches(actual, expected)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    n=st.integers(1, 300),
    m=st.integers(1, 200),
    d=st.integers(1, 90),
    outlier_factor=st.sampled_from([1, 30, 1e4]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
)
def test_the_screen_loses_no_pair_at_any_scale(method, n, m, d, outlier_factor, scale):
    generator = torch.Generator().manual_seed(n * m + d)
    x = torch.randn(n, d, generator=generator) * scale
    weight = torch.randn(m, d, generator=generator)
    x[:, 0] *= outlier_factor
    bias = -scale * d**0.5 * torch.rand(m, generator=generator)
    pairs = CpuKernels(method=method).screen_pairs(x, WeightMatrix(weight), bias, torch.zeros(m))
    actual = torch.zeros(n, m).index_put_((pairs.rows, pairs.latents), pairs.pre_activations)
    expected = (x.double() @ weight.double().T + bias).relu()
    assert ((actual - expected).abs() <= 1e-5 * x.norm(dim=1, keepdim=True) * weight.norm(dim=1) + 1e-6 * scale).all()


@pytest.mark.parametrize("kernels_type", [Kernels, CpuKernels])
@settings(max_examples=30, deadline=None, derandomize=True)
@given(n=st.integers(1, 20), m=st.integers(1, 1500), k=st.integers(1, 80), levels=st.sampled_from([1, 3, 1000]))
def test_the_k_largest_are_those_of_a_stable_sort_even_among_ties(kernels_type, n, m, k, levels):
    generator = torch.Generator().manual_seed(n * m + k)
    kernels = kernels_type()
    x, weight = (torch.randint(-levels, levels + 1, (rows, 4), generator=generator).float() for rows in (n, m))
    pairs = kernels.screen_pairs(x, WeightMatrix(weight), torch.zeros(m), torch.zeros(m), k)
    codes = pairs.pre_activations * (kernels.rank_candidates(pairs) < k)
    actual = torch.zeros(n, m).index_put_((pairs.rows, pairs.latents), codes)
    values, order = (x @ weight.T).relu().sort(descending=True, stable=True)
    assert torch.equal(actual, torch.zeros(n, m).scatter(1, order[:, :k], values[:, :k]))


def test_overflow_is_reported_and_stays_in_bounds(backend):
    create_kernels, device = backend
    x = torch.ones(6, 8, device=device)
    bias = torch.ones(40, device=device)
    encoder = WeightMatrix(torch.ones(40, 8, device=device))
    pairs = create_kernels(True).screen_pairs(x, encoder, bias, 0 * bias, capacity=100)
    assert pairs.candidate_count == 240
    assert pairs.offsets[-1] <= len(pairs.pre_activations) <= 100


def test_a_batch_with_no_pairs_decodes_to_zero(backend):
    create_kernels, device = backend
    kernels = create_kernels(False)
    matrix = WeightMatrix(torch.ones(5, 8, device=device))
    ones = torch.ones(5, device=device)
    pairs = kernels.screen_pairs(-torch.ones(3, 8, device=device), matrix, -ones, ones)
    assert pairs.candidate_count == 0
    assert not kernels.decode_pairs(pairs.offsets, pairs.latents, pairs.pre_activations, matrix).any()


def test_a_halted_update_changes_nothing(backend):
    create_kernels, device = backend
    kernels = create_kernels(True)
    x = torch.ones(3, 8, device=device)
    ones = torch.ones(5, device=device)
    matrix = WeightMatrix(*torch.ones(2, 5, 8, device=device), ones.clone(), x[0].clone())
    pairs = kernels.screen_pairs(x, matrix, ones, ones)
    adam = AdamSettings(ones[0], ones[0] > 0, 0.9, 0.99, 1e-5)
    groups = kernels.group_by_latent(pairs, 5)
    kernels.update_weights(groups, pairs.rows, pairs.pre_activations, x, matrix, adam, unit_norm=True)
    assert all((tensor == 1).all() for tensor in (matrix.weight, *matrix.adam_state))


def test_updates_follow_adam_with_a_factored_second_moment(backend):
    create_kernels, device = backend
    kernels = create_kernels(True)
    generator = torch.Generator().manual_seed(0)
    ones = torch.ones(5, device=device)
    expected = torch.zeros(5, 8, dtype=torch.float64)
    first_moment = torch.zeros_like(expected)
    second_moment = torch.zeros(5, 1, dtype=torch.float64)
    column_factors = 1 / torch.arange(1, 9)
    weight = torch.zeros(5, 8, device=device)
    matrix = WeightMatrix(
        weight, torch.zeros_like(weight, dtype=kernels.moment_dtype), 0 * ones, column_factors.to(device)
    )
    pairs = kernels.screen_pairs(torch.zeros(3, 8, device=device), WeightMatrix(weight.clone()), ones, 0 * ones)
    groups = kernels.group_by_latent(pairs, 5)
    adam = AdamSettings(ones[0] / 10, ones[0] < 0, 0.7, 0.9, 1e-5)
    for _ in range(4):
        values = torch.randn(3, 5, generator=generator)
        vectors = torch.randn(3, 8, generator=generator) * torch.arange(1, 9)
        kernels.update_weights(groups, pairs.rows, values.flatten().to(device), vectors.to(device), matrix, adam, False)
        gradient = (values.T @ vectors).double()
        first_moment = 0.7 * first_moment + 0.3 * gradient
        second_moment = 0.9 * second_moment + 0.1 * (gradient * column_factors).square().mean(1, keepdim=True)
        expected -= 0.1 * first_moment * column_factors / (second_moment.sqrt() + 1e-5)
    assert (weight.cpu() - expected).norm() <= 5e-3 * expected.norm()


class IncorrectKernels(Kernels):
    def decode_pairs(self, *args):
        return 1.02 * super().decode_pairs(*args)


class UncompilableKernels(Kernels):
    def screen_pairs(self, *args):
        raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("shape", [DictionaryShape(208, 144), DictionaryShape(3000, 768, 32)])
def test_the_self_check_names_an_incorrect_kernel(shape):
    assert find_incorrect_kernels(CpuKernels(True), CPU, shape) == []
    assert find_incorrect_kernels(IncorrectKernels(True), CPU, shape) == ["decode_pairs"]


@pytest.mark.parametrize(
    ("kernels_type", "cause"), [(IncorrectKernels, "decode_pairs"), (UncompilableKernels, "C comp")]
)
def test_failing_triton_kernels_are_replaced_by_the_reference_with_one_message(
    monkeypatch, capsys, kernels_type, cause
):
    monkeypatch.setattr(pytest.importorskip("sae.kernels.cuda"), "CudaKernels", kernels_type)
    _select_cuda_kernels_type.cache_clear()
    selected_types = {_select_cuda_kernels_type(CPU, DictionaryShape(40, 16), False) for _ in range(2)}
    _select_cuda_kernels_type.cache_clear()
    assert selected_types == {Kernels}
    assert capsys.readouterr().err.count(cause) == 1
