"""Triton kernels over the pairs. They use no atomics, so results are reproducible bit for bit."""

import triton
import triton.language as tl
from triton.language import tensor as T

from sae.kernels.cuda.screening import store_quantized_row


@triton.jit
def score_pairs(
    x: T, weight: T, bias: T, floor: T, rows: T, latents: T, pair_count: T, pre_activations: T, capacity: T,
    D: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Exact pre-activations. Padding, from `pair_count` on, becomes token 0, latent 0 and a value of 0."""
    pairs = tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    is_valid = pairs < tl.load(pair_count)
    i = tl.load(rows + pairs, is_valid, 0)
    j = tl.load(latents + pairs, is_valid, 0)
    x_pointers = x + i.to(tl.int64)[:, None] * D
    weight_pointers = weight + j.to(tl.int64)[:, None] * D
    sums = tl.zeros((BLOCK_PAIRS, BLOCK_D), tl.float32)
    for start in tl.static_range(0, D, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)[None, :]
        mask = is_valid[:, None] & (columns < D)
        inputs = tl.load(x_pointers + columns, mask, 0.0).to(tl.float32)
        sums += inputs * tl.load(weight_pointers + columns, mask, 0.0).to(tl.float32)
    values = tl.sum(sums, 1) + tl.load(bias + j)
    tl.store(pre_activations + pairs, tl.where(is_valid & (values > tl.load(floor + j)), values, 0.0), pairs < capacity)
    tl.store(rows + pairs, 0, ~is_valid & (pairs < capacity))
    tl.store(latents + pairs, 0, ~is_valid & (pairs < capacity))


@triton.jit
def decode_pairs(
    offsets: T, latents: T, values: T, weight: T, output: T,
    D: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    sums = tl.zeros((BLOCK_D,), tl.float32)
    while start < end:
        pairs = start + tl.arange(0, BLOCK_PAIRS)
        codes = tl.load(values + pairs, pairs < end, 0.0)[:, None]
        j = tl.load(latents + pairs, pairs < end, 0).to(tl.int64)[:, None]
        vectors = tl.load(weight + j * D + columns[None, :], (codes != 0) & (columns[None, :] < D), 0.0)
        sums += tl.sum(codes * vectors.to(tl.float32), 0)
        start += BLOCK_PAIRS
    tl.store(output + row.to(tl.int64) * D + columns, sums, columns < D)


@triton.jit
def sum_by_latent(offsets: T, order: T, values: T, output: T, BLOCK_PAIRS: tl.constexpr) -> None:
    latent = tl.program_id(0)
    start = tl.load(offsets + latent)
    end = tl.load(offsets + latent + 1)
    sums = tl.zeros((BLOCK_PAIRS,), tl.float32)
    while start < end:
        indexes = start + tl.arange(0, BLOCK_PAIRS)
        sums += tl.load(values + tl.load(order + indexes, indexes < end, 0), indexes < end, 0.0)
        start += BLOCK_PAIRS
    tl.store(output + latent, tl.sum(sums, 0))


@triton.jit
def _sum_gradient(
    start: T, end: T, order: T, rows: T, values: T, vectors: T, weight_row: T, dot_products: T, columns: T,
    D: tl.constexpr, UNIT_NORM: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
) -> T:  # fmt: skip
    """The sum of value * vector over `order[start:end]`. With UNIT_NORM, stores each vector . `weight_row`."""
    sums = tl.zeros_like(weight_row)
    while start < end:
        indexes = start + tl.arange(0, BLOCK_PAIRS)
        is_valid = indexes < end
        pairs = tl.load(order + indexes, is_valid, 0)
        pointers = vectors + tl.load(rows + pairs, is_valid, 0).to(tl.int64)[:, None] * D + columns[None, :]
        gathered = tl.load(pointers, is_valid[:, None] & (columns[None, :] < D), 0.0).to(tl.float32)
        sums += tl.sum(tl.load(values + pairs, is_valid, 0.0)[:, None] * gathered, 0)
        if UNIT_NORM:
            tl.store(dot_products + pairs, tl.sum(gathered * weight_row[None, :], 1), is_valid)
        start += BLOCK_PAIRS
    return sums


@triton.jit
def sum_segments(
    sorted_latents: T, order: T, rows: T, values: T, vectors: T, weight: T, dot_products: T, segment_sums: T, m: T,
    D: tl.constexpr, BLOCK_D: tl.constexpr, UNIT_NORM: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
    SEGMENT_PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each aligned run of SEGMENT_PAIRS pairs of one latent, so that a dense latent is summed in parallel."""
    segment = tl.program_id(0)
    columns = tl.arange(0, BLOCK_D)
    start = segment * SEGMENT_PAIRS
    end = start + SEGMENT_PAIRS
    latent = tl.load(sorted_latents + start).to(tl.int64)
    if (latent < m) & (latent == tl.load(sorted_latents + end - 1)):
        row = tl.load(weight + latent * D + columns, columns < D, 0.0)
        sums = _sum_gradient(
            start, end, order, rows, values, vectors, row, dot_products, columns, D, UNIT_NORM, BLOCK_PAIRS
        )
        tl.store(segment_sums + segment.to(tl.int64) * D + columns, sums, columns < D)


@triton.jit
def update_weights(
    offsets: T, order: T, rows: T, values: T, vectors: T, weight: T, dot_products: T, segment_sums: T, m: T,
    first_moment: T, second_moment: T, column_factors: T, step_size: T, halted: T, beta1: T, beta2: T, epsilon: T,
    fp16_weight: T, quantized: T, statistics: T, error_margin: T,
    D: tl.constexpr, BLOCK_D: tl.constexpr, UNIT_NORM: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
    SEGMENT_PAIRS: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One row's gradient, Adam step and low-precision copies, all while it is in registers."""
    if tl.load(halted) == 0:
        latent = tl.program_id(0).to(tl.int64)
        columns = tl.arange(0, BLOCK_D)
        elements = latent * D + columns
        mask = columns < D
        start = tl.load(offsets + latent)
        end = tl.load(offsets + latent + 1)
        row = tl.load(weight + elements, mask, 0.0, eviction_policy="evict_first")
        first = tl.load(first_moment + elements, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        second = tl.load(second_moment + latent)

        segment = tl.cdiv(start, SEGMENT_PAIRS)
        end_segment = end // SEGMENT_PAIRS
        head_end = tl.where(segment < end_segment, segment * SEGMENT_PAIRS, end)
        gradient = _sum_gradient(
            start, head_end, order, rows, values, vectors, row, dot_products, columns, D, UNIT_NORM, BLOCK_PAIRS
        )
        if segment < end_segment:
            tail_start = end_segment * SEGMENT_PAIRS
            gradient += _sum_gradient(
                tail_start, end, order, rows, values, vectors, row, dot_products, columns, D, UNIT_NORM, BLOCK_PAIRS
            )
            while segment < end_segment:
                segments = (segment + tl.arange(0, 4)).to(tl.int64)[:, None]
                pointers = segment_sums + segments * D + columns[None, :]
                gradient += tl.sum(tl.load(pointers, (segments < end_segment) & mask[None, :], 0.0), 0)
                segment += 4

        if UNIT_NORM:
            gradient -= tl.sum(gradient * row, 0) * row
        first = beta1 * first + (1 - beta1) * gradient
        factors = tl.load(column_factors + columns, mask, 0.0)
        gradient *= factors
        second = beta2 * second + (1 - beta2) * tl.sum(gradient * gradient, 0) / D
        row -= first * factors * (tl.load(step_size) / (tl.sqrt(second) + epsilon))
        if UNIT_NORM:
            row *= 1 / tl.maximum(tl.sqrt(tl.sum(row * row, 0)), 1e-12)
        tl.store(weight + elements, row, mask, eviction_policy="evict_first")
        tl.store(first_moment + elements, first.to(first_moment.dtype.element_ty), mask, eviction_policy="evict_first")
        tl.store(second_moment + latent, second)
        if fp16_weight is not None:
            tl.store(fp16_weight + elements, row.to(tl.float16), mask)
        if quantized is not None:
            store_quantized_row(row, latent, m, columns, D, quantized, statistics, error_margin, STRIDE)
