"""The format of OpenAI's sparse_autoencoder."""

import re
from pathlib import Path
from typing import Any

from sae.dictionary.formats.names import convert_label_to_hook, resolve_model_alias
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import build_weights, rename_tensors
from sae.dictionary.formats.validation import get_setting

_TRAINING_CONTEXT = 64
_NON_WEIGHT_KEYS = (
    "activation",
    "activation_state_dict",
    "activation.k",
    "activation.postact_fn",
    "stats_last_nonzero",
    "latents_activation_frequency",
    "latents_mean_square",
)


def read_openai(weights_path: Path, state: dict[str, Any]) -> PublishedDictionary:
    is_topk = get_setting(weights_path, state, "activation", ("ReLU", "TopK")) == "TopK"
    activation_options = get_setting(weights_path, state, "activation_state_dict", dict, {})
    get_setting(weights_path, activation_options, "postact_fn", ("ReLU",))
    weights = build_weights(
        weights_path,
        rename_tensors({key: value for key, value in state.items() if key not in _NON_WEIGHT_KEYS}),
        "topk" if is_topk else "standard",
        k=activation_options.get("k"),
        subtract_b_dec=True,
        normalize="layer_norm" if is_topk else "none",  # no key records this; OpenAI's loader infers it from TopK
    )
    model = resolve_model_alias("gpt2-small") if "gpt2-small" in weights_path.parts else None
    published = PublishedDictionary("OpenAI", weights, model=model, context=_TRAINING_CONTEXT)
    pattern = r"/(resid_(?:post|delta)_(?:mlp|attn)|mlp_post_act)\w*/autoencoders/(\d+)\.pt$"
    if match := re.search(pattern, weights_path.as_posix()):
        published.set_input_hook(convert_label_to_hook(match[1], match[2]))
    return published
