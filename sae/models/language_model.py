"""A language model whose activations can be captured and replaced at any number of hook points."""

import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sae.devices import select_device
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.models.architecture import get_max_positions, is_causal_model
from sae.models.capture import capture_in_current_precision
from sae.models.forward_pass import run_forward_pass
from sae.models.hook_points import HookPoint, require_layer_in_range
from sae.models.hooks import HookManager, InterventionFunction, InterventionHandle
from sae.models.loading import load_model_and_tokenizer, resolve_model_name, resolve_tokenizer_and_name
from sae.models.logit_projection import LogitTransform, project_directions
from sae.models.module_overrides import use_eval_mode
from sae.models.precision import DTYPES, PrecisionPolicy, require_precision, select_precision
from sae.models.sites import SiteModules, find_blocks, find_site_modules
from sae.models.special_tokens import SpecialTokens
from sae.models.token_batch import TokenBatch
from sae.models.trial_passes import TRIAL_TEXT, TrialPasses
from sae.models.weight_fingerprint import WeightFingerprint
from sae.progress import log_message
from sae.side_effects import use_default_tensor_settings

# Shared by all wrappers of one transformers model, by its id. Each value keeps its model, and so that id, alive.
_HOOK_MANAGERS: WeakValueDictionary[int, HookManager] = WeakValueDictionary()
_PRECISION_POLICIES: WeakValueDictionary[int, PrecisionPolicy] = WeakValueDictionary()
_REGISTRY_LOCK = threading.Lock()


class LanguageModel:
    """A transformers model with its tokenizer. Create one with `load` or `from_model`.

    Attributes:
        model: The ordinary transformers model.
        tokenizer: Its tokenizer.
        name: The hub id, or the absolute path of the model's directory.
        revision: The commit on the hub, or None for a directory or a wrapped model.
        is_causal: False for an encoder, such as BERT, which gives activations but no logits.
        hidden_size: The width d of the residual stream.
        vocabulary_size: The number of rows of the input embedding.
        layer_count: The number of blocks.
        max_positions: The longest sequence that the model accepts.
        has_own_bos: Whether the tokenizer has a BOS or CLS token. If so, sequences start with it by default.
        bos_token_id: That token, or else the tokenizer's EOS.
        special_token_ids: [n] int64, sorted, on the CPU.
        precision: `fp32`, `bf16` or `fp16`; the type of the blocks' products in `capture_activations`.
        blocks: The list of blocks.
        lock: A reentrant lock, held during every pass that this class runs and inside `use_precision`.
    """

    @use_default_tensor_settings()
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str,
        precision: str = "auto",
        hook_points: Iterable[HookPoint] = (),
        revision: str | None = None,
    ):
        require_precision(precision)
        config = model.config.get_text_config()
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.is_causal = is_causal_model(model.config)
        self.hidden_size: int = config.hidden_size
        self.vocabulary_size = len(model.get_input_embeddings().weight)
        self.max_positions = get_max_positions(model)
        self._special_tokens = SpecialTokens.from_tokenizer(tokenizer, self.is_causal, name)
        self.has_own_bos = self._special_tokens.has_own_bos
        self.bos_token_id = self._special_tokens.bos_id
        self.special_token_ids = self._special_tokens.ids
        self._fingerprint = WeightFingerprint(model)
        self._blocks_parent, self.blocks = find_blocks(model)
        self.layer_count = len(self.blocks)
        self._site_modules: dict[HookPoint, SiteModules] = {}
        with _REGISTRY_LOCK:
            self._hooks = _HOOK_MANAGERS.setdefault(id(model), HookManager(model))
            self.precision_policy = _PRECISION_POLICIES.setdefault(id(model), PrecisionPolicy(model, self.blocks))
        self.lock = self._hooks.lock
        trial_ids = self.tokenize_texts([TRIAL_TEXT])[0]
        self._trials = TrialPasses(self._hooks, self.precision_policy, self.blocks, self._special_tokens, trial_ids)

        hook_points = sorted(hook_points, reverse=True) or [HookPoint(self.layer_count - 1)]
        for hook_point in hook_points:  # the deepest first, since its trial covers the others
            self.require_hook_point(hook_point)
        self.is_precision_automatic = precision == "auto"
        trial_batch = self._trials.create_batch([self.max_positions])
        with self._trials.isolate_model():
            self.precision = select_precision(
                model,
                name,
                precision,
                self.precision_policy,
                lambda: self._capture_in_current_precision(trial_batch, hook_points).values(),
            )

    def __getstate__(self) -> dict[str, Any]:
        if self.has_interventions:
            raise InputError(f"cannot pickle or copy {self.name} while it has interventions; close them first")
        names = ("model", "tokenizer", "name", "precision", "revision", "is_precision_automatic")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = (state["model"], state["tokenizer"], state["name"], state["precision"])
        LanguageModel.__init__(self, *arguments, [HookPoint(-1)], state["revision"])
        self.is_precision_automatic = state["is_precision_automatic"]

    @classmethod
    @use_default_tensor_settings()
    def load(
        cls,
        name: str | Path,
        device: str | torch.device | None = None,
        precision: str = "auto",
        hook_points: Iterable[HookPoint] = (),
        revision: str | None = None,
    ) -> "LanguageModel":
        """Load a model, frozen and in evaluation mode. Code in its repository is never run.

        Args:
            name: A hub id or a directory.
            device: Default: CUDA when it is available, else the CPU.
            precision: `fp32`, `bf16`, `fp16`, or `auto` (the default) for the fastest whose activations on a trial
                text are within 3% of fp32's.
            hook_points: The hook points to check on a trial text, and where `auto` compares the activations.
                Default: the output of the last block. Any other hook point is checked when it is first used.
            revision: A commit, tag or branch on the hub. If it cannot be loaded, the default revision is, with a
                message. Default: None, the default revision.

        Raises:
            InputError: If the model cannot be loaded, does not fit in memory, is a sequence-to-sequence model, or
                fails the check at one of `hook_points`.
        """
        device = select_device(device)
        require_precision(precision)
        name = resolve_model_name(name)
        hook_points = list(hook_points)
        model, tokenizer, revision = load_model_and_tokenizer(name, device, precision, hook_points, revision)
        return cls(model, tokenizer, name, precision, hook_points, revision)

    @classmethod
    def from_model(
        cls, model: Any, tokenizer: Any = None, precision: str = "auto", hook_points: Iterable[HookPoint] = ()
    ) -> "LanguageModel":
        """Wrap a model that is already in memory, without changing it.

        All wrappers of one model share its interventions and its lock. Their passes run in evaluation mode, even if
        the model is in training mode.

        Args:
            model: A causal language model or an encoder of transformers, in fp32, bf16 or fp16.
            tokenizer: A tokenizer, or its hub id or directory. Default: the one at the model's `name_or_path`.
            precision: As for `load`. A 16-bit model runs in its own type.
            hook_points: As for `load`.

        Raises:
            InputError: If `model` is not such a model, has no tokenizer, or cannot run in `precision`.
        """
        tokenizer, name = resolve_tokenizer_and_name(model, tokenizer)
        return cls(model, tokenizer, name, precision, hook_points)

    @property
    def device(self) -> torch.device:
        """The model's device."""
        return self.model.device

    @property
    def fingerprint(self) -> str:
        """A hash of all of the current weights. Each access reads them."""
        fingerprint = self._fingerprint.compute()
        self.precision_policy.release_stale_weights(fingerprint)
        return fingerprint

    @cached_property
    def logit_transform(self) -> LogitTransform | None:
        """The scale and the soft cap around the output head. None for an encoder, or for any other transform."""
        return self._trials.measure_logit_transform(self._blocks_parent) if self.is_causal else None

    def matches_fingerprint(self, stored: str) -> bool:
        """Whether `stored` is a fingerprint of these weights, in any precision and in any version of the format."""
        return self._fingerprint.matches(stored)

    def require_causal(self, operation: str) -> None:
        """Raise `InputError`, naming `operation`, if the model is an encoder."""
        if not self.is_causal:
            raise InputError(f"{operation} needs a causal language model, but {self.name} is an encoder")

    @property
    def interventions(self) -> tuple[InterventionHandle, ...]:
        """The open interventions, in registration order."""
        return self._hooks.interventions

    @property
    def has_interventions(self) -> bool:
        """Whether any intervention is registered on the model."""
        with self.lock:  # another thread's capture is not an intervention
            return bool(self._hooks.interventions)

    def require_hook_point(self, hook_point: HookPoint) -> None:
        """Raise `InputError` if the model lacks `hook_point`, or a trial input shows that its rows would be wrong."""
        if hook_point in self._site_modules:
            return
        require_layer_in_range(hook_point, self.layer_count, self.name)
        modules = find_site_modules(self.blocks[max(hook_point.layer, 0)], hook_point.site)
        if modules is None:
            raise InputError(f"block {hook_point.layer} of {self.name} has no '{hook_point.site}' site; use 'resid'")
        if problem := self._trials.find_problem(hook_point):
            raise InputError(f"cannot use {hook_point.name} of {self.name}: {problem}")
        self._site_modules[hook_point] = modules

    def resolve_origin(self, origin: Origin | None) -> Origin:
        """Validate `origin`, and return it with this model's name, revision, fingerprint and BOS convention.

        Its context is at most `max_positions`. The fingerprint reads every weight, so avoid calling this per text.
        """
        hook_point = HookPoint.from_origin(origin)
        assert origin is not None
        self.require_hook_point(hook_point)
        self.get_window_length(origin)
        if origin.context > self.max_positions:
            log_message(f"{self.name} takes {self.max_positions} positions, so that is the context")
        return replace(
            origin,
            model=self.name,
            layer=hook_point.layer,
            context=operator.index(min(origin.context, self.max_positions)),
            prepend_bos=self.get_prefix_length(origin) > 0,
            revision=self.revision,
            model_fingerprint=self.fingerprint,
        )

    def add_special_tokens(self, token_ids: Iterable[int], origin: Origin | None = None) -> list[int]:
        """`token_ids` with a BOS, with CLS and SEP, or alone: as `origin` says, or else by the model's convention."""
        prefix, suffix = self._special_tokens.get_affixes(None if origin is None else origin.prepend_bos)
        return [*prefix, *token_ids, *suffix]

    def get_prefix_length(self, origin: Origin | None = None) -> int:
        """The number of tokens that `add_special_tokens` puts before a text: 0 or 1."""
        return len(self._special_tokens.get_affixes(None if origin is None else origin.prepend_bos)[0])

    def get_window_length(self, origin: Origin) -> int:
        """The number of a document's tokens in one sequence of `origin.context`."""
        added_count = len(self.add_special_tokens([], origin))
        min_context = max(2, added_count + 1)  # position 0 gives no row
        if origin.context < min_context:
            raise InputError(f"context must be at least {min_context}, got {origin.context}")
        return operator.index(min(origin.context, self.max_positions)) - added_count

    def tokenize_texts(self, texts: Iterable[str]) -> list[list[int]]:
        """The token ids of each of `texts`, without a leading BOS, even if the text starts with one."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # tokenizers reject a lone surrogate
        if not texts:
            return []
        encodings = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        sequences = []
        for token_ids in encodings.input_ids:
            start = 0
            while self.has_own_bos and start < len(token_ids) and token_ids[start] == self.bos_token_id:
                start += 1
            sequences.append(token_ids[start:])
        return sequences

    def create_batch(self, sequences: Sequence[Any], **options: Any) -> TokenBatch:
        """Pad `sequences`, which have their special tokens, on the model's device. `options` go to `from_token_ids`."""
        return TokenBatch.from_token_ids(sequences, self._special_tokens.pad_id, device=self.device, **options)

    def get_content_mask(self, batch: TokenBatch) -> Tensor:
        """[batch, positions] bool: the tokens of `batch` that are not first in their sequence, padding or special."""
        is_real = batch.attention_mask.bool()
        return is_real & (is_real.cumsum(-1) > 1) & ~self._special_tokens.compute_mask(batch.input_ids)

    def register_intervention(self, hook_point: HookPoint, function: InterventionFunction) -> InterventionHandle:
        """Replace the activations at a hook point in every pass, including direct calls of `model`.

        Interventions at one location apply in registration order.

        Args:
            hook_point: Where to intervene.
            function: Takes a `HookCall`, and returns the new outputs [batch, positions, d].

        Returns:
            A handle, which is also a context manager. Closing it removes the intervention.

        Raises:
            InputError: If the model lacks `hook_point` or fails the check there; during a pass, if `function`
                returns another shape.
        """
        self.require_hook_point(hook_point)
        return self._hooks.add_intervention(hook_point, self._site_modules[hook_point], self._special_tokens, function)

    def capture_activations(
        self, batch: TokenBatch, hook_points: Iterable[HookPoint], *, exact: bool = False
    ) -> dict[HookPoint, Tensor]:
        """Run one pass without gradients, and stop it after the deepest hook point. Interventions apply.

        Args:
            batch: The tokens, padded on either side.
            hook_points: Where to capture.
            exact: Use fp32 unless a precision was requested, since rounding changes which latents are active.
                Default: False, which uses `precision`.

        Returns:
            For each hook point, [batch, positions, d] fp32. A transcoder's has width 2d: the input, then the output.

        Raises:
            InputError: If the model lacks a hook point or fails the check there, or the batch is longer than
                `max_positions`.
        """
        hook_points = list(hook_points)
        for hook_point in hook_points:
            self.require_hook_point(hook_point)
            if batch.has_left_padding and (problem := self._trials.find_problem(hook_point, "left")):
                raise InputError(f"cannot use {hook_point.name} of {self.name} with left padding: {problem}")
        with ExitStack() as stack:
            if exact:
                stack.enter_context(self.use_precision(exact=True))
            if not exact or not self.is_precision_automatic:
                stack.enter_context(self.use_precision())
            return self._capture_in_current_precision(batch, hook_points)

    @contextmanager
    def use_precision(self, exact: bool = False) -> Iterator[None]:
        """Speed up calls of the model inside the block, which holds `lock`, in evaluation mode and without gradients.

        Blocks nest. An exact block inside a 16-bit one stays in 16 bits.

        Args:
            exact: If False (the default), the blocks' products run in `precision`; the residual stream, the norms
                and the output head are not rounded. If True, nothing is rounded, and fp32 products run through
                oneDNN on CPUs where that is faster.
        """
        products = (
            self.precision_policy.use_onednn() if exact else self.precision_policy.use_dtype(DTYPES[self.precision])
        )
        with self.lock, torch.no_grad(), use_eval_mode(self.model), products:
            yield

    def compute_logits(self, batch: TokenBatch, **model_kwargs: Any) -> Tensor:
        """Run the whole model in evaluation mode. Interventions apply, and gradients flow.

        Args:
            batch: The tokens, padded on either side.
            **model_kwargs: Passed to the model, such as `logits_to_keep=1`.

        Returns:
            The logits, [batch, positions, vocabulary].
        """
        self.require_causal("computing next-token logits")
        with self.lock, use_eval_mode(self.model):
            return self._run_model(batch, **model_kwargs).logits

    @torch.no_grad()
    def project_to_logits(self, directions: Tensor) -> Tensor | None:
        """[n, vocabulary]: what `directions` [n, d] add to the logits; None for an encoder or an unknown head.

        The directions pass through the final norm's gain, the head and the model's logit scale, but no soft cap.
        """
        return project_directions(self.model, self._blocks_parent, self.logit_transform, directions)

    def _run_model(self, batch: TokenBatch, **model_kwargs: Any) -> Any:
        token_count = batch.input_ids.shape[1]
        if token_count > self.max_positions:
            raise InputError(f"{token_count} tokens are more than the {self.max_positions} that {self.name} takes")
        with self._hooks.declare_padding(batch.attention_mask):
            return run_forward_pass(self.model, batch, **model_kwargs)

    def _capture_in_current_precision(
        self, batch: TokenBatch, hook_points: Iterable[HookPoint]
    ) -> dict[HookPoint, Tensor]:
        return capture_in_current_precision(self.register_intervention, partial(self._run_model, batch), hook_points)
