"""An int8 product for x86 CPUs that compares each result with its floor while it is still in a register.

With VNNI, one instruction multiplies 64 bytes and adds them in 32 bits. Without it, `vpmaddubsw` computes 32
products, and libraries widen its 16-bit results before adding them, which halves its throughput. Here they are added
in 16 bits with wraparound: a sum is then correct modulo 2^16, and so exact if it fits in 16 bits, which
Cauchy-Schwarz guarantees for rows whose norm is at most 181.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from sae.jit import compile_function

PANEL_WIDTH = 32  # latents: two vectors of 16 sums
PANELS_PER_JOB = 16  # their bitmask fills one cache line per token
TOKENS_PER_JOB = 384  # few enough to stay in the L2 cache


class RegisterLayout(NamedTuple):
    lane_type: type[np.signedinteger]
    """Holds one sum, and also the bytes that one instruction multiplies for it."""
    block_rows: int
    """Tokens per block: as many as leave registers for the two weight vectors and the input."""
    input_shift: int
    """Both instructions need one unsigned operand."""
    max_entry: float
    max_norm: float


LAYOUTS = {
    # Two products of 63 and 63 + 64 stay below 2^15, where vpmaddubsw saturates.
    "avx2": RegisterLayout(np.int16, 6, 64, 63.0, 181.0),
    "vnni": RegisterLayout(np.int32, 12, 128, 127.0, 1e9),
}


@intrinsic
def _multiply_block(
    typing_context: Any,
    panels: Any,
    block_address: Any,
    panel_address: Any,
    corrections_address: Any,
    step_count: Any,
    bound_addresses: Any,
    output_address: Any,
    output_stride: Any,
) -> Any:
    """The product of one block of tokens and one panel. The dtype of `panels` selects the instruction.

    The output gets the sums, or, if `bound_addresses` points to the tokens' statistics and the latents' bounds b,
    one bit each: scale * sum + error_bound * b[0] + norm * b[1] > b[2].
    """
    lane_bits = panels.dtype.bitwidth
    is_fused = bound_addresses != types.none
    block_rows = LAYOUTS["vnni" if lane_bits == 32 else "avx2"].block_rows
    vector_bytes = 2 * lane_bits
    i32 = ir.IntType(32)
    i64 = ir.IntType(64)
    f32 = ir.FloatType()
    sum_vector = ir.VectorType(ir.IntType(lane_bits), 16)
    float_vector = ir.VectorType(f32, 16)
    byte_vector = ir.VectorType(ir.IntType(8), vector_bytes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, block_address, panel_address, corrections_address, step_count, bound_addresses, output_address, stride = args

        def get_pointer(address: Any, offset: int, value_type: Any) -> Any:
            return builder.inttoptr(builder.add(address, i64(offset)), value_type.as_pointer())

        def load_value(address: Any, offset: int, value_type: Any) -> Any:
            return builder.load(get_pointer(address, offset, value_type), align=1, typ=value_type)

        def broadcast_value(value: Any, lane_count: int) -> Any:
            vector = builder.insert_element(ir.VectorType(value.type, lane_count)(ir.Undefined), value, i32(0))
            return builder.shuffle_vector(vector, vector, ir.VectorType(i32, lane_count)([0] * lane_count))

        def call_intrinsic(name: str, result_type: Any, *values: Any) -> Any:
            function_type = ir.FunctionType(result_type, [value.type for value in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)

        def add_products(total: Any, inputs: Any, weights: Any) -> Any:
            if lane_bits == 32:
                return call_intrinsic("llvm.x86.avx512.vpdpbusd.512", sum_vector, total, inputs, weights)
            operands = builder.bitcast(inputs, byte_vector), builder.bitcast(weights, byte_vector)
            return builder.add(total, call_intrinsic("llvm.x86.avx2.pmadd.ub.sw", sum_vector, *operands))

        def compare_with_bounds(sums: Any, row: int, half: int) -> Any:
            token_address, latent_address = (builder.extract_value(bound_addresses, index) for index in (0, 1))
            scale, norm, error_bound = (
                broadcast_value(load_value(token_address, 4 * (3 * row + index), f32), 16) for index in range(3)
            )
            bounds = [
                load_value(latent_address, 4 * (PANEL_WIDTH * index + 16 * half), float_vector) for index in range(3)
            ]
            upper = builder.fmul(builder.sitofp(sums, float_vector), scale)
            upper = call_intrinsic("llvm.fmuladd.v16f32", float_vector, error_bound, bounds[0], upper)
            upper = call_intrinsic("llvm.fmuladd.v16f32", float_vector, norm, bounds[1], upper)
            return builder.bitcast(builder.fcmp_ordered(">", upper, bounds[2]), ir.IntType(16))

        corrections = [load_value(corrections_address, vector_bytes * half, sum_vector) for half in (0, 1)]
        totals = [[cgutils.alloca_once_value(builder, value) for value in corrections] for _ in range(block_rows)]
        with cgutils.for_range(builder, step_count) as loop:
            weights_address = builder.add(panel_address, builder.mul(loop.index, i64(2 * vector_bytes)))
            inputs_address = builder.add(block_address, builder.mul(loop.index, i64(4 * block_rows)))
            weights = [load_value(weights_address, vector_bytes * half, sum_vector) for half in (0, 1)]
            for row in range(block_rows):
                inputs = broadcast_value(load_value(inputs_address, 4 * row, i32), lane_bits // 2)
                for total, weight in zip(totals[row], weights, strict=True):
                    builder.store(add_products(builder.load(total), inputs, weight), total)
        result_bytes = 2 if is_fused else vector_bytes
        for row, half in np.ndindex(block_rows, 2):
            sums = builder.load(totals[row][half])
            result = compare_with_bounds(sums, row, half) if is_fused else sums
            row_address = builder.add(output_address, builder.mul(stride, i64(row)))
            builder.store(result, get_pointer(row_address, result_bytes * half, result.type), align=1)

    return types.void(panels, *[types.int64] * 4, bound_addresses, types.int64, types.int64), generate_code


@compile_function(parallel=True)
def pack_weights(weights: NDArray, input_shift: int, panels: NDArray, corrections: NDArray) -> None:
    """Lay out int8 `weights` [m, d] as `panels` [m / PANEL_WIDTH, steps, PANEL_WIDTH] of lanes; m and d are padded."""
    lanes = weights.view(panels.dtype)
    for panel in prange(len(panels)):
        for column in range(PANEL_WIDTH):
            latent = panel * PANEL_WIDTH + column
            total = np.int32(0)
            for i in range(weights.shape[1]):
                total = np.int32(total + weights[latent, i])
            corrections[latent] = -input_shift * total
            for step in range(lanes.shape[1]):
                panels[panel, step, column] = lanes[latent, step]


@compile_function(parallel=True)
def pack_inputs(x: NDArray, input_shift: int, blocks: NDArray) -> None:
    """Lay out int8 `x` [n, d] as int32 `blocks` [n / block_rows, steps, block_rows], shifted to be unsigned."""
    _, step_count, block_rows = blocks.shape
    for block in prange(-(-len(x) // block_rows)):
        shifted = np.empty(x.shape[1], np.uint8)
        as_uint16 = shifted.view(np.uint16)
        as_int32 = shifted.view(np.int32)
        for row in range(min(block_rows, len(x) - block * block_rows)):
            for i in range(len(shifted)):
                shifted[i] = x[block * block_rows + row, i] + input_shift
            # Two bytes are stored twice, because a 32-bit broadcast is a plain load and a 16-bit one is not.
            for step in range(step_count):
                blocks[block, step, row] = as_int32[step] if step_count == len(as_int32) else as_uint16[step] * 0x10001


@compile_function(parallel=True)
def multiply_blocks(
    blocks: NDArray,
    panels: NDArray,
    corrections: NDArray,
    token_statistics: NDArray | None,
    latent_bounds: NDArray,
    output: NDArray,
) -> None:
    """Fill `output` with the products, or with their bitmask, given statistics [n, 3] and bounds [panels, 3, 32]."""
    block_count, step_count, block_rows = blocks.shape
    blocks_per_job = TOKENS_PER_JOB // block_rows
    group_count = -(-len(panels) // PANELS_PER_JOB)
    stride = output.strides[0]
    for job in prange(-(-block_count // blocks_per_job) * group_count):
        first_block = job // group_count * blocks_per_job
        first_panel = job % group_count * PANELS_PER_JOB
        for panel in range(first_panel, min(first_panel + PANELS_PER_JOB, len(panels))):
            weights = panels[panel].ctypes.data
            initial_sums = corrections[panel * PANEL_WIDTH :].ctypes.data
            for block in range(first_block, min(first_block + blocks_per_job, block_count)):
                inputs = blocks[block].ctypes.data
                row_address = output[block * block_rows].ctypes.data
                if token_statistics is None:
                    destination = row_address + panel * PANEL_WIDTH * output.itemsize
                    _multiply_block(panels, inputs, weights, initial_sums, step_count, None, destination, stride)
                else:
                    token_address = np.int64(token_statistics[block * block_rows].ctypes.data)
                    bounds = token_address, np.int64(latent_bounds[panel].ctypes.data)
                    destination = row_address + panel * PANEL_WIDTH // 8
                    _multiply_block(panels, inputs, weights, initial_sums, step_count, bounds, destination, stride)
