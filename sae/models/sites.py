"""Locating blocks, sublayers and the final norm among the modules of a transformers model."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from sae.errors import InputError
from sae.models.architecture import get_backbone

MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp")
ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
MIXER_NAMES = ("mamba", "conv")  # what a hybrid model has in some blocks instead of attention
RESIDUAL_SCALE_NAMES = ("residual_multiplier", "residual_scale")  # Granite and MiniCPM3
POST_MLP_NORM_NAMES = ("post_feedforward_layernorm", "post_mlp_layernorm")
POST_ATTENTION_NORM_NAMES = ("post_self_attn_layernorm", "post_attention_layernorm")
FINAL_NORM_NAMES = (
    "ln_f",
    "norm",
    "final_layer_norm",
    "final_layernorm",
    "final_norm",
    "norm_f",
    "embedding_norm",
    "ln_out",
    "layer_norm",
    "layernorm",
)


@dataclass(frozen=True)
class SiteModules:
    input_module: nn.Module
    """Receives the site's input."""
    output_module: nn.Module
    """Returns the site's output, up to `output_scale`."""
    output_scale: float = 1.0
    """The factor by which the block multiplies that output before adding it to the residual stream."""


def find_child(module: nn.Module, *names: str) -> nn.Module | None:
    """The first of the named children that `module` has."""
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)


def find_blocks(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The parent module of the list of blocks, and that list."""
    layer_count = model.config.get_text_config().num_hidden_layers
    for parent in get_backbone(model).modules():
        for child in parent.children():
            if isinstance(child, nn.ModuleList) and len(child) == layer_count:
                return parent, child
    raise InputError(f"cannot find the {layer_count} blocks of this {type(model).__name__}")


def find_site_modules(block: nn.Module, site: str) -> SiteModules | None:
    """The modules at the two ends of `site`, or None if `block` has no such sublayer."""
    if site == "resid":
        return SiteModules(block, block)
    sublayer = find_child(block, *(ATTENTION_NAMES if site == "attn" else MLP_NAMES))
    if sublayer is None:  # OPT keeps the two linear layers of its MLP in the block itself
        first_linear = find_child(block, "fc1")
        last_linear = find_child(block, "fc2")
        if site == "attn" or first_linear is None or last_linear is None:
            return None
        return SiteModules(first_linear, last_linear)
    scale = next(
        (
            float(getattr(block, name))
            for name in RESIDUAL_SCALE_NAMES
            if isinstance(getattr(block, name, None), int | float)
        ),
        1.0,
    )
    if has_post_sublayer_norm(block):  # Gemma 2 and 3, OLMo 2, GLM
        norm = find_child(block, *(POST_ATTENTION_NORM_NAMES if site == "attn" else POST_MLP_NORM_NAMES))
        return None if norm is None else SiteModules(sublayer, norm, scale)
    if "residual" in inspect.signature(sublayer.forward).parameters:  # Bloom and MPT add the residual inside
        linears = [child for child in sublayer.children() if isinstance(child, nn.Linear)]
        return SiteModules(sublayer, linears[-1]) if linears else None
    return SiteModules(sublayer, sublayer, scale)


def has_post_sublayer_norm(block: nn.Module) -> bool:
    """Whether `block` normalizes its sublayers' outputs before adding them to the residual stream, as Gemma 2 does."""
    return find_child(block, *POST_MLP_NORM_NAMES) is not None
