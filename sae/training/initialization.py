"""The initial weights. They already give the target L0, because a step with dense codes has no speed advantage."""

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from sae.training.batch import TrainingBatch
from sae.training.config import TrainingPlan

DATA_WEIGHT = 0.8  # of the data row in an initial decoder row
NOISE_WEIGHT = 0.6
WHITENING_RIDGE = 0.3  # bounds the gain of low-variance directions
CALIBRATION_ROW_COUNT = 2048  # rows that measure the initial density
SCALE_FIT_ROW_COUNT = 256
MAX_DENSE_ELEMENTS = 1 << 22  # bounds each tensor of rows x latents
LATENT_CHUNK_SIZE = 4096  # latents initialized at a time; the first chunk represents all in the calibration


def create_initial_tensors(plan: TrainingPlan, sample: TrainingBatch, has_jump: bool) -> dict[str, Tensor]:
    """Tensors for `TrainingState.load_tensors`, from a scaled `sample` on the CPU.

    With `has_jump`, codes start at a threshold instead of 0.
    """
    calibration_row_count = min(CALIBRATION_ROW_COUNT, -(-sample.row_count // 2))
    encoder, decoder, deviations = _sample_directions(plan, sample, calibration_row_count)

    calibration_rows = sample.inputs[:calibration_row_count]
    z_scores = (calibration_rows @ encoder[:LATENT_CHUNK_SIZE].T).div_(deviations[:LATENT_CHUNK_SIZE]).flatten()
    density = min(plan.config.l0 / plan.width, 0.5)
    active_count = max(1, round(density * len(z_scores)))
    z_scores.numpy().partition(-active_count)  # in place; torch's topk allocates 4 times the input
    cutoffs = deviations * z_scores[-active_count]
    mean_cutoff = cutoffs.mean().clamp_min(0.1)

    # Fit the encoder's scale by least squares.
    fit_rows = sample.inputs[:SCALE_FIT_ROW_COUNT]
    reconstruction = torch.empty_like(fit_rows)
    chunk_size = max(1, MAX_DENSE_ELEMENTS // plan.width)
    # Results that were allocated between the chunks' temporaries would fragment the heap.
    for rows, output in zip(fit_rows.split(chunk_size), reconstruction.split(chunk_size), strict=True):
        margins = (rows @ encoder.T).sub_(cutoffs)
        is_inactive = margins <= 0
        torch.mm(margins.add_(has_jump * mean_cutoff).masked_fill_(is_inactive, 0), decoder, out=output)
    correlation = (reconstruction * sample.targets[:SCALE_FIT_ROW_COUNT]).sum()
    scale = (correlation / reconstruction.square().sum().clamp_min(1e-9)).clamp(0.02, 1.5)

    coefficient = torch.tensor(plan.config.l1 or float(scale * mean_cutoff))
    threshold = has_jump * coefficient.expand(plan.width)
    return {
        "encoder": encoder.mul_(scale),
        "decoder": decoder,
        "b_enc": threshold - scale * cutoffs,
        "threshold": threshold,
        "control": torch.stack([coefficient.log(), coefficient]),
    }


def _sample_directions(
    plan: TrainingPlan, sample: TrainingBatch, calibration_row_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The encoder and decoder [width, d], and the standard deviation [width] of each latent's pre-activation."""
    generator = torch.Generator().manual_seed(plan.config.seed)
    # A latent is active on its own source row, so source rows must not be calibration rows.
    source_row_count = max(1, sample.row_count - calibration_row_count)
    source_rows = sample.row_count - 1 - torch.randperm(plan.width, generator=generator) % source_row_count
    decoder = torch.randn(plan.width, plan.d, generator=generator)  # noise, overwritten one chunk at a time
    variances, axes = torch.linalg.eigh((sample.inputs.T @ sample.inputs / sample.row_count).double())
    variances = variances.float().clamp_min(0)
    axes = axes.float()

    encoder = torch.empty_like(decoder)
    deviations = torch.empty(plan.width)
    for start in range(0, plan.width, LATENT_CHUNK_SIZE):
        chunk = slice(start, start + LATENT_CHUNK_SIZE)
        noise = normalize(decoder[chunk]).mul_(NOISE_WEIGHT)
        directions = [_mix_with_noise(rows[source_rows[chunk]], noise) for rows in sample.tensors]
        decoder[chunk] = directions[-1]
        # Whiten the initial encoder, which it would otherwise have to learn.
        rotated = directions[0] @ axes
        whitened = rotated * (variances + WHITENING_RIDGE).rsqrt()
        whitened /= vecdot(whitened, rotated)[:, None]
        encoder[chunk] = whitened @ axes.T
        deviations[chunk] = (whitened.square() @ variances).sqrt().clamp_min(1e-3)
    return encoder, decoder, deviations


def _mix_with_noise(rows: Tensor, noise: Tensor) -> Tensor:
    return normalize(normalize(rows).mul_(DATA_WEIGHT).add_(noise))
