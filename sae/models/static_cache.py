"""Sampling one token per step with transformers' `StaticCache`, attending only to its filled part."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

LENGTH_STEP = 8  # the products' length affects their rounding, so changing this changes the text of a seed


class FilledStaticCache(StaticCache):
    """Exposes only the first `filled_length` positions, so that the model needs no mask and skips the rest."""

    filled_length = 0
    """Set before each step, and includes that step's token. A Python int, so that no GPU is synchronized."""
    latest_layer: Any = None
    """The layer of the latest `update`."""

    @property
    def is_compileable(self) -> bool:
        return False  # lets transformers omit the mask for a single query

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        # Under autocast, rotary embeddings leave the keys in fp32, but both buffers have one dtype.
        keys, values = super().update(keys.to(values.dtype), values, layer_idx, *args, **kwargs)
        self.latest_layer = self.layers[layer_idx]
        return keys[:, :, : self.filled_length], values[:, :, : self.filled_length]

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        length, offset = super().get_mask_sizes(*args, **kwargs)
        return min(length, self.filled_length), offset


class SingleQueryAttention(torch.overrides.TorchFunctionMode):
    """Computes the attention of one query to `cache` as two products, which some CPUs run faster than the kernel."""

    def __init__(self, cache: FilledStaticCache):
        super().__init__()
        self._cache = cache

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        if is_attention and len(args) == 3 and kwargs.get("attn_mask") is None:
            query, keys, values = args
            layer = self._cache.latest_layer
            if type(layer) is StaticLayer and _is_cpu_prefix(keys, layer.keys) and _is_cpu_prefix(values, layer.values):
                return self._compute_attention(query, layer.keys, layer.values, kwargs.get("scale"))
        return func(*args, **kwargs)

    def _compute_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` is [batch, heads, 1, head size]. `keys` and `values` are the whole buffers."""
        filled_length = self._cache.filled_length
        if values.dtype == torch.float32:  # a 16-bit product would copy a slice, which costs more than it saves
            keys = keys[:, :, : _round_length(filled_length)]
            values = values[:, :, : _round_length(filled_length)]
        grouped_query = query.reshape(*keys.shape[:2], -1, keys.shape[3]) * (scale or query.shape[3] ** -0.5)
        scores = (keys @ grouped_query.to(values.dtype).mT).mT
        scores[..., filled_length:] = -torch.inf
        return (scores.softmax(-1) @ values).reshape(*query.shape[:3], -1)


def create_static_cache(model: Any, length: int) -> FilledStaticCache | None:
    """A cache for `length` positions, or None for a family that needs its own kind, such as a state-space model."""
    if not model._can_compile_fullgraph:  # transformers' flag for static cache support
        return None
    cache = FilledStaticCache(model.config, _round_length(length))
    return cache if all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in cache.layers) else None


def _round_length(length: int) -> int:
    """The BOS, and the other positions rounded up to a multiple of `LENGTH_STEP`."""
    return length + (1 - length) % LENGTH_STEP


def _is_cpu_prefix(tensor: Tensor, buffer: Tensor) -> bool:
    """False if the model has transformed the cached states, for example by repeating their heads."""
    return tensor.is_cpu and tensor.data_ptr() == buffer.data_ptr() and tensor.shape[1] == buffer.shape[1]
