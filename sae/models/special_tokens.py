"""A tokenizer's special tokens, and the ones that the model expects around a text."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sae.errors import InputError


@dataclass(frozen=True, eq=False)
class SpecialTokens:
    ids: Tensor
    """[n] int64, sorted, on the CPU."""
    has_own_bos: bool
    bos_id: int
    """The BOS or CLS token. A tokenizer with neither uses its EOS where a BOS is requested."""
    suffix_ids: tuple[int, ...]
    """An encoder's SEP token; empty for a causal model."""
    pad_id: int
    _ids_by_device: dict[torch.device, Tensor] = field(default_factory=dict)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, is_causal: bool, model_name: str) -> "SpecialTokens":
        own_bos_id = _get_first_id(tokenizer, "bos", "cls") if is_causal else _get_first_id(tokenizer, "cls", "bos")
        bos_id = tokenizer.eos_token_id if own_bos_id is None else own_bos_id
        if bos_id is None:
            raise InputError(f"the tokenizer of {model_name} has no BOS, CLS or EOS token")
        added_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
        ids = torch.tensor(sorted({*tokenizer.all_special_ids, *added_ids}), device="cpu")
        if is_causal:
            return cls(ids, own_bos_id is not None and not _is_chat_marker(tokenizer), bos_id, (), bos_id)
        separator_id = _get_first_id(tokenizer, "sep", "eos")
        suffix_ids = () if separator_id is None else (separator_id,)
        pad_id = bos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        return cls(ids, own_bos_id is not None, bos_id, suffix_ids, pad_id)

    def get_affixes(self, prepend_bos: bool | None) -> tuple[list[int], list[int]]:
        """The tokens before and after a text. None is the model's own convention."""
        if prepend_bos is None:
            prepend_bos = self.has_own_bos
        return ([self.bos_id], list(self.suffix_ids)) if prepend_bos else ([], [])

    def compute_mask(self, token_ids: Tensor) -> Tensor:
        """True where `token_ids` holds a special token."""
        if token_ids.device not in self._ids_by_device:
            self._ids_by_device[token_ids.device] = self.ids.to(token_ids.device)
        return torch.isin(token_ids, self._ids_by_device[token_ids.device])


def _is_chat_marker(tokenizer: Any) -> bool:
    """Whether the BOS only opens chat turns, as SmolLM2-Instruct's does, and is never added to plain text."""
    is_in_template = bool(tokenizer.bos_token) and tokenizer.bos_token in str(tokenizer.chat_template)
    return is_in_template and tokenizer.bos_token_id not in tokenizer("a").input_ids


def _get_first_id(tokenizer: Any, *roles: str) -> int | None:
    token_ids = (getattr(tokenizer, f"{role}_token_id") for role in roles)
    return next((token_id for token_id in token_ids if token_id is not None), None)
