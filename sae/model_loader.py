"""Lazy loading of the language model of one or more runs, and the check that it has the recorded weights."""

import threading
from pathlib import Path
from typing import Any

import torch

from sae.devices import select_device
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import log_message

ModelInput = str | Path | torch.nn.Module | LanguageModel
_MODEL_LOAD_LOCK = threading.Lock()  # transformers changes global state while it loads a model


class ChangedModelError(InputError):
    """The model that a run names no longer has the weights that the run records."""


class ModelLoader:
    """Loads one language model on first use, for any number of scopes. The arguments are those of `Scope.load`."""

    def __init__(self, model: ModelInput | None, device: str | torch.device | None, precision: str, tokenizer: Any):
        if not isinstance(model, ModelInput | None):
            raise InputError(f"model must be a hub id, a directory or a transformers model, got {type(model).__name__}")
        if tokenizer is not None and not isinstance(model, torch.nn.Module):
            raise InputError("tokenizer= requires model= to be a transformers model in memory")
        self.device = _select_model_device(model, device)
        self.hook_points: list[HookPoint] = []  # of other runs that will use the model, for its precision trial
        self._requested_model = _make_path_absolute(model)
        self._precision = precision
        self._tokenizer = _make_path_absolute(tokenizer)
        self._loaded_model = model if isinstance(model, LanguageModel) else None

    def __getstate__(self) -> dict[str, Any]:
        """A `LanguageModel` holds locks, so the copy creates its own."""
        state = vars(self) | {"_loaded_model": None}
        if isinstance(model := self._requested_model, LanguageModel):
            state |= {"_requested_model": model.model, "_tokenizer": model.tokenizer}
        return state

    @property
    def has_requested_model(self) -> bool:
        """Whether the caller named a model, in place of the one that a run records."""
        return self._requested_model is not None

    def load_model(self, origin: Origin) -> LanguageModel:
        hook_points = sorted({HookPoint.from_origin(origin), *self.hook_points})
        model = self._requested_model
        with _MODEL_LOAD_LOCK:
            if self._loaded_model is not None:
                return self._loaded_model
            if isinstance(model, torch.nn.Module):
                self._loaded_model = LanguageModel.from_model(model, self._tokenizer, self._precision, hook_points)
            else:
                self._loaded_model = LanguageModel.load(
                    str(model or origin.model),
                    self.device,
                    self._precision,
                    hook_points,
                    revision=origin.revision if model is None else None,
                )
            return self._loaded_model

    def require_recorded_weights(self, origin: Origin, run: Path) -> None:
        """Refuse a model with other weights than `origin` records. One that the caller named gets only a message."""
        model = self.load_model(origin)
        if has_recorded_weights(model, origin):
            return
        difference = f"{model.name} has other weights than the model that {run} was trained on"
        if not self.has_requested_model:
            raise ChangedModelError(f"{difference}; to use it anyway, pass --model {model.name} (model= in Python)")
        log_message(f"{difference}, so the features may not apply to it")


def has_recorded_weights(model: LanguageModel, origin: Origin | None) -> bool:
    """Whether `model` has the weights that `origin` records. True if it records none, as in version 1."""
    return origin is None or origin.model_fingerprint is None or model.matches_fingerprint(origin.model_fingerprint)


def _make_path_absolute(name: Any) -> Any:
    """An existing directory as an absolute path, which survives a change of the working directory. Else `name`."""
    if isinstance(name, str | Path) and name and Path(name).expanduser().is_dir():
        return Path(name).expanduser().absolute()
    return name


def _select_model_device(model: ModelInput | None, device: str | torch.device | None) -> torch.device:
    if model is None or isinstance(model, str | Path):
        return select_device(device)
    model_device = getattr(model, "device", None)
    if model_device is None:
        raise InputError(f"model must be a transformers model, got {type(model).__name__}")
    if device is not None and str(device) not in (model_device.type, str(model_device)):
        raise InputError(f"device is {device}, but the model is on {model_device}; move the model, or omit device")
    return model_device
