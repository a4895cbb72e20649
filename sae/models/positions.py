"""The position of each token of a forward pass within its sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sae.models.kv_cache import count_cached_tokens, find_cache


@dataclass(frozen=True, eq=False)
class PassLayout:
    """What the arguments of one call of the decoder say about its tokens."""

    shape: tuple[int, int]
    """The row count and the number of new tokens per row."""
    offset: int = 0
    """The number of positions that the cache held before the call."""
    attention_mask: Any = None
    position_ids: Tensor | None = None
    input_ids: Tensor | None = None
    """None if the decoder received embeddings."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], previous: "PassLayout | None") -> "PassLayout":
        """`previous` is the layout of the preceding call, if it was observed."""
        tokens = arguments.get("input_ids")
        if tokens is None:
            tokens = arguments["inputs_embeds"]
        row_count, token_count = tokens.shape[:2]
        attention_mask: Any = arguments.get("attention_mask")
        position_ids = arguments.get("position_ids")
        offset = count_cached_tokens(find_cache(arguments))
        if offset is None and _has_dimensions(attention_mask, 2) and attention_mask.shape[1] > token_count:
            offset = attention_mask.shape[1] - token_count
        elif offset is None and previous is not None and previous.shape[0] == row_count:
            offset = previous.offset + previous.shape[1]
            last_positions = previous.compute_positions(tokens.device).amax(1, keepdim=True)
            position_ids = last_positions + torch.arange(1, token_count + 1, device=tokens.device)
        elif offset is None:
            offset = 1  # the length is unknown, but the state holds at least the BOS
        return cls((row_count, token_count), offset, attention_mask, position_ids, arguments.get("input_ids"))

    def compute_positions(self, device: torch.device) -> Tensor:
        """[batch, positions] int64: each token's index among the real tokens of its sequence, or -1 for padding."""
        end = self.offset + self.shape[1]
        mask = self.attention_mask
        if isinstance(mask, Mapping):  # one mask per layer type
            mask = mask.get("full_attention")
        if _has_dimensions(mask, 2) and mask.shape[1] >= end:
            is_real = mask[:, :end].to(device, torch.bool)
            return (is_real.cumsum(1) * is_real - 1)[:, self.offset :]

        if self.position_ids is not None and self.position_ids.ndim == 2:
            positions = self.position_ids.to(device, torch.long)
        else:
            positions = torch.arange(self.offset, end, device=device)
        if _has_dimensions(mask, 4) and mask.shape[3] >= end:
            # `generate` expands the mask for a static cache. Only a real token attends to itself.
            diagonal = mask[:, 0].diagonal(self.offset, 1, 2).to(device)
            positions = torch.where(diagonal == 0 if diagonal.is_floating_point() else diagonal.bool(), positions, -1)
        return positions.expand(self.shape)


def _has_dimensions(mask: Any, dimension_count: int) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == dimension_count
