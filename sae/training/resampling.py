"""Resample dead latents from high-error rows."""

from torch.nn.functional import normalize

from sae.training.initialization import MAX_DENSE_ELEMENTS
from sae.training.step_runner import StepRunner

RESAMPLING_END_FRACTION = 0.7  # of the run; a resampled latent needs the remainder to converge
DEAD_AFTER_MEAN_INTERVALS = 100  # times the mean number of tokens between a latent's codes
DEAD_AFTER_RUN_FRACTION = 0.02  # so that a long run keeps its rare features
ENCODER_ROW_NORM = 0.7  # about that of a trained row


def resample_dead_latents(runner: StepRunner, step: int, is_transcoder: bool) -> None:
    """Set each dead latent's direction to the residual of a high-error row of the latest batch."""
    plan = runner.rule.plan
    state = runner.rule.state
    if step >= RESAMPLING_END_FRACTION * plan.step_count or runner.output is None:
        return
    density = min(plan.config.l0 / plan.width, 1)
    max_inactive_tokens = max(
        DEAD_AFTER_MEAN_INTERVALS / density, DEAD_AFTER_RUN_FRACTION * plan.step_count * plan.batch_size
    )
    dead_latents = (state.inactive_token_counts > max_inactive_tokens).nonzero()[:, 0]
    if not len(dead_latents):
        return

    inputs = runner.output.inputs.float()
    errors = runner.output.errors
    high_error_rows = errors.norm(dim=1).topk(-(-len(inputs) // 2)).indices
    # A latent's source row depends only on its id, so the choice is the same for any number of ranks.
    source_rows = high_error_rows[(dead_latents + state.shard.start) % len(high_error_rows)]
    decoder_rows = normalize(-errors[source_rows])
    encoder_rows = ENCODER_ROW_NORM * (normalize(inputs[source_rows]) if is_transcoder else decoder_rows)
    # The bias starts each latent at about half the mean density.
    active_row_count = min(len(inputs), max(2, round(len(inputs) * density / 2)))
    cutoffs = encoder_rows.new_empty(len(dead_latents))
    chunk_size = max(1, MAX_DENSE_ELEMENTS // len(inputs))
    for rows, output in zip(encoder_rows.split(chunk_size), cutoffs.split(chunk_size), strict=True):
        output.copy_((inputs @ rows.T).topk(active_row_count, dim=0).values[-1])

    state.encoder.weight[dead_latents] = encoder_rows
    state.decoder.weight[dead_latents] = decoder_rows
    state.b_enc[dead_latents] = state.threshold[dead_latents] - cutoffs
    state.inactive_token_counts[dead_latents] = 0
    runner.kernels.refresh_copies(state.encoder)
    runner.kernels.refresh_copies(state.decoder)
