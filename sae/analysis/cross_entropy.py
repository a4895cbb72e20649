"""Next-token cross-entropy with a hook point unchanged, replaced by its reconstruction, and set to zero."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae.analysis.sequence_losses import SequenceLosses
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.rows import require_finite_activations
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall
from sae.models.language_model import LanguageModel
from sae.models.module_overrides import override_forward
from sae.models.output_head import OutputHead
from sae.models.precision import DTYPES
from sae.models.token_batch import TokenBatch

LOGIT_CHUNK_POSITIONS = 128  # positions whose logits are in memory at once

Reconstruct = Callable[[Tensor, Tensor], Tensor]
"""Maps inputs [n, d] and targets [n, d] to a reconstruction [n, d]."""
BlockOutputs = dict[nn.Module, Any]
"""The outputs of blocks on one batch, before any splice."""


class CrossEntropyAccumulator:
    """Sums the three losses of each dictionary over right-padded batches.

    `origins` and `reconstructors` have one entry per dictionary. The origins share a context and a BOS convention.
    """

    def __init__(self, model: LanguageModel, origins: Sequence[Origin], reconstructors: Sequence[Reconstruct]):
        self.prediction_count = 0
        self.sequence_losses = [SequenceLosses(model) for _ in origins]
        self._model = model
        self._reconstructors = reconstructors
        self._head = OutputHead(model)
        hook_points = [HookPoint.from_origin(origin) for origin in origins]
        # Deepest first, since the clean pass from there runs the fewest blocks.
        self._dictionary_indexes = {
            hook_point: [index for index, other in enumerate(hook_points) if other == hook_point]
            for hook_point in sorted(dict.fromkeys(hook_points), key=_count_earlier_blocks, reverse=True)
        }
        # `auto` captures in fp32 and continues in 16 bits. A clean pass must switch where its spliced pass does, so
        # that their difference is the dictionary's effect and not the precision's.
        self._shares_clean_pass = not model.is_precision_automatic or DTYPES[model.precision] == model.model.dtype
        # On the host, since some devices have no float64.
        self._totals = torch.zeros(len(origins), 3, dtype=torch.float64)
        self._shared_ablated_states = self._compute_shared_ablated_states(origins[0])
        self._deferred_predictions: list[Tensor] = []  # each [2, n]: positions and targets, for the shared states

    def add_batch(self, batch: TokenBatch) -> None:
        model = self._model
        length = batch.input_ids.shape[1]
        content_mask = model.get_content_mask(batch)
        has_next_token = nn.functional.pad(batch.attention_mask[:, 1:], (0, 1))
        row_indexes = content_mask.flatten().nonzero()[:, 0]
        scored_indexes = (content_mask & has_next_token).flatten().nonzero()[:, 0]
        targets = batch.input_ids.flatten()[scored_indexes + 1]
        prediction_counts = (content_mask & has_next_token).sum(1)
        self.prediction_count += len(scored_indexes)
        # A special token is not ablated, so its sequence differs from the shared states.
        is_deferred = bool(self._shared_ablated_states) and len(row_indexes) == int(has_next_token.sum())
        if is_deferred:
            self._deferred_predictions.append(torch.stack([scored_indexes % length, targets]))
        block_outputs: BlockOutputs = {}

        def compute_losses(hook_point: HookPoint, replacement: Tensor) -> Tensor:
            """[batch * positions] fp32, which is 0 where nothing is predicted."""
            states = self._compute_spliced_states(batch, hook_point, row_indexes, replacement, block_outputs)
            losses = torch.zeros(batch.input_ids.numel(), device=model.device)
            losses[scored_indexes] = self._compute_token_losses(states.flatten(0, 1)[scored_indexes], targets)
            return losses

        deepest_hook_point = next(iter(self._dictionary_indexes))
        with model.lock:
            with _memoize_earlier_blocks(model, deepest_hook_point, block_outputs):
                activations = model.capture_activations(batch, self._dictionary_indexes, exact=True)
            clean = None
            for hook_point, dictionary_indexes in self._dictionary_indexes.items():
                rows = activations.pop(hook_point).flatten(0, 1)[row_indexes]
                require_finite_activations(model, hook_point, rows)
                outputs = rows[:, -model.hidden_size :]
                if clean is None or not self._shares_clean_pass:
                    clean = compute_losses(hook_point, outputs)
                if is_deferred and hook_point in self._shared_ablated_states:
                    ablated = torch.zeros_like(clean)
                else:
                    ablated = compute_losses(hook_point, torch.zeros_like(outputs))
                for index in dictionary_indexes:
                    reconstruction = self._reconstructors[index](rows[:, : model.hidden_size], outputs)
                    losses = torch.stack([clean, compute_losses(hook_point, reconstruction), ablated])
                    sequence_totals = losses.cpu().double().view(3, -1, length).sum(2)
                    self._totals[index] += sequence_totals.sum(1)
                    added_losses = sequence_totals[1] - sequence_totals[0]
                    self.sequence_losses[index].add_batch(batch, added_losses, prediction_counts)

    def compute_metrics(self) -> list[dict[str, float | None]]:
        """The cross-entropy figures of each dictionary."""
        losses = self._compute_losses()
        if not losses.isfinite().all():
            raise InputError(f"{self._model.name} gives NaN or infinite logits in {self._model.precision}")
        return [
            {
                "delta_ce": spliced - clean,
                **sequence_losses.compute_metrics(),
                "ce_recovered": (ablated - spliced) / (ablated - clean) if ablated != clean else None,
                "ce_clean": clean,
                "ce_spliced": spliced,
                "ce_ablated": ablated,
            }
            for (clean, spliced, ablated), sequence_losses in zip(losses.tolist(), self.sequence_losses, strict=True)
        ]

    def _compute_token_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """[n] fp32: the cross-entropy of each of `targets` [n]."""
        product_rows = 256 if states.is_cpu else 2048
        softmax_rows = 8 if states.is_cpu else 2048  # few enough to stay in the CPU's cache
        losses = []
        for chunk_states, chunk_targets in zip(states.split(product_rows), targets.split(product_rows), strict=True):
            chunk_logits = self._head.compute_logits(chunk_states)
            for logits, tokens in zip(chunk_logits.split(softmax_rows), chunk_targets.split(softmax_rows), strict=True):
                losses.append(nn.functional.cross_entropy(logits.float(), tokens, reduction="none"))
        return torch.cat(losses)

    def _compute_losses(self) -> Tensor:
        """[dictionaries, 3]: the clean, spliced and ablated cross-entropy, in nats per token."""
        totals = self._totals.clone()
        if not self._deferred_predictions:
            return totals / self.prediction_count
        positions, targets = torch.cat(self._deferred_predictions, 1)
        for hook_point, ablated_states in self._shared_ablated_states.items():
            for chunk_index, states in enumerate(ablated_states.split(LOGIT_CHUNK_POSITIONS)):
                log_probabilities = self._head.compute_logits(states).float().log_softmax(-1)
                in_chunk = positions // LOGIT_CHUNK_POSITIONS == chunk_index
                target_log_probabilities = log_probabilities[
                    positions[in_chunk] % LOGIT_CHUNK_POSITIONS, targets[in_chunk]
                ]
                totals[self._dictionary_indexes[hook_point], 2] -= target_log_probabilities.cpu().double().sum()
        return totals / self.prediction_count

    def _compute_spliced_states(
        self, batch: TokenBatch, hook_point: HookPoint, row_indexes: Tensor, rows: Tensor, block_outputs: BlockOutputs
    ) -> Tensor:
        """The head's inputs [batch, positions, ...], with `rows` at these indexes of the flattened hook point."""

        def splice_rows(call: HookCall) -> Tensor:
            return call.outputs.flatten(0, 1).index_copy(0, row_indexes, rows.to(call.outputs)).view_as(call.outputs)

        with (
            self._model.lock,
            _memoize_earlier_blocks(self._model, hook_point, block_outputs),
            self._model.use_precision(exact=True),
            self._head.defer_projection(),
            self._model.register_intervention(hook_point, splice_rows),
        ):
            return self._model.compute_logits(batch)

    def _compute_shared_ablated_states(self, origin: Origin) -> dict[HookPoint, Tensor]:
        """Each [context, ...]: zeroing the residual stream erases the text, so one ablated pass serves every sequence.

        A hook point is omitted if two sequences give different states, as in a model with an embedding for each block.
        """
        model = self._model
        # Without a BOS, position 0 holds a token of the text, and it is not ablated.
        if not model.get_prefix_length(origin):
            return {}
        context = origin.context
        indexes = torch.arange(2 * context).view(2, context)
        token_ids = indexes % model.vocabulary_size
        token_ids[:, 0] = model.add_special_tokens([], origin)[0]
        batch = model.create_batch(token_ids.tolist())
        row_indexes = indexes[:, 1:].flatten().to(model.device)
        zeros = torch.zeros(len(row_indexes), model.hidden_size)
        block_outputs: BlockOutputs = {}
        shared_states = {}
        for hook_point in self._dictionary_indexes:
            if hook_point.site == "resid":
                first, second = self._compute_spliced_states(batch, hook_point, row_indexes, zeros, block_outputs)
                if torch.allclose(first, second):
                    shared_states[hook_point] = first
        return shared_states


def _count_earlier_blocks(hook_point: HookPoint) -> int:
    """The number of blocks that a splice at `hook_point` does not affect."""
    return hook_point.layer + 1 if hook_point.site == "resid" else hook_point.layer


@contextmanager
def _memoize_earlier_blocks(model: LanguageModel, hook_point: HookPoint, outputs: BlockOutputs) -> Iterator[None]:
    """Take the output of each block before `hook_point` from `outputs`, or else run the block and store it there."""
    block_count = _count_earlier_blocks(hook_point)
    if getattr(model.model.config.get_text_config(), "num_kv_shared_layers", 0):
        block_count = 0  # later blocks read keys that the earlier ones store in each pass

    def run_once(block: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        if block not in outputs:
            outputs[block] = forward(*args, **kwargs)
        return outputs[block]

    with ExitStack() as stack:
        for block in model.blocks[:block_count]:
            stack.enter_context(override_forward(block, partial(run_once, block, block.forward)))
        yield
