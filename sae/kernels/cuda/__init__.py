"""The kernels for CUDA GPUs of compute capability 8.0 or more."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sae.kernels.cuda import screening, sparse
from sae.kernels.reference import Kernels, compute_offsets
from sae.kernels.types import AdamSettings, LatentGroups, Pairs, WeightMatrix

SCREEN_BLOCKS = {"BLOCK_TOKENS": 128, "BLOCK_LATENTS": 128, "BLOCK_D": 128, "num_warps": 8, "num_stages": 3}
SCORE_BLOCKS = {"BLOCK_PAIRS": 16, "BLOCK_D": 256, "num_warps": 4}
DECODE_BLOCKS = {"BLOCK_PAIRS": 8, "BLOCK_D": 256, "num_warps": 1}
SUM_BLOCKS = {"BLOCK_PAIRS": 256, "num_warps": 1}
UPDATE_BLOCKS = {"BLOCK_PAIRS": 4, "SEGMENT_PAIRS": 32}
COLUMNS_PER_WARP = 256
ROW_ALIGNMENT_BYTES = 128  # of the int8 rows


class CudaKernels(Kernels):
    supports_cuda_graphs = True

    def __init__(self, training: bool = False):
        super().__init__(training)
        self.use_fp16 = training

    def screen_pairs(
        self,
        x: Tensor,
        encoder: WeightMatrix,
        bias: Tensor,
        floor: Tensor,
        k: int | None = None,
        capacity: int | None = None,
    ) -> Pairs:
        with torch.cuda.device_of(x):
            x = self.convert_rows(x)
            n, d = x.shape
            bitmask = self._compute_bitmask(x, encoder, bias, floor, k)
            word_count = bitmask.shape[1]
            block_words = next_power_of_2(word_count)
            blocks = {"BLOCK_WORDS": block_words, "num_warps": min(8, cdiv(block_words, 512))}
            counts = x.new_empty(n + 1, dtype=torch.int64)
            screening.count_candidates[(n,)](bitmask, counts, word_count, **blocks)
            cumulative_counts = counts.cumsum(0)
            capacity = max(1, int(cumulative_counts[-1]) if capacity is None else capacity)
            offsets = x.new_empty(n + 1, dtype=torch.int32)
            rows = x.new_empty(capacity, dtype=torch.int32)
            latents = rows.new_empty(capacity)
            screening.expand_bitmask[(n,)](
                bitmask, cumulative_counts, offsets, rows, latents, word_count, capacity, **blocks
            )
            pre_activations = bias.new_empty(capacity)
            inputs = x, self.get_gather_weight(encoder), bias, floor, rows, latents, offsets[n:]
            grid = (cdiv(capacity, SCORE_BLOCKS["BLOCK_PAIRS"]),)
            sparse.score_pairs[grid](*inputs, pre_activations, capacity, d, **SCORE_BLOCKS)
        return Pairs(offsets, rows, latents, pre_activations, cumulative_counts[-1])

    def decode_pairs(self, offsets: Tensor, latents: Tensor, values: Tensor, matrix: WeightMatrix) -> Tensor:
        n = len(offsets) - 1
        d = matrix.weight.shape[1]
        output = values.new_empty(n, d)
        grid = n, cdiv(d, DECODE_BLOCKS["BLOCK_D"])
        with torch.cuda.device_of(output):
            weight = self.get_gather_weight(matrix)
            sparse.decode_pairs[grid](offsets, latents, values, weight, output, d, **DECODE_BLOCKS)
        return output

    def group_by_latent(self, pairs: Pairs, width: int) -> LatentGroups:
        # A radix sort makes one pass per byte of its keys.
        key_dtype = torch.int16 if width < 2**15 else torch.int32
        keys = torch.where(pairs.pre_activations > 0, pairs.latents, width).to(key_dtype)
        sorted_latents, order = keys.sort(stable=True)
        return LatentGroups(compute_offsets(sorted_latents, width), order, sorted_latents)

    def sum_by_latent(self, groups: LatentGroups, values: Tensor) -> Tensor:
        output = values.new_empty(len(groups.offsets) - 1)
        with torch.cuda.device_of(output):
            sparse.sum_by_latent[(len(output),)](groups.offsets, groups.order, values, output, **SUM_BLOCKS)
        return output

    def update_weights(
        self,
        groups: LatentGroups,
        rows: Tensor,
        values: Tensor,
        vectors: Tensor,
        matrix: WeightMatrix,
        adam: AdamSettings,
        unit_norm: bool,
    ) -> Tensor:
        m, d = matrix.weight.shape
        dot_products = torch.zeros_like(values) if unit_norm else values
        segment_count = len(values) // UPDATE_BLOCKS["SEGMENT_PAIRS"]
        segment_sums = values.new_empty(max(1, segment_count), d)
        inputs = groups.order, rows, values, self.convert_rows(vectors), matrix.weight, dot_products, segment_sums, m
        blocks = {"D": d, "UNIT_NORM": unit_norm, **_get_row_blocks(d), **UPDATE_BLOCKS}
        copies = matrix.copies.get("fp16"), *matrix.copies.get("int8", (None, None)), self.error_margin
        with torch.cuda.device_of(dot_products):
            sparse.sum_segments[(segment_count,)](groups.latents, *inputs, **blocks)
            sparse.update_weights[(m,)](
                groups.offsets, *inputs, *matrix.adam_state, *adam, *copies, STRIDE=_get_row_stride(d), **blocks
            )
        return dot_products

    def refresh_copies(self, matrix: WeightMatrix) -> None:
        super().refresh_copies(matrix)
        if "int8" in matrix.copies:
            with torch.cuda.device_of(matrix.weight):
                for copy, current in zip(matrix.copies["int8"], self._quantize_rows(matrix.weight), strict=True):
                    copy.copy_(current)

    def _compute_bitmask(self, x: Tensor, encoder: WeightMatrix, bias: Tensor, floor: Tensor, k: int | None) -> Tensor:
        """[n, m / 32] int32: a bit for each candidate."""
        if "int8" not in encoder.copies:
            encoder.copies["int8"] = self._quantize_rows(encoder.weight)
        n, d = x.shape
        m = len(bias)
        word_count = cdiv(m, 32)
        inputs = *self._quantize_rows(x), *encoder.copies["int8"], bias, floor
        sizes = n, m, word_count, _get_row_stride(d)
        grid = (cdiv(n, SCREEN_BLOCKS["BLOCK_TOKENS"]) * cdiv(m, SCREEN_BLOCKS["BLOCK_LATENTS"]),)
        kth_bounds = None
        if k is not None and k <= word_count:
            # The kth largest of the groups' maxima is a lower bound for the kth largest of all.
            maxima = bias.new_empty(n, word_count)
            screening.screen_tile[grid](*inputs, None, maxima, *sizes, STORE_MAXIMA=True, **SCREEN_BLOCKS)
            kth_bounds = maxima.topk(k, sorted=False).values.amin(1)
        bitmask = bias.new_empty(n, word_count, dtype=torch.int32)
        screening.screen_tile[grid](*inputs, kth_bounds, bitmask, *sizes, STORE_MAXIMA=False, **SCREEN_BLOCKS)
        return bitmask

    def _quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The int8 rows [n, stride] and their statistics [3, n]."""
        n, d = rows.shape
        stride = _get_row_stride(d)
        quantized = rows.new_empty(n, stride, dtype=torch.int8)
        statistics = rows.new_empty(3, n, dtype=torch.float32)
        screening.quantize_rows[(n,)](
            rows, quantized, statistics, n, self.error_margin, d, stride, **_get_row_blocks(d)
        )
        return quantized, statistics


def _get_row_stride(d: int) -> int:
    return cdiv(d, ROW_ALIGNMENT_BYTES) * ROW_ALIGNMENT_BYTES


def _get_row_blocks(d: int) -> dict[str, int]:
    """The launch settings of a program that holds one whole row."""
    block_d = next_power_of_2(_get_row_stride(d))
    return {"BLOCK_D": block_d, "num_warps": min(16, cdiv(block_d, COLUMNS_PER_WARP))}
