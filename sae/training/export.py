"""Folding the scaling into the trained weights, so that the dictionary applies to raw activations."""

from typing import Any

import torch
from torch import Tensor

from sae.training.rules import Rule
from sae.training.scaling import Scaling


def fold_scaling(weights: dict[str, Tensor], scaling: Scaling, rule: Rule) -> dict[str, Any]:
    """The arguments of `SAE`, from the whole dictionary's `weights` on the CPU. They share no memory with those."""
    d = rule.plan.d
    is_transcoder = len(scaling.mean) > d
    target_scale = scaling.scale[-d:]
    code_scale = target_scale.max()  # that of every dimension without an extreme variance
    encoder = weights["encoder"] * (scaling.scale[:d] / code_scale)
    b_enc = weights["b_enc"] / code_scale
    decoder = weights["decoder"] * (code_scale / target_scale)
    selection = rule.export_selection(weights["threshold"])
    if "threshold" in selection:
        selection["threshold"] = selection["threshold"] / code_scale

    # Rescaling a latent would change its rank in TopK, so that decoder keeps its norms.
    if (target_scale != code_scale).any() and rule.k is None:
        norms = decoder.norm(dim=1)
        decoder /= norms[:, None]
        encoder *= norms[:, None]
        b_enc *= norms
        if "threshold" in selection:
            selection["threshold"] *= norms

    if outliers := scaling.outliers:
        encoder.addmm_(encoder @ outliers.directions.T, outliers.duals, alpha=-1)
        encoder = torch.cat([encoder, outliers.encoder])
        b_enc = torch.cat([b_enc, outliers.b_enc])
        decoder = torch.cat([decoder, outliers.decoder])
        if "threshold" in selection:
            selection["threshold"] = torch.cat([selection["threshold"], torch.zeros_like(outliers.b_enc)])

    centered_b_dec = weights["b_dec"] / target_scale
    # Subtracting b_dec keeps an autoencoder's input near 0, where the rounding error is smallest.
    input_shift = -scaling.mean[:d] if is_transcoder else centered_b_dec
    return selection | {
        "encoder": encoder,
        "b_enc": b_enc + encoder @ input_shift,
        "decoder": decoder,
        "b_dec": centered_b_dec + scaling.mean[-d:],
        "subtract_b_dec": not is_transcoder,
    }
