"""One model's ordered list of interventions, and the PyTorch hooks that apply it."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sae.errors import InputError
from sae.models.architecture import get_backbone
from sae.models.hook_points import HookPoint
from sae.models.positions import PassLayout
from sae.models.sites import SiteModules
from sae.models.special_tokens import SpecialTokens


@dataclass(eq=False)
class HookCall:
    """What an intervention receives in one forward pass.

    Attributes:
        inputs: [batch, positions, d], what a dictionary reads. It is `outputs`, except at a transcoder's hook point.
        outputs: [batch, positions, d], what a dictionary reconstructs, after all earlier interventions.
    """

    inputs: Tensor
    outputs: Tensor
    _layout: PassLayout = field(repr=False)
    _special_tokens: SpecialTokens = field(repr=False)

    @cached_property
    def positions(self) -> Tensor:
        """[batch, positions] int64: each token's index in its sequence, with the BOS at 0, or -1 for padding."""
        return self._layout.compute_positions(self.outputs.device)

    @cached_property
    def content_mask(self) -> Tensor:
        """[batch, positions] bool: the tokens that a dictionary trains on; not padding, not first, not special."""
        mask = self.positions > 0
        if self._layout.input_ids is None:
            return mask
        return mask & ~self._special_tokens.compute_mask(self._layout.input_ids).to(mask.device)

    @property
    def offset(self) -> int:
        """The number of positions, padding included, that the generation cache held before this pass."""
        return self._layout.offset


InterventionFunction = Callable[[HookCall], Tensor]


@dataclass(eq=False)
class InterventionHandle:
    """A registered intervention. It applies until `close()` is called or its `with` block ends."""

    hook_point: HookPoint
    function: InterventionFunction
    modules: SiteModules = field(repr=False)
    special_tokens: SpecialTokens = field(repr=False)
    _manager: "HookManager" = field(repr=False)

    def close(self) -> None:
        """Remove the intervention. Handles close in any order, and a second call does nothing."""
        self._manager.remove_intervention(self)

    def __enter__(self) -> "InterventionHandle":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


