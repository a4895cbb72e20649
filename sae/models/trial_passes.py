"""The forward passes on a fixed text that check a model's hook points and measure its head."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from sae.errors import InputError
from sae.models.architecture import get_max_positions
from sae.models.forward_pass import run_forward_pass
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookManager
from sae.models.logit_projection import LogitTransform, measure_logit_transform
from sae.models.module_overrides import use_eval_mode
from sae.models.precision import PrecisionPolicy
from sae.models.special_tokens import SpecialTokens
from sae.models.token_batch import TokenBatch
from sae.models.validation import find_problems, trace_blocks
from sae.side_effects import use_default_tensor_settings

TRIAL_TEXT = (
    "The ferry left at 6:40, half empty, and by noon the islands were behind us. “Is it always this calm?” she asked. "
    "In 1911 the town had 2,300 people and three schools.\n\ndef area(r):\n    return pi * r ** 2\n\nEnzymes lower "
    "the energy that a reaction needs, but they do not change its equilibrium."
)
LONG_SEQUENCE_LENGTH = 12  # the short sequence has half as many tokens

PaddingSide = Literal["left", "right"]


class TrialPasses:
    """Runs without the model's interventions, and remembers each hook point's result."""

    def __init__(
        self,
        hooks: HookManager,
        policy: PrecisionPolicy,
        blocks: nn.ModuleList,
        special_tokens: SpecialTokens,
        token_ids: list[int],
    ):
        """`token_ids` are those of `TRIAL_TEXT`."""
        self._model = hooks.model
        self._hooks = hooks
        self._policy = policy
        self._blocks = blocks
        self._special_tokens = special_tokens
        self._token_ids = token_ids
        self._problems: dict[PaddingSide, dict[HookPoint, str | None]] = {"left": {}, "right": {}}

    def find_problem(self, hook_point: HookPoint, padding_side: PaddingSide = "right") -> str | None:
        """Why the rows of `hook_point` would be wrong, or None. One trial covers all earlier hook points too."""
        problems = self._problems[padding_side]
        if hook_point not in problems:
            problems |= self._check_blocks(hook_point.layer, padding_side)
        return problems[hook_point]

    def measure_logit_transform(self, blocks_parent: nn.Module) -> LogitTransform | None:
        with self.isolate_model():
            return measure_logit_transform(
                self._model, blocks_parent, partial(run_forward_pass, self._model, self.create_batch([2]))
            )

    def create_batch(self, lengths: list[int], padding_side: PaddingSide = "right") -> TokenBatch:
        """Sequences of at most `lengths` tokens, special tokens included. Each starts one token later in the text."""
        prefix, suffix = self._special_tokens.get_affixes(None)
        sequences = []
        for start, length in enumerate(lengths):
            text_length = min(length, get_max_positions(self._model)) - len(prefix) - len(suffix)
            sequences.append([*prefix, *self._token_ids[start : start + text_length], *suffix])
        pad_id = self._special_tokens.pad_id
        return TokenBatch.from_token_ids(sequences, pad_id, padding_side=padding_side, device=self._model.device)

    @contextmanager
    def isolate_model(self) -> Iterator[None]:
        """Hold the lock, and run in evaluation mode, without gradients and without the open interventions."""
        with (
            use_default_tensor_settings(),
            self._hooks.suspend_interventions(),
            torch.no_grad(),
            use_eval_mode(self._model),
        ):
            yield

    def _check_blocks(self, last_layer: int, padding_side: PaddingSide) -> dict[HookPoint, str | None]:
        model = self._model
        long_length = min(LONG_SEQUENCE_LENGTH, get_max_positions(model))
        with self.isolate_model():
            padded_batch = self.create_batch([long_length // 2, long_length], padding_side)
            alone, padded = (
                trace_blocks(
                    self._run_model, self._blocks, batch, model.config.get_text_config().hidden_size, last_layer
                )
                for batch in (self.create_batch([long_length // 2]), padded_batch)
            )
            is_rounded = (
                model.dtype.itemsize < 4 or self._policy.is_rounding or torch.is_autocast_enabled(model.device.type)
            )
            return find_problems(alone, padded, padded_batch.attention_mask[0], is_rounded)

    def _run_model(self, batch: TokenBatch) -> Any:
        try:
            return run_forward_pass(self._model, batch)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            first_line = str(error).strip().partition("\n")[0]
            raise InputError(f"this {type(self._model).__name__} fails on a trial text: {first_line}") from error
