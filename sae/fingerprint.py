"""The hash by which a stored file names the weights or the data that it was derived from."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash


def compute_fingerprint(weights: Iterable[Any], length: int = 16) -> str:
    """The first `length` hexadecimal digits of the SHA-256 of the items' concatenated bytes.

    An item is a tensor (any device or dtype), a numpy array, bytes or a str. Arrays are hashed in row-major order.
    """
    return _hash_items(hashlib.sha256(), weights)[:length]


def compute_fast_fingerprint(weights: Iterable[Any]) -> str:
    """The same by XXH3, which runs at memory speed, so it can cover a whole model or corpus. 32 hexadecimal digits."""
    return _hash_items(xxhash.xxh3_128(), weights)


def _hash_items(digest: Any, items: Iterable[Any]) -> str:
    for item in items:
        digest.update(_convert_to_buffer(item))
    return digest.hexdigest()


def _convert_to_buffer(item: Any) -> Any:
    if isinstance(item, str):
        return item.encode()
    if hasattr(item, "detach"):
        import torch

        item = item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return np.ascontiguousarray(item).data if isinstance(item, np.ndarray) else item
