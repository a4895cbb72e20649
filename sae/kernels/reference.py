"""The kernel interface, implemented in stock torch. It runs on any device, and the fast kernels must match it."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from sae.kernels.types import AdamSettings, LatentGroups, Pairs, WeightMatrix

MAX_TEMPORARY_ELEMENTS = 1 << 24  # bounds each tensor that grows with tokens x width, or with pairs x d


class Kernels:
    supports_cuda_graphs = False
    """Whether these kernels, given a capacity, have fixed shapes and no host synchronization."""
    use_fp16 = False
    """Whether gathers read fp16 copies, of which twice as many fit in the cache. Sums are always fp32."""

    def __init__(self, training: bool = False):
        self.training = training
        # The rounding error that a low-precision screen allows for, in standard deviations. A pair lost in
        # training is noise in one gradient; a pair lost at inference is a wrong code.
        self.error_margin = 2.5 if training else 6.0

    @property
    def moment_dtype(self) -> torch.dtype:
        """Of a matrix's first moment. bf16 has the range of the gradients, which are sums over the batch."""
        return torch.bfloat16 if self.use_fp16 else torch.float32

    def convert_rows(self, vectors: Tensor) -> Tensor:
        """`vectors` [n, d] in the dtype that these kernels gather."""
        return vectors.to(torch.float16 if self.use_fp16 else torch.float32).contiguous()

    def get_gather_weight(self, matrix: WeightMatrix) -> Tensor:
        """The weight [m, d] in the dtype that these kernels gather."""
        if self.use_fp16 and "fp16" not in matrix.copies:
            matrix.copies["fp16"] = matrix.weight.half()
        return matrix.copies.get("fp16", matrix.weight)

    def refresh_copies(self, matrix: WeightMatrix) -> None:
        """Update the low-precision copies of `matrix` after a change that these kernels did not make."""
        if "fp16" in matrix.copies:
            matrix.copies["fp16"].copy_(matrix.weight)  # in place, since a CUDA graph holds the address

    def screen_pairs(
        self,
        x: Tensor,
        encoder: WeightMatrix,
        bias: Tensor,
        floor: Tensor,
        k: int | None = None,
        capacity: int | None = None,
    ) -> Pairs:
        """The pairs where x [n, d] . encoder + bias [m] > floor [m] >= 0, and possibly others with a value of 0.

        With `k`, pairs that are not among their token's k largest may be omitted.
        """
        tiles = []
        candidate_count = 0
        tile_size = max(1, MAX_TEMPORARY_ELEMENTS // len(bias))
        for start in range(0, len(x), tile_size):
            dense = torch.addmm(bias, x[start : start + tile_size].float(), encoder.weight.T)
            is_candidate = dense > floor
            if k is not None and k < len(bias):
                is_candidate &= dense >= dense.topk(k).values[:, -1:]
            indexes = is_candidate.nonzero()
            remaining_capacity = None if capacity is None else max(0, capacity - candidate_count)
            candidate_count += len(indexes)
            rows, latents = indexes[:remaining_capacity].unbind(1)
            tiles.append(((rows + start).int(), latents.int(), dense[rows, latents]))
        rows, latents, pre_activations = map(torch.cat, zip(*tiles, strict=True))
        offsets = compute_offsets(rows, len(x))
        return Pairs(offsets, rows, latents, pre_activations, torch.tensor(candidate_count, device=x.device))

    def rank_candidates(self, pairs: Pairs) -> Tensor:
        """[pairs] int32: each pair's rank within its token, from 0 for the largest pre-activation."""
        indexes = torch.arange(len(pairs.rows), dtype=torch.int32, device=pairs.rows.device)
        rows = torch.where(pairs.get_valid_mask(), pairs.rows, len(pairs.offsets))
        # Non-negative floats order as their bits do, so one integer sort covers both keys.
        order = ((rows.long() + 1 << 31) - 1 - pairs.pre_activations.view(torch.int32)).argsort(stable=True)
        return torch.empty_like(indexes).scatter_(0, order, indexes) - pairs.offsets[pairs.rows]

    def decode_pairs(self, offsets: Tensor, latents: Tensor, values: Tensor, matrix: WeightMatrix) -> Tensor:
        """[n, d]: for each token, the sum of its latents' rows, weighted by `values`."""
        return _sum_weighted_rows(offsets, latents, values, matrix.weight)

    def group_by_latent(self, pairs: Pairs, width: int) -> LatentGroups:
        sorted_latents, order = torch.where(pairs.pre_activations > 0, pairs.latents, width).sort(stable=True)
        return LatentGroups(compute_offsets(sorted_latents, width), order)

    def sum_by_latent(self, groups: LatentGroups, values: Tensor) -> Tensor:
        """[m]: each latent's sum of `values` [pairs]."""
        order = groups.order[: int(groups.offsets[-1])]
        return _sum_weighted_rows(groups.offsets, order, values[order], values.new_ones(len(values) + 1, 1))[:, 0]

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
        """One Adam step on `matrix`, whose row j has the gradient sum(values[p] * vectors[rows[p]]) over j's pairs p.

        With `unit_norm`, rows keep a norm of 1, and the result [pairs] is each pair's vector . row from before the
        step, which for a decoder is the gradient of the codes.
        """
        weight = matrix.weight
        dot_products = torch.zeros_like(values)
        if adam.halted:
            return dot_products
        order = groups.order[: int(groups.offsets[-1])]
        gradient = _sum_weighted_rows(groups.offsets, rows[order], values[order], vectors)
        if unit_norm:
            sorted_latents = torch.repeat_interleave(groups.offsets.diff())
            tile_size = max(1, MAX_TEMPORARY_ELEMENTS // weight.shape[1])
            for pair_indexes, latents in zip(order.split(tile_size), sorted_latents.split(tile_size), strict=True):
                dot_products[pair_indexes] = torch.linalg.vecdot(vectors[rows[pair_indexes]], weight[latents])
            gradient -= torch.linalg.vecdot(gradient, weight)[:, None] * weight
        first_moment, second_moment, column_factors = matrix.adam_state
        mean_gradient = first_moment.float().lerp_(gradient, 1 - adam.beta1)
        first_moment.copy_(mean_gradient)
        gradient *= column_factors
        second_moment.lerp_(torch.linalg.vecdot(gradient, gradient) / weight.shape[1], 1 - adam.beta2)
        row_factors = adam.step_size / (second_moment.sqrt() + adam.epsilon)
        weight.addcmul_(mean_gradient * column_factors, row_factors[:, None], value=-1)
        if unit_norm:
            normalize(weight, out=weight)
        return dot_products


def apply_adam_step(
    weight: Tensor, gradient: Tensor, first_moment: Tensor, second_moment: Tensor, adam: AdamSettings
) -> None:
    first_moment.lerp_(gradient, 1 - adam.beta1)
    second_moment.mul_(adam.beta2).addcmul_(gradient, gradient, value=1 - adam.beta2)
    weight.addcdiv_(first_moment * adam.step_size, second_moment.sqrt().add_(adam.epsilon), value=-1)


def compute_offsets(sorted_keys: Tensor, count: int) -> Tensor:
    """[count + 1] int32: the left insertion index in `sorted_keys` of each of 0..count."""
    keys = torch.arange(count + 1, dtype=sorted_keys.dtype, device=sorted_keys.device)
    return torch.searchsorted(sorted_keys, keys, out_int32=True)


def _sum_weighted_rows(offsets: Tensor, indexes: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    return embedding_bag(
        indexes.int(), table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
