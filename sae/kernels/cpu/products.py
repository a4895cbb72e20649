"""The screen's dense product, by the fastest method that this CPU supports."""

from functools import cache
from typing import Literal

import numpy as np
import torch
from numba.core.registry import cpu_target
from numpy.typing import NDArray
from torch import Tensor

from sae.devices import is_cpu_extension_allowed
from sae.kernels.cpu import screening, x86
from sae.kernels.cpu.fp16 import convert_to_array
from sae.kernels.cpu.screening import ERROR_BOUND, NORM, SCALE

Method = Literal["amx", "vnni", "avx2", "fp32"]
"""torch's int8 product, our own with and without VNNI, and torch's fp32 product."""
STORED_TILE_PRODUCTS = 1 << 21  # where products are stored before they are compared, they must stay in the cache
FUSED_TILE_PRODUCTS = 1 << 26  # where only their bitmask is stored


@cache
def select_fastest_method() -> Method:
    cpu_features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    if "+avx512vnni" in cpu_features and is_cpu_extension_allowed("VNNI"):
        return "amx" if "+amx-int8" in cpu_features and is_cpu_extension_allowed("AMX") else "vnni"
    return "avx2" if "+avx2" in cpu_features and "+f16c" in cpu_features else "fp32"


class ScreeningProduct:
    """A quantized encoder, with the buffers for one tile of tokens. Set `is_stale` when the encoder changes."""

    def __init__(self, weight: Tensor, method: Method, error_margin: float, is_top_k: bool):
        self.weight = weight
        self.method = method
        self.error_margin = error_margin
        self.is_stale = True
        self.layout = x86.LAYOUTS.get(method)
        # TopK compares a token's products with each other, so it needs them stored.
        self.is_fused = self.layout is not None and not is_top_k
        m = _round_up(len(weight), 64)
        d = _round_up(weight.shape[1], 4)
        max_rows = min(FUSED_TILE_PRODUCTS // m, 4096) if self.is_fused else min(STORED_TILE_PRODUCTS // m, 1024)
        self.tile_size = _round_up(max(max_rows, 96 if self.layout else 256), 48)
        self.bitmask = _allocate_aligned(self.tile_size, m // 64, np.int64)
        if method == "fp32":
            self.output = _allocate_aligned(self.tile_size, len(weight), np.float32)
            return
        self.quantized_weight = _allocate_aligned(m, d, np.int8)
        self.quantized_inputs = _allocate_aligned(self.tile_size, d, np.int8)
        if self.layout is None:
            self.output = _allocate_aligned(self.tile_size, m, np.int32)
            return
        lane_type = self.layout.lane_type
        step_count = d // np.dtype(lane_type).itemsize
        self.panels = _allocate_aligned(m, step_count, lane_type).reshape(-1, step_count, x86.PANEL_WIDTH)
        self.blocks = _allocate_aligned(self.tile_size, step_count, np.int32)
        self.blocks = self.blocks.reshape(-1, step_count, self.layout.block_rows)
        self.corrections = np.empty(m, lane_type)
        self.token_statistics = np.zeros((self.tile_size, 3), np.float32)
        # The extra columns keep a block's rows from all mapping to one cache set.
        self.output = (
            self.bitmask if self.is_fused else _allocate_aligned(self.tile_size, m + x86.PANEL_WIDTH, lane_type)
        )

    def compute_bitmask(self, x: Tensor, bias: NDArray, floor: NDArray, k: int | None) -> NDArray:
        """[len(x), m / 64]: a bit for each candidate pair of one tile of tokens."""
        if self.is_stale:
            self.weight_statistics = self._quantize_rows(self.weight, "quantized_weight")
            if self.layout:
                x86.pack_weights(self.quantized_weight, self.layout.input_shift, self.panels, self.corrections)
            self.is_stale = False
        input_statistics = self._quantize_rows(x, "quantized_inputs")
        n = len(x)
        if self.layout:
            x86.pack_inputs(self.quantized_inputs[:n], self.layout.input_shift, self.blocks)
            self.token_statistics[:n] = input_statistics.T
            x86.multiply_blocks(
                self.blocks[: -(-n // self.layout.block_rows)],
                self.panels,
                self.corrections,
                self.token_statistics if self.is_fused else None,
                self._compute_latent_bounds(bias, floor),
                self.output,
            )
        elif self.method == "amx":
            inputs = torch.from_numpy(self.quantized_inputs[:n])
            torch._int_mm(inputs, torch.from_numpy(self.quantized_weight).T, out=torch.from_numpy(self.output[:n]))
        else:
            torch.mm(x, self.weight.T, out=torch.from_numpy(self.output[:n]))
        if not self.is_fused:
            screening.compute_bitmask(
                self.output, input_statistics, self.weight_statistics, bias, floor, k or 0, self.bitmask
            )
        return self.bitmask[:n]

    def _compute_latent_bounds(self, bias: NDArray, floor: NDArray) -> NDArray:
        """[panels, 3, 32]: each latent's norm, error bound and floor - bias, divided by its scale."""
        bounds = np.full((3, len(self.corrections) * self.is_fused), np.inf, np.float32)
        if self.is_fused:
            statistics = self.weight_statistics
            with np.errstate(all="ignore"):
                unscaled = np.stack([statistics[NORM], statistics[ERROR_BOUND], floor - bias])
                bounds[:, : len(bias)] = unscaled / statistics[SCALE]
        return np.ascontiguousarray(bounds.reshape(3, -1, x86.PANEL_WIDTH).swapaxes(0, 1))

    def _quantize_rows(self, rows: Tensor, buffer_name: str) -> NDArray:
        """Write the int8 rows to the named buffer, and return their statistics [3, len(rows)]."""
        statistics = np.zeros((3, len(rows)), np.float32)
        if self.method == "fp32":
            statistics[SCALE] = 1
            return statistics
        layout = self.layout or x86.LAYOUTS["vnni"]
        limits = layout.max_entry, layout.max_norm, self.error_margin
        screening.quantize_rows(convert_to_array(rows), *limits, getattr(self, buffer_name), statistics)
        return statistics


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _allocate_aligned(row_count: int, column_count: int, dtype: type) -> NDArray:
    """Zeros that start on a cache line, as torch's do and numpy's do not."""
    row_bytes = column_count * np.dtype(dtype).itemsize
    return torch.zeros(row_count, row_bytes, dtype=torch.uint8, device="cpu").numpy().view(dtype)
