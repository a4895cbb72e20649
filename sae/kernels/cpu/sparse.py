"""numba loops over the pairs. Each output has one writer and a fixed order, so the thread count changes no result.

Rows are gathered four at a time, which keeps more loads in flight and writes each sum a quarter as often.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from sae.jit import compile_function
from sae.kernels.cpu.fp16 import to_element, to_fp32

f32 = np.float32
LATENTS_PER_JOB = 32  # they share one gradient buffer
MIN_MOMENT = f32(1e-30)  # an inactive latent's moments decay towards denormals, which some CPUs handle very slowly
compile_inner_loop = compile_function(fastmath=True, error_model="numpy")


@compile_inner_loop
def _compute_dot(a: NDArray, b: NDArray) -> np.float32:
    total = f32(0)
    for column in range(len(a)):
        total += a[column] * b[column]
    return total


@compile_inner_loop
def _take_four(array: NDArray, start: int, end: int) -> tuple:
    """Four entries from `start`. Past `end` the last one repeats."""
    return array[start], array[min(start + 1, end - 1)], array[min(start + 2, end - 1)], array[min(start + 3, end - 1)]


@compile_inner_loop
def _dot_four_rows(table: NDArray, indexes: tuple, vector: NDArray) -> tuple:
    row0 = table[indexes[0]]
    row1 = table[indexes[1]]
    row2 = table[indexes[2]]
    row3 = table[indexes[3]]
    sum0 = f32(0)
    sum1 = f32(0)
    sum2 = f32(0)
    sum3 = f32(0)
    for column in range(len(vector)):
        sum0 += to_fp32(row0[column]) * vector[column]
        sum1 += to_fp32(row1[column]) * vector[column]
        sum2 += to_fp32(row2[column]) * vector[column]
        sum3 += to_fp32(row3[column]) * vector[column]
    return sum0, sum1, sum2, sum3


@compile_inner_loop
def _add_four_rows(table: NDArray, indexes: tuple, factors: tuple, count: int, total: NDArray) -> None:
    """Add the first `count` of four rows to `total`, weighted by `factors`."""
    row0 = table[indexes[0]]
    row1 = table[indexes[1]]
    row2 = table[indexes[2]]
    row3 = table[indexes[3]]
    f0 = factors[0]
    f1 = factors[1] * f32(count > 1)
    f2 = factors[2] * f32(count > 2)
    f3 = factors[3] * f32(count > 3)
    for c in range(len(total)):
        total[c] += f0 * to_fp32(row0[c]) + f1 * to_fp32(row1[c]) + f2 * to_fp32(row2[c]) + f3 * to_fp32(row3[c])


@compile_function()
def sort_by_latent(latents: NDArray, mask: NDArray, width: int) -> tuple[NDArray, NDArray]:
    """A counting sort of the pairs in `mask`. Returns the offsets [width + 1] and the order."""
    offsets = np.zeros(width + 2, np.int32)
    for pair in range(len(latents)):
        offsets[latents[pair] + 2] += mask[pair]
    for j in range(2, width + 2):
        offsets[j] += offsets[j - 1]
    order = np.empty(offsets[-1], np.int32)
    for pair in range(len(latents)):
        if mask[pair]:
            order[offsets[latents[pair] + 1]] = pair
            offsets[latents[pair] + 1] += 1
    return offsets[:-1], order


@compile_function()
def sum_by_latent(offsets: NDArray, order: NDArray, values: NDArray) -> NDArray:
    sums = np.zeros(len(offsets) - 1, f32)
    for latent in range(len(sums)):
        for index in range(offsets[latent], offsets[latent + 1]):
            sums[latent] += values[order[index]]
    return sums


@compile_function(parallel=True)
def score_pairs(
    offsets: NDArray, order: NDArray, rows: NDArray, x: NDArray, weight: NDArray, bias: NDArray, floor: NDArray
) -> NDArray:
    """Exact pre-activations, latent by latent: the batch fits in the cache, and the weights do not."""
    pre_activations = np.empty(len(rows), f32)
    sorted_rows = rows[order]
    for latent in prange(len(weight)):
        end = offsets[latent + 1]
        for start in range(offsets[latent], end, 4):
            dot_products = _dot_four_rows(x, _take_four(sorted_rows, start, end), weight[latent])
            for lane in range(min(4, end - start)):
                value = dot_products[lane] + bias[latent]
                pre_activations[order[start + lane]] = value if value > floor[latent] else 0
    return pre_activations


@compile_function(parallel=True)
def rank_candidates(offsets: NDArray, pre_activations: NDArray) -> NDArray:
    """A token has few pairs, so counting the larger ones is faster than sorting."""
    ranks = np.empty(len(pre_activations), np.int32)
    for row in prange(len(offsets) - 1):
        values = pre_activations[offsets[row] : offsets[row + 1]]
        for pair in range(len(values)):
            value = values[pair]
            rank = np.int32(0)
            for other in range(len(values)):
                rank = np.int32(rank + ((values[other] > value) | ((values[other] == value) & (other < pair))))
            ranks[offsets[row] + pair] = rank
    return ranks


@compile_function(parallel=True)
def decode_pairs(offsets: NDArray, latents: NDArray, values: NDArray, weight: NDArray, output: NDArray) -> None:
    for row in prange(len(output)):
        indexes = latents[offsets[row] : offsets[row + 1]].copy()
        factors = values[offsets[row] : offsets[row + 1]].copy()
        end = 0
        for pair in range(len(indexes)):  # drops the zeros, without a branch
            indexes[end] = indexes[pair]
            factors[end] = factors[pair]
            end += factors[pair] != 0
        total = output[row]
        total[:] = 0
        for start in range(0, end, 4):
            _add_four_rows(weight, _take_four(indexes, start, end), _take_four(factors, start, end), end - start, total)


@compile_inner_loop
def _sum_scaled_squares(row: NDArray, factors: NDArray) -> np.float32:
    total = f32(0)
    for column in range(len(row)):
        scaled = row[column] * factors[column]
        total += scaled * scaled
    return total


# No reassociation: numba optimizes a callee again in its caller, and runs one copy after compiling, but the other after
# loading its cache. A first run and its resumption would round differently.
@compile_function(fastmath={"contract"}, error_model="numpy")
def _apply_adam_step(
    weight: NDArray,
    gradient: NDArray,
    first_moment: NDArray,
    second_moment: np.float32,
    column_factors: NDArray,
    settings: NDArray,
) -> np.float32:
    """Returns the row's new second moment."""
    beta1 = settings[1]
    square_sum = _sum_scaled_squares(gradient, column_factors)
    second_moment += (f32(1) - settings[2]) * (square_sum / f32(len(weight)) - second_moment)
    row_factor = settings[0] / (np.sqrt(second_moment) + settings[3])
    for column in range(len(weight)):
        first = beta1 * to_fp32(first_moment[column]) + (f32(1) - beta1) * gradient[column]
        first_moment[column] = to_element(first if abs(first) > MIN_MOMENT else f32(0), first_moment)
        weight[column] -= row_factor * column_factors[column] * first
    return second_moment if second_moment > MIN_MOMENT else f32(0)


