"""The format of the dictionary_learning library."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from sae.dictionary.formats.names import convert_label_to_hook, resolve_model_alias
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import build_weights, rename_tensors
from sae.dictionary.formats.validation import get_setting, read_optional_config
from sae.dictionary.weights import DictionaryWeights
from sae.errors import InputError, require_positive

# By class name: the inference architecture, and whether b_dec is subtracted from the input.
_CLASS_SETTINGS = {
    "AutoEncoder": ("standard", True),
    "AutoEncoderNew": ("standard", False),
    "GatedAutoEncoder": ("gated", True),
    "JumpReluAutoEncoder": ("jumprelu", False),
    "AutoEncoderTopK": ("topk", True),
    "BatchTopKSAE": ("jumprelu", True),
    "MatryoshkaBatchTopKSAE": ("jumprelu", True),
}
# The first of these tensors that a file contains identifies its class.
_CLASS_BY_TENSOR = {
    "bias": "AutoEncoder",
    "decoder.bias": "AutoEncoderNew",
    "gate_bias": "GatedAutoEncoder",
    "group_sizes": "MatryoshkaBatchTopKSAE",
    "W_enc": "JumpReluAutoEncoder",
}


def read_dictionary_learning(weights_path: Path, state: dict[str, Any]) -> PublishedDictionary:
    run_directory = weights_path.parent
    if run_directory.name == "checkpoints":
        run_directory = run_directory.parent
    config_path = run_directory / "config.json"
    config = read_optional_config(config_path)
    trainer_config = get_setting(config_path, config, "trainer", dict, {})
    buffer_config = get_setting(config_path, config, "buffer", dict, {})

    weights = _convert_state(weights_path, state, config_path, trainer_config)
    model = get_setting(config_path, trainer_config, "lm_name", str)
    layer = trainer_config.get("layer")
    published = PublishedDictionary(
        "dictionary_learning",
        weights,
        model=model and resolve_model_alias(model),
        layer=layer if type(layer) is int else None,
        context=get_setting(config_path, buffer_config, "ctx_len", int),
    )
    module_name = trainer_config.get("submodule_name")
    pattern = r"(resid_(?:post|out|pre)|mlp_out|attn_out)_layer_?(\d+)"
    if matches := re.findall(pattern, f"{weights_path} {module_name}"):
        published.set_input_hook(convert_label_to_hook(*matches[-1]))
    if buffer_config.get("io", "out") != "out":
        published.set_input_hook(f"{module_name or 'a module'} with io={buffer_config['io']}")
    return published


def _convert_state(
    weights_path: Path, state: dict[str, Any], config_path: Path, trainer_config: dict[str, Any]
) -> DictionaryWeights:
    norm_factor = 1.0
    if isinstance(state.get("ae"), dict):  # a checkpoint of an unfinished run, whose scaling is not yet folded in
        norm_factor = get_setting(weights_path, state, "norm_factor", float, 1.0)
        require_positive(norm_factor=norm_factor)
        state = state["ae"]
    if not state.keys() & {"encoder.weight", "W_enc"}:
        raise InputError(f"{weights_path} contains no dictionary in dictionary_learning's or OpenAI's format")
    configured_class = get_setting(config_path, trainer_config, "dict_class", tuple(_CLASS_SETTINGS))
    class_name = next((name for key, name in _CLASS_BY_TENSOR.items() if key in state), configured_class)
    if class_name is None:
        raise InputError(f"{weights_path} may be TopK or BatchTopK: {config_path} must specify trainer.dict_class")
    architecture, subtract_b_dec = _CLASS_SETTINGS[class_name]

    tensors = rename_tensors(state)
    tensors.pop("group_sizes", None)
    k = tensors.pop("k", trainer_config.get("k"))
    if isinstance(k, Tensor) and k.numel() == 1:
        k = k.item()
    threshold = tensors.get("threshold")
    if architecture == "topk":
        tensors.pop("threshold", None)
    elif "BatchTopK" in class_name and isinstance(threshold, Tensor) and (threshold < 0).all():
        raise InputError(f"{weights_path} was saved before its training had set a threshold")
    for name, tensor in tensors.items():
        if (name.startswith("b_") or name == "threshold") and isinstance(tensor, Tensor):
            tensors[name] = tensor.float() * norm_factor
    # The library's loader normalizes an AutoEncoder's decoder rows, and published activations are in those units.
    fold_decoder_norms = class_name == "AutoEncoder"
    return build_weights(
        weights_path, tensors, architecture, fold_decoder_norms=fold_decoder_norms, k=k, subtract_b_dec=subtract_b_dec
    )
