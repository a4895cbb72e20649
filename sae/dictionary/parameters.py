"""The storage and the validation of a dictionary's weights, which have SAELens's names and shapes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sae.errors import InputError

PARAMETER_NAMES = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")


def convert_to_parameter(name: str, tensor: Tensor, requires_grad: bool) -> nn.Parameter:
    """A contiguous parameter. A parameter keeps its identity, since optimizers refer to it."""
    with torch.inference_mode(False):
        data = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
        data = data.contiguous()
        if name == "threshold":
            data = data.float()
        if not isinstance(tensor, nn.Parameter):
            return nn.Parameter(data, requires_grad)
        if tensor.is_inference():
            return nn.Parameter(data, tensor.requires_grad)
        tensor.data = data
        return tensor


def require_consistent_shapes(parameters: Mapping[str, Tensor | None]) -> None:
    """Raise `InputError` unless the shapes agree. The kernels do not check their indexes."""
    shapes = {name: tuple(tensor.shape) for name, tensor in parameters.items() if tensor is not None}
    if len(shapes["W_enc"]) == 2 and len(shapes["b_dec"]) == 1:
        width = shapes["W_enc"][1]
        has_valid_vectors = shapes["b_enc"] == shapes.get("threshold", (width,)) == (width,)
        if has_valid_vectors and shapes["W_dec"] == (width, *shapes["b_dec"]):
            return
    names = {"W_enc": "encoder", "W_dec": "decoder"}
    shapes["W_enc"] = shapes["W_enc"][::-1]
    actual_shapes = ", ".join(f"{names.get(name, name)} {list(shape)}" for name, shape in shapes.items())
    raise InputError(
        "expected encoder (W_enc.T) [width, d_in], b_enc and threshold [width], decoder (W_dec) [width, d_out] "
        f"and b_dec [d_out], got {actual_shapes}"
    )


def has_finite_norm(tensor: Tensor) -> bool:
    """False for NaN and infinite values, and for values so large that a norm or a product with them overflows."""
    values = tensor.detach()
    values = (values.T if values.ndim == 2 and not values.is_contiguous() else values).reshape(-1)  # avoids a copy
    return math.isfinite(values.dot(values))


def require_finite_weights(description: str, tensors: Mapping[str, Tensor | None]) -> None:
    """Raise `InputError`, starting with `description`, if a tensor would give non-finite codes or outputs."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        # An infinite threshold is valid: it disables a latent.
        is_valid = not tensor.isnan().any() if name == "threshold" else has_finite_norm(tensor)
        if not is_valid:
            raise InputError(f"{description}: {name} contains NaN or infinite values, or its norm overflows fp32")
