"""Per-token normalization of a dictionary's input, and its inverse on the output."""

from typing import Literal

from torch import Tensor

Normalization = Literal["none", "center", "layer_norm", "constant_norm_rescale"]
LAYER_NORM_EPSILON = 1e-5


def normalize_tokens(x: Tensor, normalization: Normalization) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The normalized x [..., d], then the scale and the shift, each [..., 1] or None, that invert it."""
    scale = None
    shift = None
    if normalization in ("center", "layer_norm"):
        shift = x.mean(-1, keepdim=True)
        x = x - shift
    if normalization == "layer_norm":
        scale = x.norm(dim=-1, keepdim=True) / (x.shape[-1] - 1) ** 0.5
        x = x / (scale + LAYER_NORM_EPSILON)
    elif normalization == "constant_norm_rescale":
        scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        scale = scale.masked_fill(scale == 0, 1)  # as in SAELens, a zero vector is not scaled
        x = x / scale
    return x, scale, shift


def denormalize_tokens(output: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Apply the scale and the shift from `normalize_tokens` to `output` [..., d]."""
    if scale is not None:
        output = output * scale
    if shift is not None:
        output = output + shift
    return output
