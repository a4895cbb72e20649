"""`Suite` holds several runs that share one language model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from sae.analysis.features.index import FeatureIndex
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.store import Store
from sae.model_loader import ModelInput, ModelLoader
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.run_analysis import EvaluationResult
from sae.runs.suite_layout import find_runs
from sae.scope import Scope, evaluate_scopes, index_scopes
from sae.text.source import TextInput


class Suite(Mapping[str, Scope]):
    """A read-only mapping from names to the `Scope`s of several runs of one model. Open one with `load`.

    The model loads once, on first use, and all the scopes share it.
    """

    def __init__(self, scopes: Mapping[str, Scope]):
        self._scopes = dict(scopes)

    @classmethod
    def load(
        cls,
        runs: str | Path | Iterable[str | Path] | Mapping[str, str | Path],
        model: ModelInput | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        tokenizer: Any = None,
    ) -> "Suite":
        """Open several runs.

        Args:
            runs: A directory of runs, which are named after their subdirectories and ordered by layer. Or a list of
                runs, which are named after their hook points, such as "resid-5". Runs that share a hook point also get
                their directory's name ("resid-5-wide"), or a number ("resid-5-1") if that is shared too. Or a
                mapping from names to runs.
            model: As for `Scope.load`. Defaults to the model that the runs name.
            device: As for `Scope.load`.
            precision: As for `Scope.load`. Defaults to "auto".
            tokenizer: As for `Scope.load`.

        Raises:
            InputError: If there is no run, or if the runs name different models and `model` is not given.
        """
        model_loader = ModelLoader(model, device, precision, tokenizer)
        if isinstance(runs, str | os.PathLike):
            paths: Iterable[str | Path] = find_runs(Path(runs).expanduser())
        else:
            paths = runs.values() if isinstance(runs, Mapping) else runs
        scopes = [Scope(path, model_loader) for path in paths]
        if not scopes:
            raise InputError("a suite needs at least one run")
        origins = {scope: scope.origin for scope in scopes}
        if model is None:
            _require_same_model(origins)
        hook_points = {scope: HookPoint.from_origin(origin) for scope, origin in origins.items()}
        model_loader.hook_points = list(hook_points.values())
        if isinstance(runs, str | os.PathLike):
            return cls({scope.run.name: scope for scope in sorted(scopes, key=hook_points.__getitem__)})
        names = list(runs) if isinstance(runs, Mapping) else _create_run_names(hook_points)
        return cls(dict(zip(names, scopes, strict=True)))

    def __getitem__(self, name: str) -> Scope:
        if name not in self._scopes:
            raise KeyError(f"no run {name!r}; the suite has {', '.join(self)}")
        return self._scopes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scopes)

    def __len__(self) -> int:
        return len(self._scopes)

    def __repr__(self) -> str:
        return f"Suite({self._scopes!r})"

    @property
    def language_model(self) -> LanguageModel:
        """The shared model with its tokenizer, its interventions and its lock."""
        # Each scope checks that the model fits its dictionary.
        models = [scope.language_model for scope in self.values()]
        return models[0]

    @property
    def model(self) -> Any:
        """The shared transformers model."""
        return self.language_model.model

    @property
    def tokenizer(self) -> Any:
        """The shared transformers tokenizer."""
        return self.language_model.tokenizer

    def evaluate(
        self, data: TextInput | Store | None = None, tokens: int | None = None, overwrite: bool = False
    ) -> dict[str, EvaluationResult]:
        """Evaluate every run, and write each one's eval.json. Each gets the figures of `Scope.evaluate`.

        Runs with the same data, context and BOS convention share one pass of the model.

        Args:
            data: As for `Scope.evaluate`. Defaults to each run's held-out data.
            tokens: As for `Scope.evaluate`. Defaults to 100,000, or without `data` to the count of each run's own
                evaluation.
            overwrite: As for `Scope.evaluate`. Defaults to False.

        Returns:
            Each run's metrics, by the run's name.

        Raises:
            InputError: As for `Scope.evaluate`, or if `data` is an iterator and the runs need several passes.
        """
        return dict(zip(self, evaluate_scopes(list(self.values()), data, tokens, overwrite), strict=True))

    def index(
        self, data: TextInput | Store, tokens: int | None = None, overwrite: bool = False
    ) -> dict[str, FeatureIndex]:
        """Build the feature index of every run. Each gets the index of `Scope.index`.

        Runs with the same context and BOS convention share one pass of the model, as far as their rankings fit in a
        quarter of the machine's memory.

        Args:
            data: As for `Scope.index`.
            tokens: As for `Scope.index`. Defaults to a million, or to all of a store.
            overwrite: As for `Scope.index`. Defaults to False.

        Returns:
            Each run's index, by the run's name.

        Raises:
            InputError: As for `Scope.index`, or if `data` is an iterator and the runs need several passes.
        """
        index_scopes(list(self.values()), [data] * len(self), [tokens] * len(self), overwrite)
        return {name: scope.features for name, scope in self.items()}


def _create_run_names(hook_points: dict[Scope, HookPoint]) -> list[str]:
    """One distinct name per scope, which starts with the name of its hook point."""
    names_by_scope: dict[Scope, str] = {}
    for prefix in {hook_point.name for hook_point in hook_points.values()}:
        group = [scope for scope, hook_point in hook_points.items() if hook_point.name == prefix]
        names = [f"{prefix}-{scope.run.name.removeprefix(f'{prefix}-')}" for scope in group]
        if len(group) == 1:
            names = [prefix]
        elif len(set(names)) < len(group):
            names = [f"{prefix}-{number}" for number in range(1, len(group) + 1)]
        names_by_scope.update(zip(group, names, strict=True))
    return [names_by_scope[scope] for scope in hook_points]


def _require_same_model(origins: dict[Scope, Origin]) -> None:
    first_scope, first_origin = next(iter(origins.items()))
    for scope, origin in origins.items():
        if origin.model != first_origin.model:
            raise InputError(
                f"the runs are of different models: {first_scope.run} names {first_origin.model}, and {scope.run} "
                f"names {origin.model}; if these are the same model, pass it as model="
            )
