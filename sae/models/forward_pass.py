"""Calling a transformers model on a padded batch, so that each sequence gets the result that it has alone."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sae.models.architecture import get_backbone, get_first_position_id, is_causal_model
from sae.models.module_overrides import override_forward
from sae.models.token_batch import TokenBatch


def run_forward_pass(model: Any, batch: TokenBatch, **model_kwargs: Any) -> Any:
    device = model.device
    mask = batch.attention_mask.to(device)
    is_causal = is_causal_model(model.config)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids.to(device)}
    if is_causal:
        inputs["use_cache"] = False
    if is_causal and not batch.has_left_padding:
        # No real token attends to right padding, and a mask of ones selects the faster causal kernel.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    else:
        inputs["attention_mask"] = mask.long()
    if batch.has_left_padding and "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0) + get_first_position_id(model)
    with use_row_wise_rope(model, mask):
        return model(**inputs | model_kwargs)


@contextmanager
def use_row_wise_rope(model: Any, attention_mask: Tensor | None = None) -> Iterator[None]:
    """LongRoPE selects its frequencies by the batch's largest position. Make it select them for each row.

    `attention_mask` [batch, positions] is needed where the position ids count right padding too.
    """
    rope_parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    rotary: Any = getattr(get_backbone(model), "rotary_emb", None)
    if rotary is None or rope_parameters.get("rope_type") != "longrope":
        yield
        return
    threshold = rope_parameters["original_max_position_embeddings"]
    compute_rotation = rotary.forward

    def compute_row_wise_rotation(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        if attention_mask is not None:
            position_ids = position_ids * attention_mask
        is_long = position_ids.amax(1, keepdim=True) >= threshold
        short_rotation = compute_rotation(x, position_ids * ~is_long)
        long_rotation = compute_rotation(x, position_ids)
        pairs = zip(long_rotation, short_rotation, strict=True)
        return tuple(torch.where(is_long[..., None], long_part, short_part) for long_part, short_part in pairs)

    with override_forward(rotary, compute_row_wise_rotation):
        yield
