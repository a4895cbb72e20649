"""Replacing a hook point's output by its reconstruction, with gradients on the codes."""

from dataclasses import replace

import torch
from torch import Tensor

from sae.analysis.steering.blocks import ContextWarning, InterventionBlock
from sae.analysis.steering.clamping import has_open_clamps
from sae.dictionary.codes import Codes
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall, InterventionHandle
from sae.models.language_model import LanguageModel


class Splice:
    """What `Scope.splice_reconstruction` yields. It stays readable after its block has closed."""

    def __init__(self, sae: SAE, keep_error: bool):
        self._sae = sae
        self._keep_error = keep_error
        self._context_warning = ContextWarning()
        self._codes: Tensor | tuple[Codes, Tensor] | None = None  # dense, or sparse with the mask of their rows

    @property
    def codes(self) -> Tensor:
        """The codes of the latest forward pass, [batch, positions, width].

        They are zero at the first position, on special tokens and on padding. After a backward pass,
        `codes.grad` has the same shape, and covers the inactive features too.

        Raises:
            InputError: If the model has not run inside the block.
        """
        if self._codes is None:
            raise InputError("there are no codes yet: call the model inside the `splice_reconstruction` block")
        if isinstance(self._codes, tuple):
            self._codes = _scatter_codes(*self._codes)
        return self._codes

    def _edit_outputs(self, call: HookCall) -> Tensor:
        mask = call.content_mask
        self._context_warning.check_positions(self._sae, call, mask)
        inputs = call.inputs[mask]
        outputs = call.outputs
        if self._keep_error:
            # Upstream, the gradients through the reconstruction and through the error sum to the model's own. So the
            # outputs pass that one on, and the codes are a leaf.
            with torch.no_grad():
                codes = self._sae.encode(inputs)
        else:
            codes = self._sae.encode(inputs)
            reconstruction = self._sae.decode(replace(codes, values=codes.values.detach()))
            outputs = outputs.index_put((mask,), reconstruction.to(outputs.dtype))
        if not torch.is_grad_enabled():
            self._codes = (codes, mask)
            return outputs

        dense_codes = _scatter_codes(codes, mask)
        self._codes = dense_codes.requires_grad_()  # also if the model and the dictionary are frozen
        self._codes.retain_grad()
        # An exact zero, whose gradient reaches every code. The sparse product would skip the inactive ones.
        zeros = (dense_codes - dense_codes.detach()) @ self._sae.decoder.detach().to(dense_codes.dtype)
        return outputs + zeros * mask[..., None] * self._sae.compute_output_scale(call.inputs.detach())


def _scatter_codes(codes: Codes, mask: Tensor) -> Tensor:
    """[B, T, width], from the codes of the tokens where `mask` [B, T] is true."""
    sequence_indexes, columns = mask.nonzero()[codes.rows].T
    dense_codes = codes.values.new_zeros(*mask.shape, codes.width)
    return dense_codes.index_put_((sequence_indexes, columns, codes.latents.long()), codes.values)


def splice_reconstruction(model: LanguageModel, sae: SAE, keep_error: bool = False) -> InterventionBlock[Splice]:
    """Inside the block, the hook point outputs its reconstruction, plus the error if `keep_error`."""
    hook_point = HookPoint.from_origin(sae.origin)

    def register_splice() -> tuple[InterventionHandle, Splice]:
        if hook_point.site == "transcoder" and not keep_error and has_open_clamps(model, hook_point):
            raise InputError(
                "a transcoder's splice replaces the MLP's output, which would erase the open clamp; "
                "enter the splice before the clamp"
            )
        splice = Splice(sae, keep_error)
        return model.register_intervention(hook_point, splice._edit_outputs), splice

    return InterventionBlock(register_splice)
