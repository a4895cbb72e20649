"""Every tensor that a step updates, for this rank's shard of the latents."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sae import distributed
from sae.kernels.types import WeightMatrix

PARAMETER_NAMES = ("encoder", "b_enc", "decoder", "b_dec", "threshold")
COLUMN_MOMENT_DECAY = 0.9  # per synchronization
MIN_COLUMN_RATIO = 1e-3  # bounds the steps in a column that hardly varies
CPU_CHUNK_ROWS = 256


class TrainingState:
    """The two weight matrices, and all vectors as views of `flat_buffer`, so one operation updates or restores them.

    The keys of `tensors` are the names in a checkpoint file; `.mean` and `.square` are Adam's two moments. A
    matrix's second moment is factored into one value per row and one per column, the latter in `columns`.
    """

    def __init__(self, width: int, d: int, device: torch.device, moment_dtype: torch.dtype = torch.float32):
        self.width = width
        self.shard = distributed.get_shard_slice(width)
        latent_count = self.shard.stop - self.shard.start
        self.encoder = _allocate_matrix(latent_count, d, device, moment_dtype)
        self.decoder = _allocate_matrix(latent_count, d, device, moment_dtype)

        vector_sizes = {"b_enc": latent_count, "threshold": latent_count, "b_dec": d}
        parameter_count = sum(vector_sizes.values())
        self.flat_buffer = torch.zeros(4 * parameter_count + latent_count + 2, device=device)
        *flat_vectors, self.inactive_token_counts, controller = self.flat_buffer.split(
            [parameter_count] * 4 + [latent_count, 2]
        )
        self.flat_parameters, self.flat_first_moments, self.flat_second_moments, self.flat_gradients = flat_vectors
        parameters, first_moments, second_moments, self.gradients = (
            dict(zip(vector_sizes, vector.split(list(vector_sizes.values())), strict=True)) for vector in flat_vectors
        )
        self.b_enc = parameters["b_enc"]
        self.threshold = parameters["threshold"]
        self.b_dec = parameters["b_dec"]
        self.controller_integral, self.coefficient = controller

        for name, matrix in (("encoder", self.encoder), ("decoder", self.decoder)):
            parameters[name] = matrix.weight
            first_moments[name], second_moments[name], _ = matrix.adam_state
        self.column_moments = torch.zeros(2, d, device=device)
        self.tensors = parameters | {"silent": self.inactive_token_counts, "control": controller}
        self.tensors["columns"] = self.column_moments
        for name in parameters:
            self.tensors[f"{name}.mean"] = first_moments[name]
            self.tensors[f"{name}.square"] = second_moments[name]

    def gather_tensors(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """The named tensors (by default all) of the whole dictionary, on the CPU. Every rank must call this."""
        shards = {name: self.tensors[name].cpu() for name in names or self.tensors}
        return {
            name: shard if _is_replicated(name) else distributed.all_gather_rows(shard)
            for name, shard in shards.items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Copy this rank's shard from tensors of the whole dictionary."""
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor if _is_replicated(name) else tensor[self.shard])
        self.encoder.copies.clear()
        self.decoder.copies.clear()
        self._set_column_factors()

    def update_column_moments(self) -> None:
        """Add the first moments' squares, which spares the kernels a sum across rows. Every rank must call this."""
        squares = torch.stack([_sum_column_squares(matrix.adam_state[0]) for matrix in (self.encoder, self.decoder)])
        self.column_moments.mul_(COLUMN_MOMENT_DECAY).add_(distributed.all_reduce_sum(squares))
        self._set_column_factors()

    def _set_column_factors(self) -> None:
        for moments, matrix in zip(self.column_moments, (self.encoder, self.decoder), strict=True):
            matrix.adam_state[2].copy_(compute_column_factors(moments))  # in place, for a CUDA graph


def compute_column_factors(column_moments: Tensor) -> Tensor:
    """[d]: 1 for a column of the mean moment, and for all columns before the first update."""
    ratios = (column_moments / column_moments.mean()).nan_to_num(1.0)
    return (ratios + MIN_COLUMN_RATIO).rsqrt()


def get_tensor_shapes(width: int, d: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that `gather_tensors` returns."""
    shapes = {"encoder": (width, d), "decoder": (width, d), "b_enc": (width,), "threshold": (width,), "b_dec": (d,)}
    first_moments = {f"{name}.mean": shape for name, shape in shapes.items()}
    second_moments = {f"{name}.square": shape[:1] for name, shape in shapes.items()}
    return shapes | first_moments | second_moments | {"silent": (width,), "control": (2,), "columns": (2, d)}


def _sum_column_squares(matrix: Tensor) -> Tensor:
    """[d] fp32, without an fp32 copy of `matrix` [m, d]."""
    if not matrix.is_cpu:  # CUDA's reduction converts bf16 as it reads, whereas the CPU's copies its input
        return torch.linalg.vector_norm(matrix, dim=0, dtype=torch.float32).square()
    total = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)
    for rows in matrix.split(CPU_CHUNK_ROWS):
        total += rows.float().square().sum(0)
    return total


def _allocate_matrix(latent_count: int, d: int, device: torch.device, moment_dtype: torch.dtype) -> WeightMatrix:
    weight = torch.zeros(latent_count, d, device=device)
    return WeightMatrix(
        weight, torch.zeros_like(weight, dtype=moment_dtype), weight.new_zeros(latent_count), weight.new_ones(d)
    )


def _is_replicated(name: str) -> bool:
    return name.startswith(("b_dec", "control", "columns"))
