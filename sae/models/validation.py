"""Checking on a trial input that each hook point is what its name says, whatever else the batch holds."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae.models.hook_points import HookPoint
from sae.models.sites import MIXER_NAMES, SiteModules, find_child, find_site_modules
from sae.models.token_batch import TokenBatch

SUM_TOLERANCE = 0.02  # of the sublayers' norms; enough for products in bf16
FP32_PADDING_TOLERANCE = 0.01  # of a row's distance from the mean row
ROUNDED_PADDING_TOLERANCE = 0.25  # another batch shape rounds differently, and later blocks amplify that
ROUNDING_STEPS = 4  # allowed besides the tolerances, in units of the stream's machine epsilon


class _TrialComplete(Exception):
    """Ends a trial pass after the deepest block."""


@dataclass
class BlockTrace:
    """The tensors of one block in one pass, by name. One that the block never produced is missing."""

    expected_shape: tuple[int, ...]
    """[batch, positions, d]."""
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def record(self, name: str, value: Any, scale: float = 1.0) -> None:
        if isinstance(value, tuple | list) and value:
            value = value[0]
        if isinstance(value, Tensor):
            if value.ndim == 2 and value.numel() == torch.Size(self.expected_shape).numel():  # flattened tokens
                value = value.reshape(self.expected_shape)
            self.tensors[name] = value * scale  # a copy, since some families then modify the tensor in place

    def get_stream(self, name: str) -> Tensor | None:
        """The tensor in fp32, if it has the shape of the residual stream."""
        tensor = self.tensors.get(name)
        return tensor.float() if tensor is not None and tensor.shape == self.expected_shape else None


def trace_blocks(
    run_model: Callable[[TokenBatch], Any], blocks: nn.ModuleList, batch: TokenBatch, hidden_size: int, last_layer: int
) -> list[BlockTrace]:
    """Run blocks 0 to `last_layer`. The last trace holds only the input of the next block, if there is one."""
    traces = [BlockTrace((*batch.input_ids.shape, hidden_size)) for _ in range(last_layer + 2)]

    def record_input(trace: BlockTrace, name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        trace.record(name, args or kwargs.get("hidden_states"))

    def record_output(trace: BlockTrace, name: str, scale: float, _: nn.Module, args: tuple, output: Any) -> None:
        trace.record(name, output, scale)

    def stop_pass(*_: Any) -> None:
        raise _TrialComplete

    # The user's own hooks may edit any of these tensors, so each is read on the side where it is compared.
    with ExitStack() as stack, suppress(_TrialComplete):

        def watch_input(module: nn.Module, trace: BlockTrace, name: str, prepend: bool) -> None:
            hook = partial(record_input, trace, name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=prepend))

        def watch_output(module: nn.Module, trace: BlockTrace, name: str, prepend: bool, scale: float = 1.0) -> None:
            hook = partial(record_output, trace, name, scale)
            stack.enter_context(module.register_forward_hook(hook, prepend=prepend))

        for block, trace in zip(blocks[: last_layer + 1], traces, strict=False):
            watch_input(block, trace, "received", prepend=True)
            watch_input(block, trace, "input", prepend=False)
            watch_output(block, trace, "output", prepend=True)
            watch_output(block, trace, "sent", prepend=False)
            for name, modules in _find_sublayers(block).items():
                watch_input(modules.input_module, trace, f"{name}_input", prepend=False)
                watch_output(modules.output_module, trace, name, prepend=False, scale=modules.output_scale)
        if last_layer + 1 < len(blocks):
            stack.enter_context(blocks[last_layer + 1].register_forward_pre_hook(stop_pass, prepend=True))
            watch_input(blocks[last_layer + 1], traces[-1], "received", prepend=True)
        else:
            stack.enter_context(blocks[last_layer].register_forward_hook(stop_pass))
        run_model(batch)
    return traces


def find_problems(
    alone: list[BlockTrace], padded: list[BlockTrace], real_mask: Tensor, is_rounded: bool
) -> dict[HookPoint, str | None]:
    """For each hook point of the traced blocks, why its rows would be wrong, or None.

    The sequence of `alone` is the first row of `padded`, at `real_mask` [positions]. `is_rounded`: whether the
    products ran in 16 bits.
    """
    padding_tolerance = ROUNDED_PADDING_TOLERANCE if is_rounded else FP32_PADDING_TOLERANCE

    def check_stream(index: int, name: str) -> str | None:
        return _check_shape(padded[index], name) or _check_padding(
            alone[index], padded[index], name, real_mask, padding_tolerance
        )

    problems = {HookPoint(-1): check_stream(0, "received")}
    for layer, trace in enumerate(padded[:-1]):
        stream_problem = check_stream(layer, "output")
        problems[HookPoint(layer)] = stream_problem or _check_next_input(trace, padded[layer + 1])
        sum_problem = stream_problem or _check_sum(alone[layer])
        for site in ("attn", "mlp"):
            problems[HookPoint(layer, site)] = sum_problem or _check_shape(trace, site)
        problems[HookPoint(layer, "transcoder")] = problems[HookPoint(layer, "mlp")] or _check_shape(trace, "mlp_input")
    return problems


def _find_sublayers(block: nn.Module) -> dict[str, SiteModules]:
    """Everything that `block` adds to the stream. A hybrid model's mixer counts, though it is no hook point."""
    sublayers = {site: find_site_modules(block, site) for site in ("attn", "mlp")}
    if (mixer := find_child(block, *MIXER_NAMES)) is not None:
        sublayers["mixer"] = SiteModules(mixer, mixer)
    return {name: modules for name, modules in sublayers.items() if modules is not None}


