"""Selecting the token positions at which an intervention acts."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sae.errors import InputError
from sae.models.hooks import HookCall
from sae.side_effects import use_default_tensor_settings

Positions = int | Iterable[int] | Iterable[bool] | Iterable[Iterable[bool]] | Tensor
"""Indices among each sequence's real tokens (the first is 0), or a boolean mask over the input's columns."""


@use_default_tensor_settings()
def resolve_positions(positions: Positions | None, device: torch.device) -> Tensor | None:
    """Long indices [n], a boolean mask [B or 1, columns], or None for the default: the content tokens."""
    if positions is None:
        return None
    error = InputError(
        "positions must be integer indices, such as [5] or range(1, 4), or a mask of 1 or 2 dimensions with a boolean "
        f"dtype (`mask.bool()`), got {' '.join(repr(positions).split()):.60}"
    )
    if isinstance(positions, str):
        raise error
    try:
        is_array = hasattr(positions, "shape") or not isinstance(positions, Iterable)
        tensor = torch.as_tensor(positions if is_array else list(positions), device=device).clone()  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise error from None
    if tensor.dtype == torch.bool and tensor.ndim in (1, 2):
        return torch.atleast_2d(tensor)
    if tensor.dtype == torch.bool or tensor.ndim > 1 or (tensor.is_floating_point() and tensor.numel()):
        raise error
    if (tensor < 0).any():
        raise InputError(
            f"positions count from the first token at 0 and cannot be negative, got {int(tensor.min())}; "
            "the last token is `input_ids.shape[1] - 1`"
        )
    if len(tensor.unique()) < tensor.numel():
        raise InputError("positions has a repeated index; if it is a mask of 0 and 1, convert it with `.bool()`")
    return tensor.long().flatten()


def select_positions(positions: Tensor | None, call: HookCall) -> Tensor:
    """[B, T] bool: the tokens of this forward pass that the resolved `positions` select. Never padding."""
    if positions is None:
        return call.content_mask
    if positions.dtype != torch.bool:
        return torch.isin(call.positions, positions)
    batch_size, column_count = call.outputs.shape[:2]
    require_mask_rows(positions, batch_size)
    mask = positions[:, call.offset : call.offset + column_count]
    # Columns past the end of the mask, such as generated tokens, are not selected.
    return pad(mask, (0, column_count - mask.shape[1])) & (call.positions >= 0)


def require_mask_rows(mask: Tensor, sequence_count: int) -> None:
    if len(mask) not in (1, sequence_count):
        raise InputError(f"the positions mask has {len(mask)} rows, but the input has {sequence_count} sequences")


def require_selected_position(positions: Tensor | None, position_count: int) -> None:
    """Refuse resolved `positions` that select none of the first `position_count` tokens."""
    if positions is None:
        return
    is_selected = positions[:, :position_count] if positions.dtype == torch.bool else positions < position_count
    if not is_selected.any():
        raise InputError(f"positions selects none of the tokens that the model reads, 0 to {position_count - 1}")
