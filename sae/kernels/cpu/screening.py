"""numba loops that quantize rows to int8, and find the candidate pairs in a tile of quantized products."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from sae.jit import compile_function
from sae.kernels.cpu.fp16 import to_fp32

f32 = np.float32
# No "nnan" or "ninf": padding relies on infinite bounds.
FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
SCALE, NORM, ERROR_BOUND = range(3)


@intrinsic
def _take_maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """`max` in the one form that LLVM vectorizes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=["fast"])

    return types.float32(types.float32, types.float32), generate_code


@compile_function(fastmath=True)
def measure_row(row: NDArray) -> tuple[np.float32, np.float32]:
    """The largest magnitude, and the norm."""
    max_square = f32(0)
    square_sum = f32(0)
    for column in range(len(row)):
        square = to_fp32(row[column]) * to_fp32(row[column])
        max_square = _take_maximum(max_square, square)
        square_sum += square
    return np.sqrt(max_square), np.sqrt(square_sum)


@compile_function(fastmath=True)
def _quantize_row(row: NDArray, factor: np.float32, output: NDArray) -> tuple[np.float32, np.float32, np.float32]:
    """Returns the quantized row's squared norm, how many entries became 0, and their original squared norm."""
    square_sum = f32(0)
    zero_count = f32(0)
    zeroed_square_sum = f32(0)
    for column in range(len(row)):
        entry = to_fp32(row[column])
        value = np.rint(entry * factor)
        output[column] = np.int8(np.int32(value))
        is_zero = f32(value == 0)
        square_sum += value * value
        zero_count += is_zero
        zeroed_square_sum += is_zero * entry * entry
    return square_sum, zero_count, zeroed_square_sum


@compile_function(parallel=True, fastmath=FAST_MATH_FLAGS)
def quantize_rows(
    rows: NDArray, max_entry: float, max_norm: float, error_margin: float, output: NDArray, statistics: NDArray
) -> None:
    """Quantize `rows` [n, d] into int8 `output`. `statistics` [3, n] gets each row's SCALE, NORM and ERROR_BOUND.

    ERROR_BOUND times the norm of another vector bounds the error that quantization adds to their dot product.
    """
    d = rows.shape[1]
    for i in prange(len(rows)):
        row = rows[i]
        quantized = output[i]
        max_magnitude, norm = measure_row(row)
        scale = f32(max(max_magnitude / max_entry, norm / (0.98 * max_norm), 1e-30))
        while True:
            square_sum, zero_count, zeroed_square_sum = _quantize_row(row, f32(1) / scale, quantized)
            if not square_sum > max_norm * max_norm:
                break
            scale *= f32(1.03)
        # Rounding errors are independent and uniform, unless one huge entry rounds most of the others to 0.
        systematic_error = np.sqrt(zeroed_square_sum) if 2 * zero_count > d else 0.0
        statistics[ERROR_BOUND, i] = error_margin * scale / np.sqrt(12.0) + systematic_error
        statistics[SCALE, i] = scale
        statistics[NORM, i] = norm


@compile_function(fastmath=FAST_MATH_FLAGS)
def _bound_kth_largest(values: NDArray, k: int) -> np.float32:
    """A number just below the kth largest of `values`, or 0. Bisection vectorizes, and a partial sort does not."""
    low = f32(0)
    high = f32(0)
    for j in range(len(values)):
        high = _take_maximum(high, values[j])
    for _ in range(24):
        middle = (low + high) / f32(2)
        larger_count = np.int32(0)
        for j in range(len(values)):
            larger_count = np.int32(larger_count + (values[j] > middle))
        if larger_count >= k:
            low = middle
        else:
            high = middle
        if larger_count == k:
            break
    return low * f32(1 - 1e-5)


@compile_function(parallel=True, fastmath=FAST_MATH_FLAGS)
def compute_bitmask(
    products: NDArray,
    input_statistics: NDArray,
    weight_statistics: NDArray,
    bias: NDArray,
    floor: NDArray,
    k: int,
    bitmask: NDArray,
) -> None:
    """Set the bits of `bitmask` where a pair may exceed `floor`, and, if k > 0, may be among its token's k largest.

    The statistics, [3, tile] and [3, m], are those of `quantize_rows`.
    """
    m = len(bias)
    group_count = 128 * max(4, -(-k // 16))
    w_scale = weight_statistics[SCALE]
    w_norm = weight_statistics[NORM]
    w_error = weight_statistics[ERROR_BOUND]
    for i in prange(input_statistics.shape[1]):
        row = products[i]
        is_candidate = np.zeros(64 * bitmask.shape[1], np.uint8)
        scale = input_statistics[SCALE, i]
        norm = input_statistics[NORM, i]
        error = input_statistics[ERROR_BOUND, i]
        kth_bound = f32(0)
        if k:
            # The kth largest of the groups' maxima is a cheap lower bound for the kth largest of all.
            maxima = np.zeros(group_count, f32)
            for start in range(0, m, group_count):
                for group in range(min(group_count, m - start)):
                    u = np.uint64(start + group)  # a signed index would add a wraparound check
                    lower = f32(row[u]) * scale * w_scale[u] + bias[u] - error * w_norm[u] - norm * w_error[u]
                    maxima[group] = _take_maximum(maxima[group], lower)
            kth_bound = _bound_kth_largest(maxima, k)
        for j in range(m):
            upper = f32(row[j]) * scale * w_scale[j] + bias[j] + error * w_norm[j] + norm * w_error[j]
            is_candidate[j] = (upper > floor[j]) & (upper >= kth_bound)
        words = is_candidate.view(np.uint64)
        packed = bitmask[i].view(np.uint8)
        for j in range(len(packed)):
            packed[j] = words[j] * np.uint64(0x0102040810204080) >> np.uint64(56)  # gathers each byte's low bit


@compile_function(parallel=True)
def expand_bitmask(bitmask: NDArray, offsets: NDArray, latents: NDArray) -> None:
    """Write each token's candidate latents to `latents`, starting at its offset."""
    for i in prange(len(bitmask)):
        pair_index = offsets[i]
        for word in range(bitmask.shape[1]):
            bits = bitmask[i, word]
            while bits:
                latents[pair_index] = 64 * word + trailing_zeros(bits)
                bits &= bits - 1
                pair_index += 1
