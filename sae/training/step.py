"""One training step. It has no host synchronization, so a CUDA graph can capture it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sae import distributed
from sae.kernels.reference import Kernels, apply_adam_step, compute_offsets
from sae.kernels.types import AdamSettings, Pairs
from sae.training.batch import TrainingBatch
from sae.training.rules import Rule
from sae.training.scaling import Scaling

ADAM_BETA1 = 0.7
ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-5  # negligible, since gradients are sums over the batch, not means
BIAS_STEP_MULTIPLIER = 4.0  # biases and thresholds change by more than one entry of a unit-norm row does
NON_FINITE_SENTINEL = 1 << 62  # replaces the pair count, so that one comparison halts for either cause


class StepOutput(NamedTuple):
    """`batch` is raw. In scaled units, `inputs`, `targets` and `errors` are [n, d], and `codes` is [pairs]."""

    batch: TrainingBatch
    inputs: Tensor
    targets: Tensor
    errors: Tensor
    codes: Tensor


class StepValidator:
    """Halts all updates, from the first step whose pairs exceed the capacity or whose batch is not finite."""

    def __init__(self, device: torch.device):
        self._counters = torch.zeros(2, dtype=torch.int64, device=device)
        self._completed_count, self._max_pair_count = self._counters
        self.halted = torch.zeros((), dtype=torch.bool, device=device)

    def validate_step(self, pair_count: Tensor, is_finite: Tensor, capacity: int) -> None:
        pair_count = distributed.all_reduce_max(torch.where(is_finite, pair_count.long(), NON_FINITE_SENTINEL))
        maximum = self._max_pair_count
        torch.where(self.halted, maximum, pair_count.maximum(maximum), out=maximum)
        torch.gt(maximum, capacity, out=self.halted)
        self._completed_count += ~self.halted

    def pop_counters(self) -> list[int]:
        """Synchronize with the device. Returns the completed steps and the maximum pair count since the last call."""
        counters = self._counters.tolist()
        self._counters.zero_()
        self.halted.zero_()
        return counters


def run_step(
    batch: TrainingBatch,
    step_size: Tensor,
    capacity: int,
    rule: Rule,
    scaling: Scaling,
    kernels: Kernels,
    validator: StepValidator,
) -> StepOutput:
    """Update `rule.state` from one batch of at most `capacity` candidate pairs. `step_size` is a device scalar."""
    state = rule.state
    adam = AdamSettings(step_size, validator.halted, ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON)
    previous_buffer = state.flat_buffer.clone()
    scaled, is_finite = scaling.scale_batch(batch)
    inputs = kernels.convert_rows(scaled.inputs)

    pairs = kernels.screen_pairs(inputs, state.encoder, state.b_enc, rule.compute_floor(), rule.k, capacity)
    validator.validate_step(pairs.candidate_count, is_finite, capacity)
    pairs = rule.select_pairs(pairs, kernels)
    codes = rule.compute_codes(pairs)
    errors, output_gradients, gradient_rows = _compute_errors(pairs, codes, scaled.targets, rule, kernels)

    groups = kernels.group_by_latent(pairs, len(state.b_enc))
    vectors = kernels.convert_rows(output_gradients.view(-1, rule.plan.d))
    code_gradients = kernels.update_weights(groups, gradient_rows, codes, vectors, state.decoder, adam, unit_norm=True)
    pair_gradients = rule.compute_gradients(pairs, codes, code_gradients)
    kernels.update_weights(groups, pairs.rows, pair_gradients["b_enc"], inputs, state.encoder, adam, unit_norm=False)
    for name, gradients in pair_gradients.items():
        state.gradients[name].copy_(kernels.sum_by_latent(groups, gradients))
    torch.sum(output_gradients[:, 0], 0, out=state.gradients["b_dec"])
    bias_adam = adam._replace(step_size=step_size * BIAS_STEP_MULTIPLIER)
    apply_adam_step(
        state.flat_parameters, state.flat_gradients, state.flat_first_moments, state.flat_second_moments, bias_adam
    )

    state.inactive_token_counts.add_(batch.row_count).mul_(rule.find_inactive_latents(groups, codes, kernels))
    rule.update_l0_controller(codes, batch.row_count)
    torch.where(validator.halted, previous_buffer, state.flat_buffer, out=state.flat_buffer)
    return StepOutput(batch, inputs, scaled.targets, errors, codes)


def _compute_errors(
    pairs: Pairs, codes: Tensor, targets: Tensor, rule: Rule, kernels: Kernels
) -> tuple[Tensor, Tensor, Tensor]:
    """The errors [n, d], the gradients [n, segments, d] of each segment's output, and each pair's row among those.

    A segment is the latents between two of the rule's prefix widths. Without prefixes there is one segment.
    """
    state = rule.state
    if rule.prefix_widths is None:
        errors = distributed.all_reduce_sum(kernels.decode_pairs(pairs.offsets, pairs.latents, codes, state.decoder))
        errors.add_(state.b_dec).sub_(targets)
        return errors, errors[:, None], pairs.rows

    row_count, d = targets.shape
    segment_count = len(rule.prefix_widths) + 1
    output_count = row_count * segment_count
    segments = torch.bucketize(pairs.latents + state.shard.start, rule.prefix_widths, right=True).int()
    output_rows = pairs.rows * segment_count + segments
    offsets = compute_offsets(torch.where(pairs.get_valid_mask(), output_rows, output_count), output_count)
    outputs = distributed.all_reduce_sum(kernels.decode_pairs(offsets, pairs.latents, codes, state.decoder))
    # In place: a cumulative sum gives each prefix's error, then a reverse one sums the errors that a segment is in.
    sums = outputs.view(row_count, segment_count, d)
    sums[:, 0].add_(state.b_dec).sub_(targets)
    for segment in range(1, segment_count):
        sums[:, segment] += sums[:, segment - 1]
    errors = sums[:, -1].clone()
    for segment in reversed(range(1, segment_count)):
        sums[:, segment - 1] += sums[:, segment]
    return errors, sums, output_rows
