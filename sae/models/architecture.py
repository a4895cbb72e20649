"""What kind of model a transformers config describes, and how it numbers its positions."""

from typing import Any

from torch import nn

from sae.errors import InputError

UNLIMITED_POSITIONS = 2**20


def require_single_stack(config: Any, model_name: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"{model_name} is a sequence-to-sequence model ({config.model_type}); "
            "expected a causal language model, such as GPT-2, or an encoder, such as BERT"
        )


def is_causal_model(config: Any) -> bool:
    """False for an encoder, whose tokens also attend to later ones."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = config.get_text_config()
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False))
    return getattr(config, "use_bidirectional_attention", None) is not True and getattr(config, "is_causal", True)


def get_backbone(model: Any) -> nn.Module:
    """The module that holds the blocks, and receives the attention mask and the cache."""
    return model.get_decoder() if is_causal_model(model.config) else model.base_model


def get_first_position_id(model: Any) -> int:
    """0, except in RoBERTa and its relatives, which count from one past the padding token's id."""
    padding_index = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    has_position_table = hasattr(getattr(model.base_model, "embeddings", None), "position_embeddings")
    return padding_index + 1 if has_position_table and padding_index is not None else 0


def get_max_positions(model: Any) -> int:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit - get_first_position_id(model) if limit else UNLIMITED_POSITIONS
