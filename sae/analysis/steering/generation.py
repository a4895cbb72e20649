"""Generating text, with or without a clamp."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sae.analysis.steering.clamping import Clamp, apply_clamp
from sae.analysis.steering.positions import require_mask_rows, require_selected_position
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.models.forward_pass import use_row_wise_rope
from sae.models.language_model import LanguageModel
from sae.models.prompts import Prompt, convert_to_list, is_single_prompt, tokenize_prompt
from sae.models.token_batch import TokenBatch, plan_batches
from sae.side_effects import use_default_tensor_settings

MAX_BATCH_ROWS = 128
MAX_BATCH_POSITIONS = 16_384  # bounds the KV cache
# transformers samples from torch's global generator, which all models and threads share.
_RANDOM_STATE_LOCK = threading.RLock()


class Continuation(NamedTuple):
    prompt_ids: list[int]
    new_ids: list[int]
    """Up to and including the token that ends the text."""

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.new_ids


def generate_text(
    model: LanguageModel,
    sae: SAE,
    prompt: Prompt | Iterable[Prompt],
    clamp: Clamp | None,
    *,
    seed: int | None,
    max_new_tokens: int,
    chat: bool,
    sampling: dict[str, Any],
) -> str | list[str]:
    """The new text after one prompt, or a list for several prompts or samples."""
    model.require_causal("generate")
    require_positive(max_new_tokens=max_new_tokens)
    prompt_ids = [tokenize_prompt(model, item, chat, max_new_tokens, sae.origin) for item in convert_to_list(prompt)]
    if clamp is not None and prompt_ids:
        # The last new token is never an input of the model.
        require_selected_position(clamp.positions, max(map(len, prompt_ids)) + max_new_tokens - 1)
    continuations = generate_continuations(model, sae, prompt_ids, clamp, seed, max_new_tokens, sampling)
    texts = [decode_continuation(model, continuation) for continuation in continuations]
    return texts[0] if is_single_prompt(prompt) and len(texts) == 1 else texts


@use_default_tensor_settings()
def generate_continuations(
    model: LanguageModel,
    sae: SAE,
    prompt_ids: list[list[int]],
    clamp: Clamp | None,
    seed: int | None,
    max_new_tokens: int,
    sampling: dict[str, Any],
) -> list[Continuation]:
    """The continuations, grouped by prompt. A positions mask covers the columns of all the prompts, left-padded."""
    settings = resolve_generation_settings(model, sampling) | {"max_new_tokens": max_new_tokens}
    lengths = [len(token_ids) + max_new_tokens for token_ids in prompt_ids]
    continuations = []
    with model.use_precision(exact=True), use_row_wise_rope(model.model), _seed_random_state(seed, model.device):
        for indexes in plan_batches(lengths, MAX_BATCH_POSITIONS, sort=False, max_rows=MAX_BATCH_ROWS):
            batch_clamp = clamp and _slice_clamp(clamp, prompt_ids, indexes, _count_rows_per_prompt(model, settings))
            with apply_clamp(model, sae, batch_clamp) if batch_clamp else nullcontext():
                continuations += _generate_batch(model, [prompt_ids[index] for index in indexes], settings)
    return continuations


def _generate_batch(model: LanguageModel, prompt_ids: list[list[int]], settings: dict[str, Any]) -> list[Continuation]:
    batch = TokenBatch.from_token_ids(prompt_ids, settings["pad_token_id"], padding_side="left", device=model.device)
    try:
        output_ids = model.model.generate(
            input_ids=batch.input_ids, attention_mask=batch.attention_mask.long(), **settings
        )
    except ValueError as error:
        raise InputError(f"cannot generate: {' '.join(str(error).split())}") from error
    stop_token_ids = {settings["pad_token_id"], *settings["eos_token_id"]}
    samples_per_prompt = len(output_ids) // len(prompt_ids)
    continuations = []
    for row, new_ids in enumerate(output_ids[:, batch.input_ids.shape[1] :].tolist()):
        length = next((index + 1 for index, token in enumerate(new_ids) if token in stop_token_ids), len(new_ids))
        continuations.append(Continuation(prompt_ids[row // samples_per_prompt], new_ids[:length]))
    return continuations


def _slice_clamp(clamp: Clamp, prompt_ids: list[list[int]], indexes: list[int], rows_per_prompt: int) -> Clamp:
    """`clamp`, with its positions mask cut to the rows and columns of the batch of the prompts at `indexes`."""
    mask = clamp.positions
    if mask is None or mask.dtype != torch.bool:
        return clamp
    require_mask_rows(mask, len(prompt_ids))
    column_count = max(map(len, prompt_ids))
    if mask.shape[1] < column_count:
        raise InputError(
            f"the positions mask has {mask.shape[1]} columns, but the longest prompt has {column_count} tokens, "
            "special tokens included"
        )
    first_column = column_count - max(len(prompt_ids[index]) for index in indexes)
    batch_mask = mask.expand(len(prompt_ids), -1)[indexes, first_column:]
    return replace(clamp, positions=batch_mask.repeat_interleave(rows_per_prompt, dim=0))


def _count_rows_per_prompt(model: LanguageModel, settings: dict[str, Any]) -> int:
    """How many times transformers repeats each prompt in its batch."""
    defaults = model.model.generation_config
    return max(settings.get(name, getattr(defaults, name)) or 1 for name in ("num_beams", "num_return_sequences"))


def decode_continuation(model: LanguageModel, continuation: Continuation) -> str:
    # Decoded alone, the new tokens would lose their leading space in a SentencePiece vocabulary.
    sequences = [continuation.prompt_ids, continuation.token_ids]
    prompt_text, full_text = model.tokenizer.batch_decode(
        sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return full_text[len(os.path.commonprefix([prompt_text, full_text])) :]  # noqa: RUF071


def resolve_generation_settings(model: LanguageModel, sampling: dict[str, Any]) -> dict[str, Any]:
    """Validate `sampling`, and complete it to the keyword arguments of transformers' `generate`."""
    settings = {name: value for name, value in sampling.items() if value is not None}
    for name, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{name} must be finite, got {value}")
    for name in settings.keys() & {"temperature", "repetition_penalty"}:
        settings[name] = float(settings[name])  # transformers refuses an integer
    if settings.get("temperature") == 0:
        del settings["temperature"]
        settings["do_sample"] = False
    if "stop_strings" in settings:
        settings["tokenizer"] = model.tokenizer
    eos_candidates = (
        settings.get("eos_token_id"),
        model.model.generation_config.eos_token_id,
        model.tokenizer.eos_token_id,
        model.bos_token_id,
    )
    eos_token_ids = torch.tensor(next(ids for ids in eos_candidates if ids is not None)).flatten().tolist()
    defaults = {"do_sample": True, "pad_token_id": eos_token_ids[0]}
    return defaults | settings | {"eos_token_id": eos_token_ids, "return_dict_in_generate": False}


@contextmanager
def _seed_random_state(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block, and restore the caller's random state afterwards.

    Unseeded generation takes the lock too, or it would consume the random numbers of a seeded one.
    """
    devices: list[int] | None = [] if device.type == "cpu" else None
    with _RANDOM_STATE_LOCK, torch.random.fork_rng(devices, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            generator = torch.default_generator if device.type == "cpu" else torch
            generator.manual_seed(int(seed) % 2**64)
        yield
