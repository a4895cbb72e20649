"""Hashes of activations. Those of a tensor on an accelerator are computed there."""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sae.fingerprint import compute_fast_fingerprint

DEVICE_PREFIX = "device-"
MAX_CHUNK_VALUES = 2**22
SAMPLED_COLUMN_COUNT = 64


def compute_host_fingerprint(batches: Iterable[Tensor]) -> str:
    """A hash of every byte of the batches [n, d], which does not depend on how the rows are divided among them."""

    def iterate_items() -> Iterator[Tensor | str]:
        layout = ""
        for batch in batches:
            layout = f"{batch.shape[1]} {batch.dtype}"
            yield batch
        yield layout

    return compute_fast_fingerprint(iterate_items())


def compute_device_fingerprint(batches: Iterable[Tensor]) -> str:
    """The same, with another value. Only one int64 per row is copied to the host."""
    chunks = (chunk for batch in batches for chunk in batch.split(max(1, MAX_CHUNK_VALUES // batch.shape[1])))
    return DEVICE_PREFIX + compute_fast_fingerprint(map(hash_rows, chunks))


def hash_rows(x: Tensor) -> Tensor:
    """[n] int64, uniformly distributed: a wrapping dot product of each row's bits with fixed random weights."""
    words = x.contiguous().view(torch.int32 if x.itemsize >= 4 else torch.int16)
    return (words * _create_weights(words.shape[1], x.device)).sum(1)


def hash_sampled_columns(x: Tensor) -> Tensor:
    """`hash_rows` of at most SAMPLED_COLUMN_COUNT columns, which is faster. Distinct sparse rows may share a hash."""
    return hash_rows(x[:, :: math.ceil(x.shape[1] / SAMPLED_COLUMN_COUNT)])


@cache
def _create_weights(count: int, device: torch.device) -> Tensor:
    # Odd weights are invertible, so changing any one word changes the hash.
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1).to(device)
