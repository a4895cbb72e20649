"""The units of training: activations centred, with a mean square of 1, so one recipe fits every model and site."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae.errors import InputError
from sae.training.batch import TrainingBatch
from sae.training.dominant_variances import count_dominant_variances
from sae.training.outlier_directions import OutlierDirections, compute_typical_norm, fit_outlier_directions

OUTLIER_NORM_RATIO = 8.0  # to the typical norm; one row of 100 times that norm would outweigh 10,000 others
MAX_EXTREME_DIMENSION_FRACTION = 1 / 4
REDUCED_TOTAL_VARIANCE_RATIO = 0.1  # of all extreme dimensions after scaling, to all the others
MOMENT_CHUNK_SIZE = 128  # columns converted to fp64 at a time


@dataclass(frozen=True)
class Scaling:
    """`mean` and `scale` are [d], or for a transcoder [2d]: the inputs' columns, then the targets'."""

    mean: Tensor
    scale: Tensor
    """One factor for the inputs and one for the targets. A dimension of extreme variance has a smaller one."""
    outliers: OutlierDirections | None = None
    """Projected out between centring and scaling. A transcoder has none."""

    @classmethod
    def fit(cls, sample: TrainingBatch, max_reserved_count: int = 0) -> "Scaling":
        """Estimate the scaling from `sample`, on the CPU, with at most `max_reserved_count` reserved latents."""
        d = sample.inputs.shape[1]
        rows = (torch.cat(sample.tensors, dim=1) if sample.is_transcoder else sample.inputs).float()
        if not all(bound.isfinite() for bound in rows.aminmax()):
            raise InputError("the activations hold NaN or infinite values")
        median = rows.median(0).values
        norms = _compute_distances(rows, median)
        if not norms.any():
            raise InputError("the activations are all the same, so there is nothing to learn")

        outliers = None
        if not sample.is_transcoder and (result := fit_outlier_directions(rows - median, max_reserved_count // 2)):
            outliers, mean_offset = result
            center = median + mean_offset
            rows = rows - center
            outliers.project_rows(rows)
            rows += center
            norms = _compute_distances(rows, rows.median(0).values)

        is_inlier = norms <= OUTLIER_NORM_RATIO * compute_typical_norm(norms)
        chunks = rows.split(MOMENT_CHUNK_SIZE, dim=1)
        moments = [torch.var_mean(chunk[is_inlier].double(), dim=0, correction=0) for chunk in chunks]
        variances, mean = map(torch.cat, zip(*moments, strict=True))
        scale = torch.cat([_compute_scale(part) for part in variances.split(d)])
        return cls(mean.float(), scale.float(), outliers)

    @property
    def reserved_count(self) -> int:
        """The number of latents that reconstruct the outlier directions, and are not trained."""
        return len(self.outliers.b_enc) if self.outliers else 0

    def to(self, device: torch.device) -> "Scaling":
        outliers = OutlierDirections(*(tensor.to(device) for tensor in self.outliers)) if self.outliers else None
        return Scaling(self.mean.to(device), self.scale.to(device), outliers)

    def scale_batch(self, batch: TrainingBatch) -> tuple[TrainingBatch, Tensor]:
        """The scaled fp32 batch, with outliers reduced to the typical norm, and whether every value is finite."""
        d = batch.inputs.shape[1]
        rows = self.mean.new_empty(batch.row_count, len(self.mean))
        for tensor, mean, columns in zip(batch.tensors, self.mean.split(d), rows.split(d, dim=1), strict=True):
            torch.sub(tensor, mean, out=columns)
        if self.outliers:
            self.outliers.project_rows(rows)
        rows.mul_(self.scale)
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        norm_ratios = norms / rows.shape[1] ** 0.5
        rows.div_(torch.where(norm_ratios > OUTLIER_NORM_RATIO, norm_ratios, 1))
        return TrainingBatch.from_rows(rows, d), norms.max() < torch.inf

    def restore_outputs(self, batch: TrainingBatch, scaled_outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The raw reconstruction [n, d] of `batch` given the trained latents', and the count of reserved codes."""
        d = scaled_outputs.shape[1]
        outputs = torch.addcdiv(self.mean[-d:], scaled_outputs, self.scale[-d:])
        if not self.outliers:
            return outputs, outputs.new_zeros(())
        codes = self.outliers.encode_rows(batch.inputs.float() - self.mean)
        return outputs.addmm_(codes, self.outliers.decoder), codes.count_nonzero()


def _compute_distances(rows: Tensor, center: Tensor) -> Tensor:
    """[n] fp64, since the square of a finite fp32 value can overflow."""
    chunks = zip(rows.split(MOMENT_CHUNK_SIZE, dim=1), center.split(MOMENT_CHUNK_SIZE), strict=True)
    return torch.stack([(columns - offsets).double().norm(dim=1) for columns, offsets in chunks]).norm(dim=0)


def _compute_scale(variances: Tensor) -> Tensor:
    """[d]: the factors that give a mean variance of 1. They differ only if a few dimensions hold most of it."""
    d = len(variances)
    sorted_variances = variances.sort(descending=True).values
    max_count = int(MAX_EXTREME_DIMENSION_FRACTION * d)
    other_totals = sorted_variances.flip(0).cumsum(0).flip(0)[1 : max_count + 1]
    reduced_variances = variances
    if count := count_dominant_variances(sorted_variances[:max_count], other_totals, d):
        other_total = other_totals[count - 1]
        limit = torch.maximum(REDUCED_TOTAL_VARIANCE_RATIO * other_total / count, sorted_variances[count])
        reduced_variances = variances.clamp_max(limit)
    reductions = torch.where(reduced_variances < variances, reduced_variances / variances, 1).sqrt()
    return reductions * reduced_variances.mean().clamp_min(1e-60).rsqrt()