class _PassState(threading.local):
    """What the hooks know about the forward pass that runs in this thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.layout: PassLayout | None = None
        self.padding_mask: Tensor | None = None
        self.embedded_ids: Tensor | None = None
        self.suspended_handles: tuple[InterventionHandle, ...] = ()
        self.transcoder_inputs: dict[nn.Module, Tensor] = {}


class HookManager:
    """Applies interventions in registration order. The model carries only the hooks that open handles need."""

    def __init__(self, model: Any):
        self.model = model
        self.lock = threading.RLock()
        self.interventions: tuple[InterventionHandle, ...] = ()  # immutable, so a handle can close during a pass
        self._decoder = get_backbone(model)
        self._hooks: dict[tuple[Callable, nn.Module], RemovableHandle] = {}
        self._state = _PassState()

    def add_intervention(
        self, hook_point: HookPoint, modules: SiteModules, special_tokens: SpecialTokens, function: InterventionFunction
    ) -> InterventionHandle:
        handle = InterventionHandle(hook_point, function, modules, special_tokens, self)
        with self.lock:
            self.interventions = (*self.interventions, handle)
            self._synchronize_hooks()
        return handle

    def remove_intervention(self, handle: InterventionHandle) -> None:
        with self.lock:
            self.interventions = tuple(other for other in self.interventions if other is not handle)
            self._synchronize_hooks()

    @contextmanager
    def declare_padding(self, attention_mask: Tensor) -> Iterator[None]:
        """Compute positions from `attention_mask` [batch, positions], whichever mask the model receives."""
        previous_mask = self._state.padding_mask
        self._state.padding_mask = attention_mask
        try:
            yield
        finally:
            self._state.padding_mask = previous_mask

    @contextmanager
    def suspend_interventions(self) -> Iterator[None]:
        """Hold the lock, and skip the interventions that are open now in this thread's passes."""
        with self.lock:
            previous_state = vars(self._state).copy()
            self._state.reset()
            self._state.suspended_handles = self.interventions
            try:
                yield
            finally:
                vars(self._state).update(previous_state)

    def _synchronize_hooks(self) -> None:
        """Install the hooks that the interventions need, and remove the others."""
        required: set[tuple[Callable, nn.Module]] = set()
        for handle in self.interventions:
            required.add((self._install_layout_hook, self._decoder))
            required.add((self._install_token_hook, self.model.get_input_embeddings()))
            install = self._install_embedding_hook if handle.hook_point.layer < 0 else self._install_output_hook
            required.add((install, handle.modules.output_module))
            if handle.hook_point.site == "transcoder":
                required.add((self._install_transcoder_input_hook, handle.modules.input_module))
        for key in self._hooks.keys() - required:
            self._hooks.pop(key).remove()
        for install, module in required - self._hooks.keys():
            self._hooks[install, module] = install(module)
        if not required:
            self._state.layout = None
            self._state.transcoder_inputs.clear()

    def _install_layout_hook(self, decoder: nn.Module) -> RemovableHandle:
        def record_layout(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            names = inspect.signature(decoder.forward).parameters if len(args) > 1 else ["input_ids"]
            arguments = dict(zip(names, args, strict=False)) | kwargs
            layout = PassLayout.from_arguments(arguments, self._state.layout)
            if self._state.padding_mask is not None:
                layout = replace(layout, attention_mask=self._state.padding_mask)
            embedded_ids = self._state.embedded_ids
            self._state.embedded_ids = None
            if layout.input_ids is None and embedded_ids is not None and embedded_ids.shape == layout.shape:
                layout = replace(layout, input_ids=embedded_ids)
            self._state.layout = layout

        return decoder.register_forward_pre_hook(record_layout, with_kwargs=True)

    def _install_token_hook(self, embedding: nn.Module) -> RemovableHandle:
        """A multimodal model embeds the tokens itself, and passes its decoder no ids."""

        def record_token_ids(_: nn.Module, args: tuple) -> None:
            if args and args[0].ndim == 2:
                self._state.embedded_ids = args[0]

        return embedding.register_forward_pre_hook(record_token_ids)

    def _install_transcoder_input_hook(self, module: nn.Module) -> RemovableHandle:
        def record_input(_: nn.Module, args: tuple) -> None:
            self._state.transcoder_inputs[module] = args[0]

        return module.register_forward_pre_hook(record_input)

    def _install_embedding_hook(self, block: nn.Module) -> RemovableHandle:
        def replace_input(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            handles = [handle for handle in self.interventions if handle.hook_point.layer < 0]
            if args:
                return (self._apply_interventions(handles, args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": self._apply_interventions(handles, kwargs["hidden_states"])}

        return block.register_forward_pre_hook(replace_input, with_kwargs=True)

    def _install_output_hook(self, module: nn.Module) -> RemovableHandle:
        def replace_output(_: nn.Module, args: tuple, output: Any) -> Any:
            # A layer's `mlp` and `transcoder` share this module, and so one order.
            handles = [
                handle
                for handle in self.interventions
                if handle.modules.output_module is module and handle.hook_point.layer >= 0
            ]
            if isinstance(output, Tensor):
                return self._apply_interventions(handles, output)
            return type(output)((self._apply_interventions(handles, output[0]), *output[1:]))

        # Prepended, so that `output_hidden_states` and the user's own hooks see the new output.
        return module.register_forward_hook(replace_output, prepend=True)

    def _apply_interventions(self, handles: list[InterventionHandle], original: Tensor) -> Tensor:
        handles = [handle for handle in handles if handle not in self._state.suspended_handles]
        if not handles:
            return original
        scale = handles[0].modules.output_scale
        layout = self._state.layout
        outputs = original if scale == 1 else original * scale
        if layout is not None and original.ndim == 2:  # some families flatten the tokens inside a block
            outputs = outputs.reshape(*layout.shape, -1)
        if layout is None or layout.shape != outputs.shape[:2]:  # a block was called without the decoder
            layout = PassLayout((outputs.shape[0], outputs.shape[1]))
        # A dictionary's products must not inherit the 16-bit autocast of the enclosing block.
        with torch.autocast(original.device.type, enabled=False):
            for handle in handles:
                inputs = outputs
                if handle.hook_point.site == "transcoder":
                    inputs = self._state.transcoder_inputs[handle.modules.input_module].reshape(outputs.shape)
                result = handle.function(HookCall(inputs, outputs, layout, handle.special_tokens))
                _require_shape(result, outputs.shape, handle.hook_point)
                outputs = result.to(original.dtype)
        self._state.transcoder_inputs.clear()
        self._state.embedded_ids = None
        return (outputs if scale == 1 else outputs / scale).reshape(original.shape)


def _require_shape(result: Any, expected_shape: torch.Size, hook_point: HookPoint) -> None:
    if not isinstance(result, Tensor) or result.shape != expected_shape:
        actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"the intervention at {hook_point.name} must return a tensor of shape {list(expected_shape)}, got {actual}"
        )
