"""Other libraries' names for models and sites."""

import re
from pathlib import Path

from sae.dictionary.origin import Origin, Site

# Each site's hook and module names within a block. SAELens uses the first.
_SITE_HOOKS: dict[Site, tuple[str, ...]] = {
    "resid": ("hook_resid_post", "hook_out", ""),
    "mlp": ("hook_mlp_out", "mlp", "post_feedforward_layernorm"),
    "attn": ("hook_attn_out", "attn", "self_attn", "attention"),
    "transcoder": ("mlp.hook_in", "mlp.input", "pre_feedforward_layernorm"),
}
# The site labels in dictionary_learning's, Gemma Scope's and OpenAI's paths, by TransformerLens hook.
_PATH_LABELS = {
    "hook_resid_post": ("resid_post", "resid_out", "res", "resid_post_mlp"),
    "hook_resid_pre": ("resid_pre",),
    "hook_resid_mid": ("resid_post_attn",),
    "hook_mlp_out": ("mlp_out", "mlp", "resid_delta_mlp"),
    "hook_attn_out": ("attn_out", "resid_delta_attn"),
    "attn.hook_z": ("att",),
    "mlp.hook_post": ("mlp_post_act",),
}
# TransformerLens's short names for the models that have published dictionaries.
_MODEL_ALIASES = {
    r"gpt2(-small)?": "openai-community/gpt2",
    r"gpt2-(medium|large|xl)": r"openai-community/\g<0>",
    r"gemma-.*": r"google/\g<0>",
    r"pythia-.*": r"EleutherAI/\g<0>",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
}


def format_hook_names(origin: Origin) -> dict[str, str]:
    """The entries of SAELens's metadata that name the site."""
    if origin.layer == -1:
        return {"hook_name": "blocks.0.hook_resid_pre"}
    names = {"hook_name": f"blocks.{origin.layer}.{_SITE_HOOKS[origin.site][0]}"}
    if origin.site == "transcoder":
        names["hook_name_out"] = f"blocks.{origin.layer}.hook_mlp_out"
    return names


def convert_label_to_hook(site_label: str, layer: int | str) -> str:
    """The TransformerLens hook for a site label in a file's path. An unknown label is kept."""
    hook = next((hook for hook, labels in _PATH_LABELS.items() if site_label in labels), site_label)
    return f"blocks.{layer}.{hook}"


def parse_hook_point(input_hook: str, target_hook: str | None = None) -> tuple[int, Site] | None:
    """The layer and site of a TransformerLens hook or a module path; None if the site is unsupported.

    A transcoder reads `input_hook` and predicts `target_hook`.
    """
    hook_point = _parse_hook_name(input_hook)
    if hook_point is None:
        return None
    layer, site = hook_point
    if target_hook is None:
        return None if site == "transcoder" else hook_point
    return hook_point if site == "transcoder" and _parse_hook_name(target_hook) == (layer, "mlp") else None


def is_sublayer_output(hook: str) -> bool:
    """Whether `hook` is an MLP's or attention's own output, which some models normalize before adding it."""
    return re.search(r"\.(mlp|attn|self_attn|attention)(\.output)?$", hook) is not None


def resolve_model_alias(model: str) -> str:
    """The hub id for a TransformerLens short name. Other names and existing directories are unchanged."""
    for pattern, template in _MODEL_ALIASES.items():
        match = re.fullmatch(pattern, model)
        if match and not Path(model).is_dir():
            return match.expand(template)
    return model


def _parse_hook_name(hook: str) -> tuple[int, Site] | None:
    match = re.fullmatch(r"(?:\w+\.)*?(?:blocks|layers|h)\.(\d+)\.?(.*?)(?:\.?output)?", hook)
    if match is None:
        return None
    layer = int(match[1])
    if match[2] in ("hook_resid_pre", "hook_in"):
        return layer - 1, "resid"
    return next(((layer, site) for site, names in _SITE_HOOKS.items() if match[2] in names), None)
