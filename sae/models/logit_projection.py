"""How a model turns its last residual stream into logits: the final norm, the head, a scale and a soft cap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sae.models.module_overrides import override_forward
from sae.models.sites import FINAL_NORM_NAMES, find_child

# Outputs of the head. The first is in the linear range of any soft cap, and the last saturates it.
TRIAL_LOGITS = (2.0**-12, -1.0, 4.0, -16.0, 2.0**60)


@dataclass(frozen=True)
class LogitTransform:
    """The logits are `cap * tanh(scale * head(input_scale * states) / cap)`, for the backbone's output `states`."""

    input_scale: float | None
    """None if the head's input is not a multiple of the backbone's output."""
    scale: float
    cap: float | None

    def apply_in_place(self, head_outputs: Tensor) -> Tensor:
        if self.scale != 1:
            head_outputs.mul_(self.scale)
        return head_outputs if self.cap is None else head_outputs.div_(self.cap).tanh_().mul_(self.cap)


def measure_logit_transform(
    model: Any, blocks_parent: nn.Module, run_model: Callable[[], Any]
) -> LogitTransform | None:
    """Families name these settings in many ways, so substitute known outputs for the head's in one pass.

    None if the model transforms its logits in some other way.
    """
    head = model.get_output_embeddings()
    vocabulary_size = len(head.weight)
    trial_logits = torch.tensor(TRIAL_LOGITS, dtype=torch.float32, device=model.device)
    trial_logits = trial_logits.repeat(vocabulary_size // len(TRIAL_LOGITS) + 1)[:vocabulary_size]
    backbone_outputs: list[Tensor] = []
    head_inputs: list[Tensor] = []

    def substitute_logits(states: Tensor) -> Tensor:
        head_inputs.append(states)
        return trial_logits.repeat(*states.shape[:-1], 1)

    with (
        blocks_parent.register_forward_hook(lambda _, args, output: backbone_outputs.append(output[0])),
        override_forward(head, substitute_logits),
    ):
        logits = run_model().logits[0, -1].float()
    if not head_inputs or logits.shape != trial_logits.shape:
        return None
    scale = float(logits[0]) / TRIAL_LOGITS[0]
    saturated_logit = float(logits[len(TRIAL_LOGITS) - 1])
    cap = saturated_logit if saturated_logit < scale * TRIAL_LOGITS[-1] / 2 else None
    input_scale = _find_multiplier(backbone_outputs[0], head_inputs[0]) if backbone_outputs else None
    transform = LogitTransform(input_scale, scale, cap)
    return transform if torch.allclose(transform.apply_in_place(trial_logits), logits, rtol=1e-3) else None


def project_directions(
    model: Any, blocks_parent: nn.Module, transform: LogitTransform | None, directions: Tensor
) -> Tensor | None:
    """[n, vocabulary], from `directions` [n, d]. A soft cap is left out: its slope at 0 is 1."""
    if transform is None or transform.input_scale is None:
        return None
    directions = directions.to(model.device, torch.float32)
    norm = find_child(blocks_parent, *FINAL_NORM_NAMES)
    if norm is not None:
        # Families store the gain in different ways, so measure it on a vector of mean 0 and variance 1.
        signs = (1 - 2 * (torch.arange(directions.shape[-1], device=model.device) % 2)).to(model.dtype)
        positive, negative, shifted = norm(torch.stack([signs, -signs, signs + 1])[None])[0].float()
        if torch.allclose(positive, shifted, rtol=0.02, atol=1e-3):  # a LayerNorm, which subtracts the mean
            directions = directions - directions.mean(-1, keepdim=True)
        directions = directions * (positive - negative) / 2 * signs
    directions = directions * (transform.input_scale * transform.scale)
    linears: list[Any] = [find_child(blocks_parent, "project_out"), model.get_output_embeddings()]
    for linear in filter(None, linears):
        directions = nn.functional.linear(directions.to(linear.weight.dtype), linear.weight)
    return directions.float()


def _find_multiplier(inputs: Tensor, outputs: Tensor) -> float | None:
    """The number by which `inputs` was multiplied to give `outputs`, if there is one."""
    if inputs.shape != outputs.shape:
        return None
    inputs = inputs.float()
    outputs = outputs.float()
    if torch.equal(inputs, outputs):
        return 1.0
    multiplier = outputs.norm() / inputs.norm()
    return float(multiplier) if (outputs - multiplier * inputs).norm() <= 0.01 * outputs.norm() else None
