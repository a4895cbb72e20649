"""Sparse codes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

NORMALIZATION_ATTRIBUTE = "_sae_normalization"
"""The attribute in which a tensor from `Codes.to_dense` keeps the (scale, shift) that decoding needs."""


@dataclass(frozen=True)
class Codes:
    """The active latents of n tokens, in CSR order: by token, then by latent. Every value is above 0.

    Attributes:
        offsets: [n + 1] int32, the index at which each token's codes start.
        rows: [active] int32, each code's token, as an index into the flattened leading dimensions.
        latents: [active] int32, each code's latent.
        values: [active] fp32 (fp64 from an fp64 dictionary). Gradients flow through them.
        width: The dictionary's number of latents.
        scale: [n, 1], the factor that decoding restores if the dictionary normalizes each token. Default None.
        shift: [n, 1], the mean that decoding restores if the dictionary centers each token. Default None.
        leading_shape: The input's shape without its last dimension. The default, None, means `(n,)`.
    """

    offsets: Tensor
    rows: Tensor
    latents: Tensor
    values: Tensor
    width: int
    scale: Tensor | None = None
    shift: Tensor | None = None
    leading_shape: tuple[int, ...] | None = None

    @property
    def token_count(self) -> int:
        """n, the product of the leading dimensions."""
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense codes, `(..., width)`."""
        leading_shape = (self.token_count,) if self.leading_shape is None else self.leading_shape
        return (*leading_shape, self.width)

    def to_dense(self) -> Tensor:
        """Convert to a dense tensor.

        Returns:
            [..., width], with 0 for inactive latents. Gradients flow back to `values`.
        """
        dense = self.values.new_zeros(self.token_count, self.width)
        dense[self.rows, self.latents] = self.values
        if dense.shape != self.shape:
            dense = dense.view(self.shape)
        if self.scale is not None or self.shift is not None:
            setattr(dense, NORMALIZATION_ATTRIBUTE, (self.scale, self.shift))
        return dense

    if not TYPE_CHECKING:  # type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"Codes has no attribute {name!r}; for a tensor, use .to_dense() or .values")
