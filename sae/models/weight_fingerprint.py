"""The hash by which a run or a store names its model's weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sae.fingerprint import compute_fast_fingerprint, compute_fingerprint
from sae.models.architecture import is_causal_model
from sae.models.precision import DTYPES

CHUNK_VALUES = 2**18  # converted at once; few enough to stay in the CPU's cache
DIGEST_LENGTH = 16
VERSION_1_SAMPLE_SIZE = 256


class WeightFingerprint:
    """`TYPE-FP32-BF16-FP16`: the weights' type, then a digest of all of them converted to each precision.

    Two loads of one checkpoint in different precisions agree in the digest of the narrower type.
    """

    def __init__(self, model: Any):
        self._model = model
        self._cached_digests: tuple[str, dict[str, str]] = ("", {})  # a checksum, and its digests by type

    def compute(self) -> str:
        own_type = self._get_own_type()
        names = [name for name in DTYPES if name != "fp32" or own_type == "fp32"]  # the other is never compared
        digests = self._compute_digests(names)
        return "-".join([own_type, *(digests.get(name, "") for name in DTYPES)])

    def matches(self, stored: str) -> bool:
        if "-" not in stored:
            return stored == compute_version_1_fingerprint(self._model)
        stored_type, *digests = stored.split("-")
        stored_digests = dict(zip(DTYPES, digests, strict=False))
        types = (stored_type, self._get_own_type())
        names = [name for name in DTYPES if name != "fp32" and name in types] or ["fp32"]
        return any(stored_digests.get(name) == digest for name, digest in self._compute_digests(names).items())

    def _get_own_type(self) -> str:
        return next((name for name, dtype in DTYPES.items() if dtype == self._model.dtype), "fp32")

    def _compute_digests(self, names: list[str]) -> dict[str, str]:
        """Reads every weight in each call, since an edit through `.data` leaves no other trace."""
        weights = _list_weights(self._model)
        checksum = compute_fast_fingerprint(part for weight in weights for part in _summarize_on_device(weight))
        cached_checksum, cached_digests = self._cached_digests
        digests = dict(cached_digests) if checksum == cached_checksum else {}
        for name in set(names) - digests.keys():
            is_checksum = all(weight.is_cpu and weight.dtype == DTYPES[name] for weight in weights)
            digest = checksum if is_checksum else compute_fast_fingerprint(_convert_in_chunks(weights, DTYPES[name]))
            digests[name] = digest[:DIGEST_LENGTH]
        self._cached_digests = (checksum, digests)
        return {name: digests[name] for name in names}


def compute_version_1_fingerprint(model: Any) -> str:
    """Of the first values of each parameter."""
    return compute_fingerprint(
        weight.detach().flatten()[:VERSION_1_SAMPLE_SIZE].float() for weight in model.parameters()
    )


def _list_weights(model: Any) -> list[Tensor]:
    """The parameters and the saved floating-point buffers, each once. An encoder's head and pooler are not used."""
    if not is_causal_model(model.config):
        model = model.base_model
    weights = {
        id(weight): weight.detach()
        for name, weight in model.state_dict(keep_vars=True).items()
        if isinstance(weight, Tensor) and not name.startswith("pooler.")
        if isinstance(weight, torch.nn.Parameter) or weight.is_floating_point()
    }
    return list(weights.values())


def _summarize_on_device(weight: Tensor) -> list[Tensor]:
    """The weight itself on the CPU. Elsewhere, the row and column sums of its bits, which are cheaper to transfer."""
    if weight.is_cpu or weight.ndim < 2:
        return [weight]
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize]
    bits = weight.view(dtype).flatten(0, -2)
    return [bits.sum(0, dtype=dtype), bits.sum(1, dtype=dtype)]


def _convert_in_chunks(weights: list[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """Each chunk overwrites the previous one."""
    buffer = torch.empty(CHUNK_VALUES, dtype=dtype, device="cpu")
    for weight in weights:
        for chunk in weight.cpu().flatten().split(CHUNK_VALUES):
            yield buffer[: len(chunk)].copy_(chunk)
