"""The kernels' arguments and results. In shapes, n counts tokens, m latents, and d the values in a row."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class DictionaryShape(NamedTuple):
    """What a compiled kernel is specialized for."""

    width: int
    d: int
    k: int | None = None


class Pairs(NamedTuple):
    """(token, latent) pairs, ordered by token and then by latent. Entries past `offsets[-1]` are padding."""

    offsets: Tensor
    """[n + 1] int32: the index of each token's first pair."""
    rows: Tensor
    """[pairs] int32"""
    latents: Tensor
    """[pairs] int32"""
    pre_activations: Tensor
    """[pairs]; 0 for padding and for candidates whose exact value does not exceed the floor."""
    candidate_count: Tensor
    """Scalar. Where it exceeds the requested capacity, pairs are missing and the result is invalid."""

    def get_valid_mask(self) -> Tensor:
        """[pairs] bool: false for padding."""
        return torch.arange(len(self.rows), dtype=torch.int32, device=self.rows.device) < self.offsets[-1]


class LatentGroups(NamedTuple):
    """The pairs with a positive pre-activation, ordered by latent and then by token."""

    offsets: Tensor
    """[m + 1] int32: the index in `order` of each latent's first pair."""
    order: Tensor
    """Indexes into the `Pairs`."""
    latents: Tensor | None = None
    """The latent of each entry of `order`, for the kernels that need it."""


class AdamSettings(NamedTuple):
    step_size: Tensor
    """Includes the bias corrections. A scalar on the device, so that a CUDA graph reads its current value."""
    halted: Tensor
    """A boolean scalar. While it is set, an update changes nothing."""
    beta1: float
    beta2: float
    epsilon: float


@dataclass
class WeightMatrix:
    """An [m, d] fp32 weight with one row per latent, and its Adam moments during training."""

    weight: Tensor
    first_moment: Tensor | None = None
    """[m, d], in the kernels' `moment_dtype`."""
    second_moment: Tensor | None = None
    """[m] fp32: one per row, the mean square of the gradient times `column_factors`."""
    column_factors: Tensor | None = None
    """[d] fp32: the columns' part of the factored second moment, as an inverse square root."""
    copies: dict[str, Any] = field(default_factory=dict)
    """The kernels' low-precision copies, which they refresh after their own updates."""

    @property
    def adam_state(self) -> tuple[Tensor, Tensor, Tensor]:
        assert self.first_moment is not None and self.second_moment is not None and self.column_factors is not None
        return self.first_moment, self.second_moment, self.column_factors
