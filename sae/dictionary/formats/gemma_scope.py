"""The formats of Gemma Scope and Gemma Scope 2."""

import re
from pathlib import Path

import numpy as np
import torch

from sae.dictionary.formats.names import convert_label_to_hook, resolve_model_alias
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import build_weights, rename_tensors
from sae.dictionary.formats.validation import (
    DAMAGED_FILE_REMEDY,
    get_setting,
    read_config,
    read_weights_file,
    require_known_names,
)
from sae.errors import InputError

VERSION_2_WEIGHTS_FILE = "params.safetensors"
_TRAINING_CONTEXT = 1024
_VERSION_2_SETTINGS = "architecture model_name hf_hook_point_in hf_hook_point_out width l0 affine_connection type"
# By directory name: the module that a dictionary reads, then the one that a transcoder predicts.
_VERSION_2_MODULES = {
    "resid_post": ["output"],
    "mlp_out": ["post_feedforward_layernorm.output"],
    "attn_out": ["self_attn.o_proj.input"],
    "transcoder": ["pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"],
}


def read_gemma_scope(weights_path: Path) -> PublishedDictionary:
    try:
        with np.load(weights_path, allow_pickle=False) as arrays:
            tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    except Exception as error:  # numpy, zipfile and zlib each raise their own types
        raise InputError(
            f"{weights_path} is damaged, or contains non-numeric arrays: {error}; {DAMAGED_FILE_REMEDY}"
        ) from None
    weights = build_weights(weights_path, rename_tensors(tensors), "jumprelu")
    published = PublishedDictionary("Gemma Scope", weights, context=_TRAINING_CONTEXT)

    posix_path = weights_path.as_posix()
    if layers := re.findall(r"/layer_(\d+)/", posix_path):
        published.layer = int(layers[-1])
    if release := re.search(r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)", posix_path):
        model_size, variant, site_label = release.groups()
        published.model = f"google/gemma-2-{model_size}" + ("-it" if variant == "it" else "")
        if "/embedding/" in posix_path:
            published.set_input_hook("hook_embed")
        elif site_label == "transcoders":  # these read the MLP's normalized input before the norm's gain
            published.target_hook = f"blocks.{published.layer}.hook_mlp_out"
            published.set_input_hook(f"blocks.{published.layer}.ln2.hook_normalized")
        elif published.layer is not None:
            published.set_input_hook(convert_label_to_hook(site_label, published.layer))
    return published


def read_gemma_scope_2(weights_path: Path) -> PublishedDictionary:
    config_path = weights_path.with_name("config.json")
    config = read_config(config_path) if config_path.is_file() else _infer_config_from_path(weights_path)
    require_known_names(config_path, "setting", config, _VERSION_2_SETTINGS.split())
    get_setting(config_path, config, "architecture", ("jump_relu",))
    get_setting(config_path, config, "affine_connection", (False,))
    weights = build_weights(weights_path, rename_tensors(read_weights_file(weights_path)[0]), "jumprelu")

    model = get_setting(config_path, config, "model_name", str, "")
    model = model.replace("gemma-v3", "gemma-3").replace("270m-pt", "270m")
    input_hook = get_setting(config_path, config, "hf_hook_point_in", str)
    target_hook = get_setting(config_path, config, "hf_hook_point_out", str)
    published = PublishedDictionary(
        "Gemma Scope 2",
        weights,
        model=resolve_model_alias(model) if model else None,
        target_hook=None if target_hook == input_hook else target_hook,
        context=_TRAINING_CONTEXT,
    )
    published.set_input_hook(input_hook)
    return published


def _infer_config_from_path(weights_path: Path) -> dict[str, str]:
    """The settings of a Gemma Scope 2 dictionary that was published or downloaded without a config."""
    config = {}
    if release := re.search(r"gemma-scope-2-(\d+[bm]-(?:pt|it))", weights_path.as_posix()):
        config["model_name"] = f"gemma-3-{release[1]}"
    pattern = rf"/({'|'.join(_VERSION_2_MODULES)})(?:_all)?/layer_(\d+)_[^/]*$"
    if match := re.search(pattern, weights_path.parent.as_posix()):
        site_label, layer = match.groups()
        for key, module in zip(("hf_hook_point_in", "hf_hook_point_out"), _VERSION_2_MODULES[site_label], strict=False):
            config[key] = f"model.layers.{layer}.{module}"
    return config
