"""Selection of the active pairs by the low-precision screen, whose copies of the encoder are cached."""

import math
import threading
from typing import Any

import torch
from torch import Tensor

from sae.dictionary.encoder import NON_FINITE_ENCODER_MESSAGE, Encoder
from sae.dictionary.parameters import has_finite_norm
from sae.errors import InputError
from sae.kernels import select_kernels
from sae.kernels.types import DictionaryShape, WeightMatrix

# From these row counts, reading every weight takes about a tenth of the time of screening.
CPU_FULL_CHECKSUM_MIN_ROWS = 512
GPU_FULL_CHECKSUM_MIN_ROWS = 8192
SAMPLE_ELEMENTS = 1 << 18  # the sample of an encoder with up to this many weights is all of it
SAMPLE_MIN_DIMENSIONS = 16
SAMPLE_LATENTS = 16
CHECKSUM_CHUNK_ELEMENTS = 1 << 22  # bounds the fp32 temporary for weights of another dtype
_SCREEN_LOCK = threading.Lock()  # the kernels reuse their buffers


class Screen:
    """Selects active pairs for one encoder. A copied or unpickled instance starts with an empty cache."""

    def __init__(self) -> None:
        self._cache: _EncoderCache | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Screen, ()

    def select_active_pairs(self, inputs: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows, latents and fp32 values of the codes of `inputs` [n, d], and the cached [width, d] weights."""
        kernels = select_kernels(inputs.device, DictionaryShape(len(encoder.bias), inputs.shape[1], encoder.k))
        bias = encoder.bias.detach().float().contiguous()
        floor = torch.zeros_like(bias) if encoder.threshold is None else encoder.threshold.detach().clamp_min(0)
        full_checksum_min_rows = CPU_FULL_CHECKSUM_MIN_ROWS if inputs.is_cpu else GPU_FULL_CHECKSUM_MIN_ROWS
        # Buffers allocated in inference mode could not be reused outside it.
        with _SCREEN_LOCK, torch.inference_mode(False):
            weight = encoder.weight.detach()
            if self._cache is None or not self._cache.has_same_storage(weight):
                self._cache = None  # released before its replacement is allocated
                self._cache = _EncoderCache(weight)
            elif self._cache.refresh_if_stale(weight, check_all_weights=len(inputs) >= full_checksum_min_rows):
                kernels.refresh_copies(self._cache.matrix)
            # The screen would report a NaN pre-activation as inactive. A bias of -inf validly disables a latent.
            if not self._cache.is_finite or not float(bias.max()) < torch.inf:
                raise InputError(NON_FINITE_ENCODER_MESSAGE)
            matrix = self._cache.matrix
            pairs = kernels.screen_pairs(inputs.detach().float(), matrix, bias, floor, encoder.k)
        is_active = pairs.pre_activations > 0
        if encoder.k is not None:
            is_active &= kernels.rank_candidates(pairs) < encoder.k
        indexes = is_active.nonzero()[:, 0]
        return pairs.rows[indexes], pairs.latents[indexes], pairs.pre_activations[indexes], matrix.weight


class _EncoderCache:
    """A [d, width] weight in the kernels' form, and the state that detects in-place updates to it.

    Fused optimizers and writes through `.data` do not increment a tensor's version counter, so checksums are compared
    too. Reading every weight would slow a small batch down, so for those the checksum covers a sample: evenly spaced
    dimensions of every latent, and every dimension of evenly spaced latents. It misses only edits between both.
    """

    def __init__(self, weight: Tensor):
        self.matrix = WeightMatrix(weight.new_empty(weight.shape[::-1], dtype=torch.float32))
        self._source = weight  # keeps the storage alive, so that no other tensor can reuse its address
        generator = torch.Generator().manual_seed(0)
        projection = torch.rand(len(weight), generator=generator, dtype=torch.float32, device="cpu")
        self._projection = (projection + 0.5).to(weight.device)  # no coefficient is small enough to hide an edit
        self._refresh(weight)

    def has_same_storage(self, weight: Tensor) -> bool:
        return _describe_storage(weight) == _describe_storage(self._source)

    def refresh_if_stale(self, weight: Tensor, check_all_weights: bool) -> bool:
        """Follow an in-place update of `weight`. Returns whether there was one."""
        if _get_version(weight) == self._version and self.is_finite and self._matches_checksum(check_all_weights):
            return False
        self._refresh(weight)
        return True

    def _refresh(self, weight: Tensor) -> None:
        self.matrix.weight.copy_(weight.T)
        self._version = _get_version(weight)
        self._sample_checksum = self._compute_sample_checksum()
        self._full_checksum = self._project_latents(weight)
        self.is_finite = has_finite_norm(self._full_checksum)

    def _matches_checksum(self, check_all_weights: bool) -> bool:
        if check_all_weights:
            return torch.equal(self._project_latents(self._source), self._full_checksum)
        return torch.equal(self._compute_sample_checksum(), self._sample_checksum)

    def _compute_sample_checksum(self) -> Tensor:
        dimension_count, width = self._source.shape
        dimension_stride = math.ceil(dimension_count / max(SAMPLE_MIN_DIMENSIONS, SAMPLE_ELEMENTS // width))
        if dimension_stride == 1:
            return self._project_latents(self._source)
        sampled_dimensions = self._source[::dimension_stride]
        sampled_latents = self._source[:, :: max(1, width // SAMPLE_LATENTS)]
        return torch.cat([self._project_latents(sampled_dimensions), self._project_latents(sampled_latents)])

    def _project_latents(self, weight: Tensor) -> Tensor:
        """[latents]: the product of the projection's first entries and `weight` [dimensions, latents]."""
        checksum = self._projection.new_zeros(weight.shape[1])
        chunk_size = len(weight) if weight.dtype == torch.float32 else -(-CHECKSUM_CHUNK_ELEMENTS // len(checksum))
        for start in range(0, len(weight), chunk_size):
            chunk = weight[start : start + chunk_size]
            checksum.addmv_(chunk.float().T, self._projection[start : start + len(chunk)])
        return checksum


def _describe_storage(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _get_version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