def _check_shape(trace: BlockTrace, name: str) -> str | None:
    if name not in trace.tensors:
        return "its module did not run on a trial input"
    if trace.get_stream(name) is None:
        actual_shape = list(trace.tensors[name].shape)
        return f"expected one stream of shape [batch, positions, d] = {list(trace.expected_shape)}, got {actual_shape}"
    return None


def _check_padding(alone: BlockTrace, padded: BlockTrace, name: str, real_mask: Tensor, tolerance: float) -> str | None:
    expected = alone.tensors[name][0, 1:].float()
    actual = padded.tensors[name][0, real_mask][1:].float()
    spread = (expected - expected.mean(0)).norm(dim=-1)
    allowed_error = tolerance * spread + _estimate_rounding_error(alone.tensors[name][0, 1:])
    if _is_mostly_above((actual - expected).norm(dim=-1), allowed_error):
        return "a token's activations depend on padding or on the other texts of its batch"
    return None


def _check_next_input(trace: BlockTrace, next_trace: BlockTrace) -> str | None:
    if "received" not in next_trace.tensors:  # the model's last block
        return None
    sent = trace.tensors["sent"].float()
    received = next_trace.get_stream("received")
    if received is None or _is_mostly_above((received - sent).norm(dim=-1), SUM_TOLERANCE * sent.norm(dim=-1)):
        return "the next block does not receive this block's output"
    return None


def _check_sum(trace: BlockTrace) -> str | None:
    problem = "the outputs of the sublayers do not sum to what the block adds to the residual stream; use 'resid'"
    block_input = trace.get_stream("input")
    terms = [term for name in ("attn", "mlp", "mixer") if (term := trace.get_stream(name)) is not None]
    if block_input is None or not terms:
        return problem
    output = trace.tensors["output"]
    error = (output.float() - block_input - sum(terms)).norm(dim=-1)
    allowed_error = SUM_TOLERANCE * sum(term.norm(dim=-1) for term in terms) + _estimate_rounding_error(output)
    return problem if _is_mostly_above(error, allowed_error) else None


def _estimate_rounding_error(rows: Tensor) -> Tensor:
    return ROUNDING_STEPS * torch.finfo(rows.dtype).eps * rows.float().norm(dim=-1)


def _is_mostly_above(errors: Tensor, limits: Tensor) -> bool:
    """By majority, since rounding can route a single token to another expert. NaN is reported where rows are read."""
    return 2 * int((errors > limits).sum()) > errors.numel()
