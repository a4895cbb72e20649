"""16-bit floats for numba, which has none on CPUs: arrays hold the bits of fp16 as int16, and of bf16 as uint16."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

_BIT_DTYPES = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}


def convert_to_array(tensor: Tensor) -> NDArray:
    return tensor.view(_BIT_DTYPES.get(tensor.dtype, tensor.dtype)).numpy()


@intrinsic
def to_fp32(typing_context: Any, value: Any) -> Any:
    """Convert an element of an array from `convert_to_array`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        if value == types.uint16:
            bits = builder.zext(args[0], ir.IntType(32))
            return builder.bitcast(builder.shl(bits, bits.type(16)), ir.FloatType())
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(value), generate_code


@intrinsic
def to_element(typing_context: Any, value: Any, array: Any) -> Any:
    """Round an fp32 value to an element of `array`, which is from `convert_to_array`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        if array.dtype == types.uint16:
            bits = builder.bitcast(args[0], ir.IntType(32))
            return builder.trunc(builder.lshr(builder.add(bits, bits.type(0x8000)), bits.type(16)), ir.IntType(16))
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return array.dtype(types.float32, array), generate_code
