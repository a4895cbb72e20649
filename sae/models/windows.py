"""Activations of a text of any length, from sequences no longer than a dictionary's context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sae.dictionary.origin import Origin
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.token_batch import plan_batches

MAX_BATCH_POSITIONS = 4096


def capture_in_windows(
    model: LanguageModel, origin: Origin, token_ids: Sequence[int], exact: bool = True
) -> tuple[Tensor, Tensor]:
    """One row per token, [n, d or 2d] fp32, and an [n] bool mask of the valid rows, both on the model's device.

    `token_ids` has no BOS. A special token's row is not valid, nor is the first token's where no BOS precedes it.
    Windows overlap by half, so that a token keeps at least half a window of the text around it.
    """
    hook_point = HookPoint.from_origin(origin)
    width = model.hidden_size * (2 if origin.site == "transcoder" else 1)
    rows = torch.empty(len(token_ids), width, dtype=torch.float32, device=model.device)
    is_valid = torch.empty(len(token_ids), dtype=torch.bool, device=model.device)
    window_length = model.get_window_length(origin)
    prefix_length = model.get_prefix_length(origin)
    windows = _plan_windows(len(token_ids), window_length, model.is_causal)
    sequences = [model.add_special_tokens(token_ids[start : start + window_length], origin) for start, _ in windows]
    for indexes in plan_batches([len(sequence) for sequence in sequences], MAX_BATCH_POSITIONS, sort=False):
        batch = model.create_batch([sequences[index] for index in indexes])
        activations = model.capture_activations(batch, [hook_point], exact=exact)[hook_point]
        content_mask = model.get_content_mask(batch)
        for row_index, index in enumerate(indexes):
            start, kept = windows[index]
            positions = slice(kept.start - start + prefix_length, kept.stop - start + prefix_length)
            rows[kept] = activations[row_index, positions]
            is_valid[kept] = content_mask[row_index, positions]
    return rows, is_valid


def _plan_windows(token_count: int, window_length: int, is_causal: bool) -> list[tuple[int, slice]]:
    """Each window's first token, and the tokens whose rows it supplies. An encoder's windows supply their middle."""
    stride = max(1, window_length // 2)
    right_margin = 0 if is_causal else window_length // 4
    windows: list[tuple[int, slice]] = []
    kept_start = 0
    while kept_start < token_count:
        start = min(len(windows) * stride, max(0, token_count - window_length))
        end = start + window_length
        kept_stop = token_count if end >= token_count else end - right_margin
        windows.append((start, slice(kept_start, kept_stop)))
        kept_start = kept_stop
    return windows
