"""A dictionary's tensors and settings as a plain value, which the file formats read and write."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sae.dictionary.normalization import Normalization
from sae.dictionary.origin import Origin
from sae.dictionary.parameters import require_finite_weights


@dataclass(frozen=True)
class DictionaryWeights:
    """The arguments of `SAE`'s constructor. Tensors are fp32, have any strides, and do not require grad."""

    encoder: Tensor
    """[width, d_in]"""
    b_enc: Tensor
    decoder: Tensor
    """[width, d_out]"""
    b_dec: Tensor
    threshold: Tensor | None = None
    k: int | None = None
    subtract_b_dec: bool = False
    normalize: Normalization = "none"
    origin: Origin | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.encoder)

    @property
    def d_in(self) -> int:
        return self.encoder.shape[1]

    @property
    def d_out(self) -> int:
        return self.decoder.shape[1]

    def require_finite(self, description: str) -> None:
        """Raise `InputError`, starting with `description`, if a tensor is not finite."""
        tensors = {"W_enc": self.encoder, "b_enc": self.b_enc, "W_dec": self.decoder, "b_dec": self.b_dec}
        require_finite_weights(description, tensors | {"threshold": self.threshold})
