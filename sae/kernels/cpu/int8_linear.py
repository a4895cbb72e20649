"""A language model's linear layer in int8, with about a quarter of the error of plain rounding.

The inputs are centred, each column is balanced against its weights, and every 64 columns are rotated by a Hadamard
matrix, which spreads outliers evenly. The weights absorb the inverse of all three. oneDNN computes the product.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from sae.jit import compile_function
from sae.kernels.cpu.products import select_fastest_method
from sae.kernels.cpu.screening import measure_row

f32 = np.float32
ROTATION_SIZE = 64
ZERO_POINT = 128  # oneDNN's inputs are unsigned
ROWS_PER_JOB = 16
MIN_DEVIATION_RATIO = 0.2  # to the median varying column; one that is constant in a sample may vary elsewhere


class Int8Linear:
    """x @ weight.T + bias on the CPU, without gradients, optionally followed by GELU."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sample_inputs: Tensor, apply_gelu: bool = False):
        """`weight` is [out, in], and `sample_inputs` [n, in] are typical inputs. All are fp32."""
        weight = weight.detach().contiguous()
        mean = sample_inputs.mean(0)
        deviations = sample_inputs.std(0)
        median_deviation = deviations[deviations > 0].median().nan_to_num(1.0)  # most of a ReLU's outputs may be 0
        deviations.clamp_min_(MIN_DEVIATION_RATIO * median_deviation)
        balance = (deviations / torch.einsum("oi,oi->i", weight, weight).sqrt().clamp_min(1e-12)).sqrt()
        self._mean = mean.numpy()
        self._factors = balance.reciprocal().numpy()
        self._bias = (weight @ mean if bias is None else torch.addmv(bias.detach(), weight, mean)).numpy()
        self._apply_gelu = apply_gelu
        # Without VNNI, oneDNN adds pairs of products in 16 bits, which 8-bit weights would overflow.
        max_entry = 127 if select_fastest_method() in ("vnni", "amx") else 63
        factors = (balance / ROTATION_SIZE).numpy()
        quantized, self._weight_scales = _quantize_rows(weight, np.zeros_like(factors), factors, max_entry, 0)
        self._weight = torch.ops.onednn.qlinear_prepack(quantized.view(torch.int8), [1024, quantized.shape[1]])
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.long, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        """[..., in] to [..., out], in fp32."""
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        quantized, scales = _quantize_rows(rows, self._mean, self._factors, 127, ZERO_POINT)
        weight = self._weight, self._weight_scales, self._weight_zero_points
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, ZERO_POINT, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        _rescale_outputs(outputs.numpy(), scales.numpy(), self._bias, self._apply_gelu)
        return outputs.view(*x.shape[:-1], -1)


def _quantize_rows(rows: Tensor, mean: NDArray, factors: NDArray, max_entry: int, offset: int) -> tuple[Tensor, Tensor]:
    """The rotated (rows - mean) * factors as bytes [n, padded columns], plus `offset`, and each row's scale [n]."""
    padded_size = -(-rows.shape[1] // ROTATION_SIZE) * ROTATION_SIZE
    quantized = rows.new_empty(len(rows), padded_size, dtype=torch.uint8)
    scales = rows.new_empty(len(rows))
    _rotate_and_quantize(rows.numpy(), mean, factors, max_entry, offset, quantized.numpy(), scales.numpy())
    return quantized, scales


@intrinsic
def _rotate_block(typing_context: Any, address: Any) -> Any:
    """An unnormalized Walsh-Hadamard transform of the ROTATION_SIZE floats at `address`, in registers."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_type = ir.VectorType(ir.FloatType(), ROTATION_SIZE)
        index_type = ir.VectorType(ir.IntType(32), ROTATION_SIZE)
        pointer = builder.inttoptr(args[0], vector_type.as_pointer())
        vector = builder.load(pointer, align=4, typ=vector_type)
        lanes = range(ROTATION_SIZE)
        for stride in (1 << bit for bit in range(ROTATION_SIZE.bit_length() - 1)):
            partners = builder.shuffle_vector(vector, vector, index_type([lane ^ stride for lane in lanes]))
            signs = vector_type([-1.0 if lane & stride else 1.0 for lane in lanes])
            vector = builder.fadd(builder.fmul(vector, signs, flags=["contract"]), partners, flags=["contract"])
        builder.store(vector, pointer, align=4)

    return types.void(types.int64), generate_code


@compile_function(fastmath=True)
def _rotate_and_quantize_row(
    row: NDArray, mean: NDArray, factors: NDArray, max_entry: int, offset: int, buffer: NDArray, output: NDArray
) -> np.float32:
    for column in range(len(row)):
        buffer[column] = (row[column] - mean[column]) * factors[column]
    buffer[len(row) :] = 0
    for start in range(0, len(buffer), ROTATION_SIZE):
        _rotate_block(np.int64(buffer.ctypes.data) + 4 * start)
    scale = max(measure_row(buffer)[0] / f32(max_entry), f32(1e-30))
    factor = f32(1) / scale
    shift = f32(256.5 + offset)  # positive, so that truncation rounds to nearest; the byte drops the 256
    for column in range(len(buffer)):
        output[column] = np.uint8(np.int32(buffer[column] * factor + shift))
    return scale


@compile_function(parallel=True)
def _rotate_and_quantize(
    rows: NDArray, mean: NDArray, factors: NDArray, max_entry: int, offset: int, output: NDArray, scales: NDArray
) -> None:
    for job in prange(-(-len(rows) // ROWS_PER_JOB)):
        buffer = np.empty(output.shape[1], f32)
        for i in range(job * ROWS_PER_JOB, min(len(rows), (job + 1) * ROWS_PER_JOB)):
            scales[i] = _rotate_and_quantize_row(rows[i], mean, factors, max_entry, offset, buffer, output[i])


@compile_function(fastmath=True, error_model="numpy")
def _rescale_row(row: NDArray, scale: np.float32, bias: NDArray, apply_gelu: bool) -> None:
    if not apply_gelu:
        for column in range(len(row)):
            row[column] = row[column] * scale + bias[column]
        return
    for column in range(len(row)):
        x = row[column] * scale + bias[column]
        # GELU's tanh form, with Lambert's continued fraction for tanh, which reaches 1 at 4.97.
        u = min(max(x * (f32(0.7978845608) + f32(0.0356774081) * x * x), f32(-4.97)), f32(4.97))
        square = u * u
        numerator = u * (f32(135135) + square * (f32(17325) + square * (f32(378) + square)))
        denominator = f32(135135) + square * (f32(62370) + square * (f32(3150) + square * f32(28)))
        row[column] = f32(0.5) * x * (f32(1) + numerator / denominator)


@compile_function(parallel=True)
def _rescale_outputs(outputs: NDArray, scales: NDArray, bias: NDArray, apply_gelu: bool) -> None:
    for i in prange(len(outputs)):
        _rescale_row(outputs[i], scales[i], bias, apply_gelu)
