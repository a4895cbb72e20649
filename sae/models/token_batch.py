"""Grouping token sequences into forward passes, and padding them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sae.errors import InputError


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """The padded token sequences of one forward pass.

    Attributes:
        input_ids: [batch, positions] int64.
        attention_mask: [batch, positions] bool; False at padding.
        document_ids: [batch] int64; the document that each sequence comes from.
    """

    input_ids: Tensor
    attention_mask: Tensor
    document_ids: Tensor

    @classmethod
    def from_token_ids(
        cls,
        sequences: Sequence[Any],
        pad_token_id: int,
        *,
        document_ids: Any = None,
        length: int | None = None,
        padding_side: Literal["left", "right"] = "right",
        device: str | torch.device = "cpu",
    ) -> "TokenBatch":
        """Pad sequences to one length.

        Args:
            sequences: Lists or one-dimensional arrays of token ids. Each already has its special tokens, such as a BOS.
            pad_token_id: The id that fills the padding.
            document_ids: One integer per sequence. Default: 0, 1, 2 and so on.
            length: The padded length. Default: that of the longest sequence.
            padding_side: `right` (the default) or `left`.
            device: The device of the tensors. Default: the CPU.

        Raises:
            InputError: If a sequence exceeds `length`, or `document_ids` or `padding_side` is invalid.
        """
        if padding_side not in ("left", "right"):
            raise InputError(f"padding_side must be left or right, got {padding_side!r}")
        max_length = max(map(len, sequences), default=1)
        if length is None:
            length = max_length
        if length < max_length:
            raise InputError(f"length is {length}, but the longest sequence has {max_length} tokens")
        if document_ids is None:
            document_ids = np.arange(len(sequences))
        if len(document_ids) != len(sequences):
            raise InputError(f"expected {len(sequences)} document_ids, got {len(document_ids)}")

        input_ids = np.full((len(sequences), length), pad_token_id, dtype=np.int64)
        attention_mask = np.zeros(input_ids.shape, dtype=bool)
        for row_index, sequence in enumerate(sequences):
            start = length - len(sequence) if padding_side == "left" else 0
            input_ids[row_index, start : start + len(sequence)] = sequence
            attention_mask[row_index, start : start + len(sequence)] = True
        batch = cls(
            torch.from_numpy(input_ids).to(device),
            torch.from_numpy(attention_mask).to(device),
            torch.as_tensor(document_ids, dtype=torch.long, device=device),
        )
        if padding_side == "right":
            vars(batch)["has_left_padding"] = False  # known here without synchronizing with the device
        return batch

    @cached_property
    def has_left_padding(self) -> bool:
        """Whether padding precedes a real token in any sequence."""
        return bool((self.attention_mask[:, 1:] > self.attention_mask[:, :-1]).any())

    @property
    def lengths(self) -> Tensor:
        """[batch] int64: the token count of each sequence, with its special tokens and without padding."""
        return self.attention_mask.sum(1)


def plan_batches(
    lengths: Sequence[int],
    max_positions: int,
    *,
    sort: bool = True,
    round_length: Callable[[int], int] | None = None,
    max_rows: int | None = None,
) -> list[list[int]]:
    """Group sequences into forward passes.

    Args:
        lengths: The token count of each sequence.
        max_positions: The limit on a pass's row count times its padded length. A longer sequence runs alone.
        sort: Put the longest sequences first, which minimizes padding (the default). False keeps the given order.
        round_length: Maps a length to the length that it will be padded to. Default: no rounding.
        max_rows: The limit on a pass's row count. Default: none.

    Returns:
        The sequence indexes of each pass.
    """
    order = list(range(len(lengths)))
    if sort:
        order.sort(key=lambda index: -lengths[index])
    batches: list[list[int]] = []
    batch_length = 0
    for index in order:
        length = lengths[index] if round_length is None else round_length(lengths[index])
        batch_length = max(batch_length, length)
        if batches and len(batches[-1]) != max_rows and (len(batches[-1]) + 1) * batch_length <= max_positions:
            batches[-1].append(index)
        else:
            batches.append([index])
            batch_length = length
    return batches
