"""Triton kernels that quantize rows to int8, multiply them on tensor cores, and list the candidate pairs."""

import triton
import triton.language as tl
from triton.language import tensor as T


@triton.jit
def store_quantized_row(
    row: T, row_index: T, row_count: T, columns: T, d: T, quantized: T, statistics: T, error_margin: T,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one fp32 `row` to int8 `quantized` [row_count, STRIDE], and its scale, norm and error bound.

    The error bound times the norm of another vector bounds the error that quantization adds to their dot product.
    """
    scale = tl.maximum(tl.max(tl.abs(row), 0) / 127, 1e-30)
    values = tl.floor(row * (1 / scale) + 0.5)
    tl.store(quantized + row_index * STRIDE + columns, values.to(tl.int8), columns < STRIDE)
    # Rounding errors are independent and uniform, unless one huge entry rounds most of the others to 0.
    error_bound = error_margin * scale * 0.288675
    if 2 * tl.sum((values != 0).to(tl.int32), 0) < d:
        error_bound += tl.sqrt(tl.sum(tl.where(values == 0, row * row, 0.0), 0))
    tl.store(statistics + row_index, scale)
    tl.store(statistics + row_count + row_index, tl.sqrt(tl.sum(row * row, 0)))
    tl.store(statistics + 2 * row_count + row_index, error_bound)


@triton.jit
def quantize_rows(
    rows: T, quantized: T, statistics: T, row_count: T, error_margin: T,
    D: tl.constexpr, STRIDE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row_index = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_D)
    row = tl.load(rows + row_index * D + columns, columns < D, 0.0).to(tl.float32)
    store_quantized_row(row, row_index, row_count, columns, D, quantized, statistics, error_margin, STRIDE)


@triton.jit
def _load_statistics(statistics: T, indexes: T, row_count: T) -> tuple[T, T, T]:
    """The scales, norms and error bounds."""
    pointers = statistics + indexes
    return tl.load(pointers), tl.load(pointers + row_count), tl.load(pointers + 2 * row_count)


@triton.jit
def screen_tile(
    x: T, x_statistics: T, w: T, w_statistics: T, bias: T, floor: T, kth_bounds: T, output: T, n: T, m: T,
    word_count: T, STRIDE: tl.constexpr, STORE_MAXIMA: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_LATENTS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """`output` [n, word_count] gets a bit for each pair that may exceed `floor` [m] and `kth_bounds` [n], if given.

    With STORE_MAXIMA it gets instead, for each 32 latents, a lower bound of their largest pre-activation.
    """
    token_tile_count = tl.cdiv(n, BLOCK_TOKENS)
    latent_tile = tl.program_id(0) // token_tile_count
    rows = tl.program_id(0) % token_tile_count * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    latents = latent_tile * BLOCK_LATENTS + tl.arange(0, BLOCK_LATENTS)
    i = rows % n
    j = latents % m
    columns = tl.arange(0, BLOCK_D)
    x_pointers = x + i.to(tl.int64)[:, None] * STRIDE + columns[None, :]
    w_pointers = w + j.to(tl.int64)[None, :] * STRIDE + columns[:, None]
    products = tl.zeros((BLOCK_TOKENS, BLOCK_LATENTS), tl.int32)
    for start in range(0, STRIDE, BLOCK_D):
        products = tl.dot(tl.load(x_pointers + start), tl.load(w_pointers + start), products, out_dtype=tl.int32)

    x_scale, x_norm, x_error = _load_statistics(x_statistics, i, n)
    w_scale, w_norm, w_error = _load_statistics(w_statistics, j, m)
    padded_bias = tl.where(latents < m, tl.load(bias + j), float("-inf"))
    estimates = products.to(tl.float32) * x_scale[:, None] * w_scale[None, :] + padded_bias[None, :]
    words = latent_tile * (BLOCK_LATENTS // 32) + tl.arange(0, BLOCK_LATENTS // 32)
    output_pointers = output + rows.to(tl.int64)[:, None] * word_count + words[None, :]
    in_bounds = (rows[:, None] < n) & (words[None, :] < word_count)
    if STORE_MAXIMA:
        lower = estimates - x_error[:, None] * w_norm[None, :] - x_norm[:, None] * w_error[None, :]
        tl.store(output_pointers, tl.max(tl.reshape(lower, (BLOCK_TOKENS, BLOCK_LATENTS // 32, 32)), 2), in_bounds)
    else:
        upper = estimates + x_error[:, None] * w_norm[None, :] + x_norm[:, None] * w_error[None, :]
        is_candidate = upper > tl.load(floor + j)[None, :]
        if kth_bounds is not None:
            is_candidate &= upper >= tl.load(kth_bounds + i)[:, None]
        bits = tl.where(is_candidate, (1 << (tl.arange(0, BLOCK_LATENTS) % 32))[None, :], 0)
        tl.store(output_pointers, tl.sum(tl.reshape(bits, (BLOCK_TOKENS, BLOCK_LATENTS // 32, 32)), 2), in_bounds)


@triton.jit
def _count_bits(bits: T) -> T:
    """The interpreter has no popcount, and the compiler recognizes this pattern as one."""
    bits = bits.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def count_candidates(bitmask: T, counts: T, word_count: T, BLOCK_WORDS: tl.constexpr) -> None:
    """`counts` [n + 1] gets 0 and then each token's number of set bits."""
    row = tl.program_id(0)
    words = tl.arange(0, BLOCK_WORDS)
    bits = tl.load(bitmask + row.to(tl.int64) * word_count + words, words < word_count, 0)
    tl.store(counts + row + 1, tl.sum(_count_bits(bits), 0))
    if row == 0:
        tl.store(counts, 0)


@triton.jit
def expand_bitmask(
    bitmask: T, cumulative_counts: T, offsets: T, rows: T, latents: T, word_count: T, capacity: T,
    BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """List each token's candidates. `offsets` gets `cumulative_counts`, clamped to `capacity`."""
    row = tl.program_id(0)
    words = tl.arange(0, BLOCK_WORDS)
    boundaries = row + tl.arange(0, 2)
    tl.store(offsets + boundaries, tl.minimum(tl.load(cumulative_counts + boundaries), capacity).to(tl.int32))
    bits = tl.load(bitmask + row.to(tl.int64) * word_count + words, words < word_count, 0)
    bit_counts = _count_bits(bits)
    pair_indexes = tl.load(cumulative_counts + row) + tl.cumsum(bit_counts, 0) - bit_counts
    remaining = tl.max(bit_counts, 0)
    while remaining > 0:
        lowest_bit = bits & -bits
        mask = (bits != 0) & (pair_indexes < capacity)
        tl.store(rows + pair_indexes, row, mask)
        tl.store(latents + pair_indexes, 32 * words + _count_bits(lowest_bit - 1), mask)
        bits ^= lowest_bit
        pair_indexes += 1
        remaining -= 1
