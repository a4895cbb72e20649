"""Validation of a file's tensors, and their conversion to `DictionaryWeights`."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sae.dictionary.formats.validation import DAMAGED_FILE_REMEDY, require_known_names
from sae.dictionary.normalization import Normalization
from sae.dictionary.parameters import require_finite_weights
from sae.dictionary.weights import DictionaryWeights
from sae.errors import InputError

# Other libraries' names for SAELens's tensors.
_TENSOR_ALIASES = {
    "W_enc": ("encoder.weight", "w_enc"),
    "W_dec": ("decoder.weight", "w_dec"),
    "b_enc": ("encoder.bias", "latent_bias"),
    "b_dec": ("bias", "decoder.bias", "decoder_bias", "pre_bias"),
    "b_gate": ("gate_bias",),
    "b_mag": ("mag_bias",),
}
_LINEAR_WEIGHTS = ("encoder.weight", "decoder.weight")
_PER_LATENT_TENSORS = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
}


def read_state_dict(path: Path) -> dict[str, Any]:
    """Read a `torch.save` file without running code from it."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or contains Python objects, which are never loaded; {DAMAGED_FILE_REMEDY}"
        ) from None
    except Exception as error:  # the exception type depends on where the file is truncated
        reason = str(error).partition(". ")[0] or "it is truncated"
        raise InputError(f"{path} is damaged: {reason}; {DAMAGED_FILE_REMEDY}") from None
    if not isinstance(state, dict):
        raise InputError(f"{path} contains no state dict")
    return state


def rename_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` under SAELens's names. The weights of torch's Linear are the transposes of SAELens's."""
    names = {alias: name for name, aliases in _TENSOR_ALIASES.items() for alias in aliases if name not in state}
    renamed = {}
    for key, value in state.items():
        is_transposed = key in _LINEAR_WEIGHTS and getattr(value, "ndim", None) == 2
        renamed[names.get(key, str(key))] = value.T if is_transposed else value
    return renamed


def build_weights(
    path: Path,
    state: Mapping[str, Any],
    architecture: str,
    *,
    fold_decoder_norms: bool = False,
    k: Any = None,
    subtract_b_dec: bool = False,
    normalize: Normalization = "none",
) -> DictionaryWeights:
    """Validate and convert tensors that have SAELens's names and shapes.

    `architecture` is standard, topk, jumprelu or gated; `k` is read only for topk. With `fold_decoder_norms`, each
    latent's pre-activation is multiplied by its decoder row's norm, and that row is normalized.
    """
    tensors = _validate_tensors(path, state, architecture)
    d_in, width = tensors["W_enc"].shape
    d_out = len(tensors["b_dec"])
    if architecture != "topk":
        k = None
    elif type(k) is not int or not 0 < k <= width:
        raise InputError(f"{path}: a TopK dictionary needs an integer k from 1 to its width {width}, got {k!r}")
    if d_in != d_out and subtract_b_dec:
        raise InputError(f"{path}: b_dec has size {d_out}, so it cannot be subtracted from inputs of size {d_in}")
    if architecture == "gated":
        # The gate and the magnitude share a direction, so the gate is a threshold on the magnitude.
        gain = tensors["r_mag"].exp()
        tensors["W_enc"] = tensors["W_enc"] * gain
        tensors["b_enc"] = tensors["b_mag"]
        tensors["threshold"] = (tensors["b_mag"] - gain * tensors["b_gate"]).relu()
    if fold_decoder_norms:
        norms = tensors["W_dec"].norm(dim=1)
        tensors["W_enc"] = tensors["W_enc"] * norms
        tensors["b_enc"] = tensors["b_enc"] * norms
        tensors["W_dec"] = tensors["W_dec"] / torch.where(norms == 0, 1, norms)[:, None]
    if architecture == "gated" or fold_decoder_norms:
        require_finite_weights(f"{path}, after folding its scales into the weights", tensors)
    return DictionaryWeights(
        tensors["W_enc"].T,
        tensors["b_enc"],
        tensors["W_dec"].contiguous(),
        tensors["b_dec"],
        threshold=tensors.get("threshold"),
        k=k,
        subtract_b_dec=subtract_b_dec,
        normalize=normalize,
    )


def _validate_tensors(path: Path, state: Mapping[str, Any], architecture: str) -> dict[str, Tensor]:
    """The architecture's tensors in fp32, with consistent shapes and finite values."""
    names = ["W_enc", "W_dec", "b_dec", *_PER_LATENT_TENSORS[architecture]]
    for name in names:
        if not isinstance(state.get(name), Tensor):
            raise InputError(f"{path} lacks the tensor {name}, which a {architecture} dictionary needs")
    require_known_names(path, "tensor", state, names)
    tensors = {name: state[name].detach().float() for name in names}
    if tensors["W_enc"].ndim != 2 or not tensors["W_enc"].numel():
        raise InputError(f"{path}: the encoder has shape {list(tensors['W_enc'].shape)}, expected a nonempty matrix")
    d_in, width = tensors["W_enc"].shape
    d_out = tensors["b_dec"].numel()
    if "threshold" in tensors and tensors["threshold"].numel() == 1:
        tensors["threshold"] = tensors["threshold"].reshape(1).repeat(width)
    expected_shapes = {"W_enc": [d_in, width], "W_dec": [width, d_out], "b_dec": [d_out]}
    for name, tensor in tensors.items():
        expected_shape = expected_shapes.get(name, [width])
        if list(tensor.shape) != expected_shape:
            raise InputError(f"{path}: {name} has shape {list(tensor.shape)}, expected {expected_shape}")
    require_finite_weights(str(path), tensors)
    return tensors
