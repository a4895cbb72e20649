"""What clamps and splices share: their `with` block, their order at a site, and the message past the context."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor

from sae.dictionary.sae import SAE
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall, InterventionHandle
from sae.models.language_model import LanguageModel
from sae.progress import log_message

T = TypeVar("T")


class InterventionBlock(AbstractContextManager[T]):
    """A reusable `with` block. `register()` returns the handle to close on exit, if any, and the value to yield."""

    def __init__(self, register: Callable[[], tuple[InterventionHandle | None, T]]):
        self._register = register
        self._handles: list[InterventionHandle | None] = []

    def __enter__(self) -> T:
        handle, value = self._register()
        self._handles.append(handle)
        return value

    def __exit__(self, *exception_info: object) -> None:
        if handle := self._handles.pop():
            handle.close()


class ContextWarning:
    """Prints one message, the first time that codes are read past the dictionary's context."""

    def __init__(self) -> None:
        self._is_printed = False

    def check_positions(self, sae: SAE, call: HookCall, mask: Tensor) -> None:
        """`mask` [B, T] selects the tokens of `call` whose codes are read."""
        assert sae.origin is not None
        context = sae.origin.context
        if self._is_printed or call.offset + mask.shape[1] <= context:
            return
        if (mask & (call.positions >= context)).any():
            self._is_printed = True
            log_message(
                f"the text is longer than the dictionary's context of {context} tokens, past which its codes are "
                "unreliable; shorten the text, use `add` (which reads no codes), or train with a larger --context"
            )


def list_site_interventions(model: LanguageModel, hook_point: HookPoint) -> list[Any]:
    """The functions that edit the output of `hook_point`, in the order in which they apply."""
    sites = ("mlp", "transcoder") if hook_point.site in ("mlp", "transcoder") else (hook_point.site,)
    return [
        handle.function
        for handle in model.interventions
        if handle.hook_point.layer == hook_point.layer and handle.hook_point.site in sites
    ]
