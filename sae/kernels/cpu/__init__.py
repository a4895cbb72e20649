"""The kernels for CPUs."""

import numpy as np
import torch
from torch import Tensor

from sae.kernels.cpu import screening, sparse
from sae.kernels.cpu.fp16 import convert_to_array
from sae.kernels.cpu.products import Method, ScreeningProduct, select_fastest_method
from sae.kernels.reference import Kernels
from sae.kernels.types import AdamSettings, LatentGroups, Pairs, WeightMatrix

SORT_COST_IN_COMPARISONS = 400  # per pair


class CpuKernels(Kernels):
    def __init__(self, training: bool = False, method: Method | None = None):
        super().__init__(training)
        self.method = method or select_fastest_method()
        self.use_fp16 = training and self.method != "fp32"

    def screen_pairs(
        self,
        x: Tensor,
        encoder: WeightMatrix,
        bias: Tensor,
        floor: Tensor,
        k: int | None = None,
        capacity: int | None = None,
    ) -> Pairs:
        name = "product" if k is None else "top_k_product"
        if name not in encoder.copies:
            encoder.copies[name] = ScreeningProduct(encoder.weight, self.method, self.error_margin, k is not None)
        product: ScreeningProduct = encoder.copies[name]
        x = self.convert_rows(x)
        counts = np.zeros(len(x) + 1, np.int32)
        tile_latents = [np.empty(0, np.int32)]
        candidate_count = 0
        for start in range(0, len(x), product.tile_size):
            bitmask = product.compute_bitmask(x[start : start + product.tile_size], bias.numpy(), floor.numpy(), k)
            tile_counts = counts[start + 1 :][: len(bitmask)]
            np.bitwise_count(bitmask.view(np.uint64)).sum(1, np.int32, tile_counts)
            tile_offsets = np.concatenate([[0], tile_counts.cumsum()])
            candidate_count += int(tile_offsets[-1])
            if capacity is not None and candidate_count > capacity:
                tile_counts[:] = 0
                continue
            tile_latents.append(np.empty(tile_offsets[-1], np.int32))
            screening.expand_bitmask(bitmask, tile_offsets, tile_latents[-1])
        latents = np.concatenate(tile_latents)
        rows = np.arange(len(x), dtype=np.int32).repeat(counts[1:])
        groups = sparse.sort_by_latent(latents, np.ones(len(latents), bool), len(bias))
        pre_activations = sparse.score_pairs(*groups, rows, *map(convert_to_array, (x, encoder.weight, bias, floor)))
        arrays = counts.cumsum(dtype=np.int32), rows, latents, pre_activations, np.array(candidate_count)
        return Pairs(*map(torch.from_numpy, arrays))

    def rank_candidates(self, pairs: Pairs) -> Tensor:
        # Counting is quadratic in a token's pairs, and every latent can be a candidate for an outlier.
        if pairs.offsets.diff().double().square().sum() > SORT_COST_IN_COMPARISONS * len(pairs.rows):
            return super().rank_candidates(pairs)
        return torch.from_numpy(sparse.rank_candidates(pairs.offsets.numpy(), pairs.pre_activations.numpy()))

    def decode_pairs(self, offsets: Tensor, latents: Tensor, values: Tensor, matrix: WeightMatrix) -> Tensor:
        output = matrix.weight.new_empty(len(offsets) - 1, matrix.weight.shape[1])
        sparse.decode_pairs(*map(convert_to_array, (offsets, latents, values, self.get_gather_weight(matrix), output)))
        return output

    def group_by_latent(self, pairs: Pairs, width: int) -> LatentGroups:
        arrays = sparse.sort_by_latent(pairs.latents.numpy(), pairs.pre_activations.numpy() > 0, width)
        return LatentGroups(*map(torch.from_numpy, arrays))

    def sum_by_latent(self, groups: LatentGroups, values: Tensor) -> Tensor:
        return torch.from_numpy(sparse.sum_by_latent(groups.offsets.numpy(), groups.order.numpy(), values.numpy()))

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
        dot_products = torch.zeros_like(values)
        if adam.halted:
            return dot_products
        tensors = groups.offsets, groups.order, rows, values, self.convert_rows(vectors), matrix.weight
        settings = np.array([float(adam.step_size), adam.beta1, adam.beta2, adam.epsilon], np.float32)
        fp16_weight = convert_to_array(matrix.copies["fp16"]) if "fp16" in matrix.copies else None
        arrays = map(convert_to_array, (*tensors, *matrix.adam_state))
        sparse.update_weights(*arrays, fp16_weight, settings, unit_norm, dot_products.numpy())
        _invalidate_products(matrix)
        return dot_products

    def refresh_copies(self, matrix: WeightMatrix) -> None:
        super().refresh_copies(matrix)
        _invalidate_products(matrix)


def _invalidate_products(matrix: WeightMatrix) -> None:
    for copy in matrix.copies.values():
        if isinstance(copy, ScreeningProduct):
            copy.is_stale = True
