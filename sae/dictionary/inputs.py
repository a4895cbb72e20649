"""Conversion of a caller's tensors and arrays to the form that a dictionary computes with."""

import numpy as np
import torch
from torch import Tensor

from sae.errors import InputError


def convert_to_tensor(values: Tensor | np.ndarray, description: str) -> Tensor:
    """A tensor, or a numeric array of any dtype, byte order and layout as a CPU tensor."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"expected {description} as a tensor or a numeric array, got dtype {array.dtype}")
    dtype = np.float32 if array.itemsize <= 4 else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))


def convert_vectors(values: Tensor | np.ndarray, size: int, description: str, weight: Tensor) -> Tensor:
    """`values` [..., size] on the device of `weight`, in its dtype or in fp32 if that has more precision."""
    values = convert_to_tensor(values, description)
    if values.ndim == 0 or values.shape[-1] != size:
        actual_size = values.shape[-1] if values.ndim else "a scalar"
        raise InputError(f"expected {description} of size {size}, got {actual_size}")
    return clone_inference_tensor(values.to(weight.device, torch.promote_types(weight.dtype, torch.float32)))


def clone_inference_tensor(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was created in inference mode."""
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor
