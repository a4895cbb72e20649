"""`Scope` binds a run's dictionary, its language model and its directory to the analysis functions."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sae.analysis.features.index import INDEX_FILE, FeatureIndex
from sae.analysis.features.indexing import IndexRequest
from sae.analysis.features.inspection import Inspection, inspect_text
from sae.analysis.features.search import search_features
from sae.analysis.labelled import Labelled
from sae.analysis.probing.inputs import prepare_probe_inputs
from sae.analysis.result_directory import lock_result_directory
from sae.analysis.steering.attribution import Attribution, attribute_logit
from sae.analysis.steering.clamping import Clamp, apply_clamp
from sae.analysis.steering.feature_values import FeatureValue, FeatureValueResolver, FeatureValues
from sae.analysis.steering.generation import generate_text
from sae.analysis.steering.positions import Positions, resolve_positions
from sae.analysis.steering.splicing import Splice, splice_reconstruction
from sae.analysis.steering.sweep import plan_sweep, run_sweep
from sae.analysis.sweep_result import SWEEP_FILES, Sweep
from sae.dictionary.origin import Origin
from sae.dictionary.sae import SAE
from sae.distributed import wait_for_all_ranks
from sae.errors import InputError
from sae.flags import Pooling
from sae.harvest.store import Store
from sae.model_loader import ChangedModelError, ModelInput, ModelLoader
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.prompts import Prompt
from sae.progress import log_message
from sae.run_analysis import (
    EvaluationData,
    EvaluationRequest,
    EvaluationResult,
    StoredActivations,
    evaluate_runs,
    index_runs,
    select_evaluation_data,
    select_run_data,
)
from sae.runs.directory import RunDirectory
from sae.runs.held_out_file import HeldOutSplit
from sae.runs.suite_layout import require_single_run
from sae.side_effects import use_default_tensor_settings
from sae.text.source import TextInput

if TYPE_CHECKING:
    from sae.analysis.features.feature import FeatureList
    from sae.analysis.probe_result import ProbeResult


class Scope:
    """One run with its language model: evaluate it, explore its features, probe and steer. Open one with `load`.

    The dictionary, the model and the feature index each load on first use. Methods that run the model hold its lock,
    so threads may share a scope; a thread that calls `model` directly must hold `language_model.lock` itself.
    A scope can be pickled. The copy keeps a loaded dictionary and a model that was passed in, and loads the rest again.

    Attributes:
        run: The run's absolute path.
        run_directory: The `RunDirectory` that writes into the run.
        device: Where the model and the dictionary are.
    """

    def __init__(self, run: str | Path, model_loader: ModelLoader):
        if not isinstance(run, str | os.PathLike):
            raise InputError(
                f"run must be a directory, got {type(run).__name__}; write a dictionary to one with `sae.save`, "
                "or open several runs with `Suite.load`"
            )
        self.run_directory = RunDirectory(run)
        self.run = self.run_directory.path
        if not self.run.is_dir():
            raise InputError(f"no run at {run}: there is no such directory")
        self._model_loader = model_loader

    @classmethod
    def load(
        cls,
        run: str | Path,
        model: ModelInput | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        tokenizer: Any = None,
    ) -> "Scope":
        """Open a run.

        Args:
            run: A run directory, or any SAELens directory.
            model: A hub id, a directory, or a transformers model in memory, which is used as it is. Defaults to the
                model that the run names, which is refused if its weights have changed. A model given here may have
                other weights, such as fine-tuned ones.
            device: Such as "cpu" or "cuda". Defaults to the device of a model in memory, else to CUDA if available.
            precision: Of the model's products when it reads a corpus: "fp32", "bf16", "fp16", or "auto" (the default)
                for the fastest accurate one.
            tokenizer: For a model in memory, a tokenizer or its name. Defaults to the one that the model names.

        Raises:
            InputError: If `run` is not a directory, or the other arguments conflict.
        """
        scope = cls(run, ModelLoader(model, device, precision, tokenizer))
        require_single_run(run, "this operation")
        return scope

    def __repr__(self) -> str:
        return f"Scope({str(self.run)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("features", "language_model")}

    @property
    def device(self) -> torch.device:
        return self._model_loader.device

    @cached_property
    @use_default_tensor_settings()
    def sae(self) -> SAE:
        """The dictionary, frozen: call its `requires_grad_()` to train it."""
        sae = self.run_directory.read_dictionary(self.device).requires_grad_(False)
        if "features" in vars(self):
            self.features.require_dictionary(sae)
        return sae

    @cached_property
    def features(self) -> FeatureIndex:
        """The feature index, which `index` builds. `features[123]` is one feature."""
        index = FeatureIndex.open(self.run)
        return index.require_dictionary(self.sae) if "sae" in vars(self) else index

    @property
    def origin(self) -> Origin:
        """The model, layer and site that the dictionary was trained on."""
        # A dictionary that is not loaded yet stays off the device, so that a suite of many opens in little memory.
        origin = self.sae.origin if "sae" in vars(self) else self.run_directory.read_dictionary().origin
        if origin is None:
            raise InputError(f"{self.run} names no language model; set one with `sae import {self.run} --model ...`")
        return origin

    @cached_property
    @use_default_tensor_settings()
    def language_model(self) -> LanguageModel:
        """The model with its tokenizer, its interventions and its lock."""
        d_in = self.sae.d_in
        model = self._model_loader.load_model(self.origin)
        if model.hidden_size != d_in:
            raise InputError(f"{model.name} has activations of size {model.hidden_size}, but {self.run} takes {d_in}")
        model.require_hook_point(HookPoint.from_origin(self.origin))
        self._model_loader.require_recorded_weights(self.origin, self.run)
        return model

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self.language_model.model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self.language_model.tokenizer

    def evaluate(
        self, data: TextInput | Store | None = None, tokens: int | None = None, overwrite: bool = False
    ) -> EvaluationResult:
        """Measure sparsity, reconstruction and the cost to the model's predictions, and write RUN/eval.json.

        The result is returned but not written inside a clamp or a splice, or if `sae` differs from the saved
        dictionary. The file always keeps the run's held-out evaluation beside one of other text.

        Args:
            data: A file, a directory, a hub dataset, a `TextSource` or a list of texts. Of a name that has splits, the
                validation split is read. Defaults to the data that training held out, which is also what is measured
                if `data` is what was trained on or harvested. Any other store, or .npy or .safetensors array, is
                measured without the language model.
            tokens: How many tokens to sample from all of the text. Defaults to 100,000, or without `data` to the
                count of the run's own evaluation.
            overwrite: Whether to write the result even if the file has an evaluation of more tokens, or if the model
                has other weights than the run records. Defaults to False.

        Returns:
            A dict of `l0`, `explained_variance`, `dead_fraction`, `delta_ce`, `tokens`, `held_out` and the manual's
            other metrics. Those of cross-entropy need text and a causal language model.

        Raises:
            InputError: If `data` is omitted and the run has no held-out data, or the model's weights have changed.
        """
        return evaluate_scopes([self], data, tokens, overwrite)[0]

    def index(self, data: TextInput | Store, tokens: int | None = None, overwrite: bool = False) -> FeatureIndex:
        """Build the feature index. An earlier one is replaced only once the new one is complete.

        Args:
            data: Text, as for `evaluate`, or a store of activations. Of a directory of stores, the one of the
                dictionary's hook point is read.
            tokens: How many tokens to index. Defaults to a million, or to all of a store.
            overwrite: Whether to replace the run's index even if it has more tokens, or if the model has other weights
                than the run records. Defaults to False, with which that index is kept and one message says so.

        Returns:
            The run's index, `features`.

        Raises:
            InputError: Inside a clamp or a splice, or if `sae` differs from the dictionary saved in the run.
        """
        index_scopes([self], [data], [tokens], overwrite)
        return self.features

    @use_default_tensor_settings()
    def search(self, text: str, limit: int = 10) -> "FeatureList":
        """Find the features that represent a text. Needs the feature index.

        Args:
            text: A word or a short phrase.
            limit: The most features to return. Defaults to 10.

        Returns:
            The features, best first.
        """
        index = self.features.require_dictionary(self.sae)
        with self.language_model.lock:
            return search_features(self.language_model, self.sae, index, text, limit)

    @use_default_tensor_settings()
    def inspect(self, text: str) -> Inspection:
        """List the features that fire on each token of a text. Tokens that share a character count as one.

        Args:
            text: Any text. One longer than the dictionary's context is read in windows.

        Returns:
            One `(token, [(feature id, activation), ...])` per token, with the strongest feature first. Inside a
            clamp, a held feature has its clamped value.
        """
        index = self.features.require_dictionary(self.sae) if (self.run / INDEX_FILE).exists() else None
        with self.language_model.lock:
            return inspect_text(self.language_model, self.sae, text, index)

    @use_default_tensor_settings()
    def probe(
        self,
        texts: Labelled | str | Path | Iterable[str],
        labels: Iterable[Any] | None = None,
        test: Labelled | str | Path | Iterable[str] | None = None,
        test_labels: Iterable[Any] | None = None,
        *,
        pooling: Pooling = "mean",
        seed: int = 0,
    ) -> "ProbeResult":
        """Fit classifiers on pooled codes and on pooled activations, and score them on held-out texts.

        Args:
            texts: A list of texts, a `Labelled`, or a file or hub dataset with the columns `text` and `label`.
            labels: One label per text, if `texts` is a list.
            test: The held-out texts, in any of the same forms. Defaults to a fifth of `texts`.
            test_labels: One label per text, if `test` is a list.
            pooling: How a text's tokens are combined: "mean" (the default) or "max".
            seed: For the splits. Defaults to 0.

        Returns:
            The scores, each class's features, and a classifier for new texts.
        """
        # Invalid labels are refused before the model loads.
        train_data, test_data = prepare_probe_inputs(texts, labels, test, test_labels, pooling, seed)
        from sae.analysis.probing.fitting import fit_probes

        with self.language_model.lock:
            return fit_probes(self.language_model, self.sae, train_data, test=test_data, pooling=pooling, seed=seed)

    @use_default_tensor_settings()
    def clamp(
        self,
        values: FeatureValues | None = None,
        add: FeatureValues | None = None,
        positions: Positions | None = None,
    ) -> AbstractContextManager[None]:
        """Steer every call of the model inside a `with` block.

        Blocks may close in any order. Consecutive clamps of one dictionary act as one at each position: the latest
        value of a feature wins, and additions sum.

        Args:
            values: The code at which to hold each feature, by id: a number, or a multiple of the feature's maximum in
                the index, such as "4x". A tensor that requires a gradient receives one. Defaults to none.
            add: What to add to each feature's code, in the same form. Defaults to none.
            positions: Indices among each sequence's tokens, where the first is 0 and padding does not count; or a
                boolean mask over the input's columns, [columns] or [batch, columns], past whose end nothing is
                steered. Defaults to every position except the first and special tokens.

        Raises:
            InputError: For an unknown id, a value that is not finite or would overflow, or invalid positions.
        """
        return apply_clamp(self.language_model, self.sae, self._create_clamp(values, add, positions))

    def splice_reconstruction(self, keep_error: bool = False) -> AbstractContextManager[Splice]:
        """Replace the site's output by its reconstruction inside a `with` block.

        The first position, special tokens and padding are unchanged.

        Args:
            keep_error: Whether to add the reconstruction error back. The model's output and the gradients upstream are
                then exactly unchanged. Defaults to False.

        Returns:
            A context manager that yields a `Splice`. Its `codes`, and `codes.grad` after a backward pass, are
            [batch, positions, width].
        """
        return splice_reconstruction(self.language_model, self.sae, keep_error)

    @use_default_tensor_settings()
    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        clamp: FeatureValues | None = None,
        add: FeatureValues | None = None,
        *,
        positions: Positions | None = None,
        seed: int | None = None,
        max_new_tokens: int = 40,
        chat: bool = False,
        **sampling: Any,
    ) -> Any:
        """Continue a prompt, or each of several.

        Args:
            prompt: A text, a conversation (a list of `{"role": ..., "content": ...}`), or a list of either.
            clamp: Features to hold at values, as `values` in `Scope.clamp`. Defaults to none.
            add: Features to add to, as in `Scope.clamp`. Defaults to none.
            positions: Where `clamp` and `add` act, as in `Scope.clamp`. A mask's columns are those of the prompts,
                with their BOS and padded on the left, then those of the new tokens. Defaults to all except the
                first and special tokens.
            seed: Makes the text reproducible, without changing torch's random state. Defaults to None.
            max_new_tokens: The most tokens to generate. Defaults to 40.
            chat: Whether to send a text as the user's message, through the chat template. Defaults to False.
            **sampling: For transformers' `generate`, such as `temperature` (0 is greedy), `top_k` and `top_p`.

        Returns:
            The new text: a `str`, or a list for a list of prompts or several `num_return_sequences`.

        Raises:
            InputError: If a prompt and its new tokens exceed the model's context, an argument is invalid, or the
                model is an encoder.
        """
        with self.language_model.lock:
            return generate_text(
                self.language_model,
                self.sae,
                prompt,
                self._create_clamp(clamp, add, positions),
                seed=seed,
                max_new_tokens=max_new_tokens,
                chat=chat,
                sampling=sampling,
            )

    @use_default_tensor_settings()
    def sweep(
        self,
        feature: int,
        prompts: Prompt | Iterable[Prompt],
        strengths: Iterable[FeatureValue] | None = None,
        *,
        examples: Iterable[str] = (),
        keywords: Sequence[str] = (),
        controls: bool = True,
        samples: int = 32,
        seed: int = 0,
        max_new_tokens: int = 32,
        chat: bool = False,
        out: str | Path | None = None,
        **sampling: Any,
    ) -> Sweep:
        """Clamp a feature at each of several strengths, score the continuations, and save the result.

        Args:
            feature: The feature's id.
            prompts: One prompt or several, as for `generate`.
            strengths: The values to try, such as `[20, "2x"]`. By default the value doubles until the text is not
                fluent, and that limit is then bisected.
            examples: Texts about the concept, which add the difference-of-means control. Defaults to none.
            keywords: Words that show the concept, which add the `keyword_rate` column. Defaults to none.
            controls: Whether to steer with control vectors of the same norm too. Defaults to True.
            samples: The least number of continuations per strength. Defaults to 32.
            seed: For the sampling and the random control. Defaults to 0.
            max_new_tokens: The most tokens per continuation. Defaults to 32.
            chat: As for `generate`. Defaults to False.
            out: The output directory. Defaults to a new one under RUN/sweeps.
            **sampling: As for `generate`.

        Returns:
            The table, the texts and the strongest fluent value.

        Raises:
            InputError: Inside a clamp or a splice, if `out` already holds a sweep, or if an argument is invalid.
        """
        with self.language_model.lock, ExitStack() as stack:
            plan = plan_sweep(
                self.language_model,
                self._create_value_resolver(),
                feature,
                prompts,
                strengths,
                examples=examples,
                keywords=keywords,
                controls=controls,
                samples=samples,
                seed=seed,
                max_new_tokens=max_new_tokens,
                chat=chat,
                sampling=sampling,
            )
            self._require_no_interventions("a sweep")
            if out is None:
                out = stack.enter_context(self.run_directory.create_result_directory("sweeps", f"{plan.feature_id}-"))
            output_directory = stack.enter_context(lock_result_directory(out, SWEEP_FILES))
            sweep = replace(run_sweep(self.language_model, self.sae, plan), directory=output_directory)
            sweep.save()
        return sweep

    @use_default_tensor_settings()
    def attribute(
        self, prompt: Prompt, target_token: str | int, versus: str | int | None = None, chat: bool = False
    ) -> list[Attribution]:
        """Rank a prompt's active features by their first-order effect on a next token's logit.

        Args:
            prompt: A text or a conversation.
            target_token: The token whose logit is explained, as text or as an id.
            versus: A token whose logit is subtracted from the target's. Defaults to None, for the mean logit.
            chat: As for `generate`. Defaults to False.

        Returns:
            The features, from the one that most raises the logit to the one that most lowers it.

        Raises:
            InputError: If `target_token` or `versus` is not exactly one token after the prompt, the prompt is longer
                than the dictionary's context, or the model is an encoder.
        """
        with self.language_model.lock:
            return attribute_logit(self.language_model, self.sae, prompt, target_token, versus, chat)

    def _load_evaluation_model(self, data: EvaluationData) -> LanguageModel | None:
        if isinstance(data, StoredActivations):
            return None
        if isinstance(data, HeldOutSplit) and data.data.rows is not None:
            return self._load_model_if_available()
        return self.language_model

    def _load_model_if_available(self) -> LanguageModel | None:
        """None if the run names no model, or if the one that it names cannot be loaded."""
        if self.sae.origin is None:
            return None
        try:
            return self.language_model
        except InputError as error:
            if isinstance(error, ChangedModelError) or self._model_loader.has_requested_model:
                raise
            log_message(f"only the stored rows are evaluated, since the model is unavailable: {error}")
            return None

    def _create_value_resolver(self) -> FeatureValueResolver:
        return FeatureValueResolver(self.sae, self.model.dtype, lambda feature: self.features[feature].max_activation)

    def _create_clamp(
        self, values: FeatureValues | None, add: FeatureValues | None, positions: Positions | None
    ) -> Clamp:
        resolver = self._create_value_resolver()
        return Clamp(
            values=resolver.resolve_values(values),
            additions=resolver.resolve_values(add),
            positions=resolve_positions(positions, self.device),
        )

    def _require_no_interventions(self, result_name: str) -> None:
        if self.language_model.has_interventions:
            raise InputError(
                f"{result_name} describes the unsteered model, so it cannot be made in a clamp or a splice"
            )


@use_default_tensor_settings()
def evaluate_scopes(
    scopes: Sequence[Scope], data: TextInput | Store | None, token_count: int | None, overwrite: bool
) -> list[EvaluationResult]:
    """`Scope.evaluate` for scopes that share a model."""
    saes = [scope.sae for scope in scopes]
    directories = [scope.run_directory for scope in scopes]
    requests = [
        EvaluationRequest(scope._load_evaluation_model(selection), sae, selection, token_count)
        for scope, sae, selection in zip(scopes, saes, select_evaluation_data(directories, saes, data), strict=True)
    ]
    return evaluate_runs(directories, requests, overwrite)


@use_default_tensor_settings()
def index_scopes(
    scopes: Sequence[Scope], sources: Sequence[TextInput | Store], token_counts: Sequence[int | None], overwrite: bool
) -> None:
    """`Scope.index` for scopes that share a model. `sources` and `token_counts` have one entry per scope."""
    with ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope.run_directory.lock())
        models = [scope.language_model for scope in scopes]  # each scope checks that the model fits its dictionary
        stack.enter_context(models[0].lock)
        scopes[0]._require_no_interventions("an index")
        for scope in scopes:
            vars(scope).pop("features", None)  # before the write, since Windows cannot replace a mapped file
        requests = [
            IndexRequest(scope.sae, select_run_data(source, scope.sae), token_count)
            for scope, source, token_count in zip(scopes, sources, token_counts, strict=True)
        ]
        index_runs([scope.run_directory for scope in scopes], models[0], requests, overwrite)
    wait_for_all_ranks()
