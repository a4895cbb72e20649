"""The generation cache of a transformers model, whose argument name depends on the release and the family."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

# Newer releases of transformers, older ones, and state-space models such as Mamba.
CACHE_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params")


def get_cache_argument_name(model: nn.Module) -> str:
    """The name under which `model.forward` takes and returns its cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_ARGUMENT_NAMES if name in parameters), "past_key_values")


def find_cache(arguments: Mapping[str, Any]) -> Any:
    """The cache among the arguments or the outputs of a forward pass, or None."""
    return next((arguments[name] for name in CACHE_ARGUMENT_NAMES if arguments.get(name) is not None), None)


def count_cached_tokens(cache: Any) -> int | None:
    """The number of positions in `cache`, or None for a non-empty recurrent state, which does not record it."""
    if cache is None:
        return 0
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        is_empty = hasattr(cache, "has_previous_state") and not cache.has_previous_state()
        return 0 if is_empty else None