@compile_function(parallel=True)
def update_weights(
    offsets: NDArray,
    order: NDArray,
    rows: NDArray,
    values: NDArray,
    vectors: NDArray,
    weight: NDArray,
    first_moment: NDArray,
    second_moment: NDArray,
    column_factors: NDArray,
    fp16_weight: NDArray | None,
    settings: NDArray,
    unit_norm: bool,
    dot_products: NDArray,
) -> None:
    """Each row's gradient is computed and applied while it is in the cache, and never stored."""
    m, d = weight.shape
    sorted_rows = rows[order]
    sorted_values = values[order]
    for job in prange(-(-m // LATENTS_PER_JOB)):
        gradient = np.empty(d, f32)
        for latent in range(job * LATENTS_PER_JOB, min(m, (job + 1) * LATENTS_PER_JOB)):
            weight_row = weight[latent]
            end = offsets[latent + 1]
            gradient[:] = 0
            for start in range(offsets[latent], end, 4):
                indexes = _take_four(sorted_rows, start, end)
                _add_four_rows(vectors, indexes, _take_four(sorted_values, start, end), end - start, gradient)
                if unit_norm:
                    four_dots = _dot_four_rows(vectors, indexes, weight_row)
                    for lane in range(min(4, end - start)):
                        dot_products[order[start + lane]] = four_dots[lane]
            if unit_norm:
                radial_component = _compute_dot(gradient, weight_row)
                for column in range(d):
                    gradient[column] -= radial_component * weight_row[column]
            second_moment[latent] = _apply_adam_step(
                weight_row, gradient, first_moment[latent], second_moment[latent], column_factors, settings
            )
            if unit_norm:
                inverse_norm = f32(1) / max(np.sqrt(_compute_dot(weight_row, weight_row)), f32(1e-12))
                for column in range(d):
                    weight_row[column] *= inverse_norm
            if fp16_weight is not None:
                fp16_row = fp16_weight[latent]
                for column in range(d):
                    fp16_row[column] = to_element(weight_row[column], fp16_row)
