"""The codes by the dense formula, for a few tokens or a few latents."""

from typing import NamedTuple

import torch
from torch import Tensor

from sae.dictionary.parameters import has_finite_norm
from sae.errors import InputError

DENSE_CHUNK_ELEMENTS = 1 << 24
NON_FINITE_ENCODER_MESSAGE = "W_enc or b_enc contains NaN or infinite values, or its norm overflows fp32"


class Encoder(NamedTuple):
    """The weights and the selection rule that map normalized inputs to codes."""

    weight: Tensor
    """[d_in, width]"""
    bias: Tensor
    threshold: Tensor | None
    k: int | None

    @property
    def is_top_k(self) -> bool:
        """Whether a code depends on the other latents."""
        return self.k is not None and self.k < len(self.bias)

    def needs_gradient(self, inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (inputs, self.weight, self.bias))

    def compute_codes(self, inputs: Tensor) -> Tensor:
        """[..., width]: the dense codes of `inputs` [..., d_in]."""
        pre_activations = torch.nn.functional.linear(inputs, self.weight.to(inputs.dtype).T, self.bias.to(inputs.dtype))
        codes = pre_activations.relu()
        if self.threshold is not None:
            codes = codes * (codes > self.threshold)
        if self.k is None or not self.is_top_k:
            return codes
        largest = codes.topk(self.k, sorted=False)
        return torch.zeros_like(codes).scatter_(-1, largest.indices, largest.values)

    def select_active_pairs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, latents and values of the codes of finite `inputs` [n, d_in]."""
        codes = self.compute_codes(inputs)
        rows, latents = codes.nonzero().int().T.contiguous()
        values = codes[rows, latents]
        if not has_finite_norm(values):
            raise InputError(NON_FINITE_ENCODER_MESSAGE)
        return rows, latents, values

    def compute_latent_codes(self, inputs: Tensor, latent_ids: Tensor) -> Tensor:
        """[..., count]: the columns `latent_ids` [count] of the dense codes."""
        if not self.is_top_k:
            return self._select_independent_latents(latent_ids).compute_codes(inputs)
        with torch.no_grad():
            chunks = inputs.reshape(-1, len(self.weight)).split(max(1, DENSE_CHUNK_ELEMENTS // len(self.bias)))
            codes = torch.cat([self.compute_codes(chunk)[:, latent_ids] for chunk in chunks])
            codes = codes.view(*inputs.shape[:-1], len(latent_ids))
        if self.needs_gradient(inputs):
            return self._select_independent_latents(latent_ids).compute_codes(inputs) * (codes > 0)
        return codes

    def _select_independent_latents(self, latent_ids: Tensor) -> "Encoder":
        """The encoder of these latents, without TopK."""
        threshold = None if self.threshold is None else self.threshold[latent_ids]
        return Encoder(self.weight[:, latent_ids], self.bias[latent_ids], threshold, None)
