"""Comparison of fast kernels with the reference implementation, on the device that is about to use them."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.kernels.reference import Kernels
from sae.kernels.types import AdamSettings, DictionaryShape, WeightMatrix
from sae.side_effects import use_default_tensor_settings

RELATIVE_TOLERANCE = 5e-3
MAX_FREQUENT_LATENTS = 256  # the others are active a fiftieth as often, which bounds the pairs
MAX_CHECK_WIDTH = 65_536  # bounds the check's memory
CHECK_ROW_COUNT = 160  # more than one tile, and a multiple of 16, as Triton specializes for batch sizes


def run_all_kernels(
    kernels: Kernels, device: torch.device, n: int, m: int, d: int, k: int | None = None, capacity: int | None = None
) -> dict[str, Tensor]:
    """The result of every kernel on seeded input, in which token 0 has no pairs and latent 0 has nearly all."""
    generator = torch.Generator(device).manual_seed(0)
    # Multiples of 1/8 multiply exactly, in fp16 too, so rounding moves no pair across the floor.
    x, weight = (torch.randn(rows, d, generator=generator, device=device).mul_(8).round_().div_(8) for rows in (n, m))
    x[0] = 0
    x[1:, 0] = 4
    weight[0] = 0
    weight[0, 0] = 2 * round(d**0.5)
    bias = torch.full((m,), -1.5 * round(d**0.5), device=device)
    bias[MAX_FREQUENT_LATENTS:] *= 2
    floor = torch.full((m,), 1 / 128, device=device)
    encoder = WeightMatrix(weight)
    decoder = WeightMatrix(normalize(weight))

    def screen_to_dense() -> Tensor:
        pairs = kernels.screen_pairs(x, encoder, bias, floor, k, capacity)
        dense = torch.zeros(n, m, device=device)
        dense.index_put_((pairs.rows, pairs.latents), pairs.pre_activations, accumulate=True)
        return dense if k is None else dense.topk(min(k, m)).values

    results = {"screen_pairs": screen_to_dense()}
    pairs = kernels.screen_pairs(x, encoder, bias, floor, None, capacity)
    codes = pairs.pre_activations
    results["decode_pairs"] = kernels.decode_pairs(pairs.offsets, pairs.latents, codes, decoder)
    if kernels.training:
        groups = kernels.group_by_latent(pairs, m)
        adam = AdamSettings(torch.tensor(0.1, device=device), torch.tensor(False, device=device), 0.9, 0.99, 1e-5)
        for matrix in (encoder, decoder):
            matrix.first_moment = torch.zeros_like(weight, dtype=kernels.moment_dtype)
            matrix.second_moment = torch.ones_like(bias)
            matrix.column_factors = torch.linspace(0.5, 1.5, d, device=device)
        dot_products = kernels.update_weights(groups, pairs.rows, codes, x, decoder, adam, unit_norm=True)
        kernels.update_weights(groups, pairs.rows, codes, x, encoder, adam, unit_norm=False)
        results["sum_by_latent"] = kernels.sum_by_latent(groups, dot_products)
        results["update_weights (encoder)"] = encoder.weight
        results["update_weights (decoder)"] = decoder.weight
        results["refresh_copies"] = screen_to_dense()
    return results


def find_mismatches(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    """The names of the results that differ by more than RELATIVE_TOLERANCE, or hold NaN."""
    return [
        name
        for name, value in expected.items()
        if not (actual[name] - value).norm() <= RELATIVE_TOLERANCE * value.norm()
    ]


@use_default_tensor_settings()
def find_incorrect_kernels(kernels: Kernels, device: torch.device, shape: DictionaryShape) -> list[str]:
    """The kernels that disagree with the reference. At the dictionary's own shape, they compile as for its real use."""
    if shape.width > MAX_CHECK_WIDTH:
        shape = shape._replace(width=MAX_CHECK_WIDTH + shape.width % 512)  # keeps the alignments that Triton sees
    with torch.autocast(device.type, enabled=False), torch.inference_mode(False), torch.no_grad():
        actual = run_all_kernels(kernels, device, CHECK_ROW_COUNT, *shape)
        expected = run_all_kernels(Kernels(kernels.training), device, CHECK_ROW_COUNT, *shape)
    return find_mismatches(actual, expected)
