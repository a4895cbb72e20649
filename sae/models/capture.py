"""Recording activations at several hook points in one forward pass that ends after the deepest."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall, InterventionFunction, InterventionHandle


class _CaptureComplete(Exception):
    """Ends a forward pass after the deepest hook point."""


def capture_in_current_precision(
    register_intervention: Callable[[HookPoint, InterventionFunction], InterventionHandle],
    run_model: Callable[[], Any],
    hook_points: Iterable[HookPoint],
) -> dict[HookPoint, Tensor]:
    """For each hook point, [batch, positions, d or 2d] fp32. The caller holds the model's lock."""
    hook_points = list(dict.fromkeys(hook_points))
    if not hook_points:
        return {}
    activations: dict[HookPoint, Tensor] = {}
    thread_id = threading.get_ident()

    def record_activations(hook_point: HookPoint, call: HookCall) -> Tensor:
        if threading.get_ident() != thread_id:  # a direct call of `model`, which takes no lock
            return call.outputs
        is_last = len(activations) == len(hook_points) - 1
        if hook_point.site == "transcoder":
            activations[hook_point] = torch.cat([call.inputs.float(), call.outputs.float()], -1)
        else:  # copied if the pass continues, since some families then modify the tensor in place
            activations[hook_point] = call.outputs.to(torch.float32, copy=not is_last)
        if is_last:
            raise _CaptureComplete
        return call.outputs

    with ExitStack() as stack, suppress(_CaptureComplete):
        for hook_point in hook_points:
            stack.enter_context(register_intervention(hook_point, partial(record_activations, hook_point)))
        run_model()
    return {hook_point: activations[hook_point] for hook_point in hook_points}
