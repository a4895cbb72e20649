"""Text sampled from the model itself, for users who have no corpus."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.int8 import Int8Blocks, create_calibration_batch, create_int8_blocks
from sae.models.kv_cache import find_cache, get_cache_argument_name
from sae.models.language_model import LanguageModel
from sae.models.output_head import OutputHead
from sae.models.prompts import get_start_token_id
from sae.side_effects import use_default_tensor_settings

TOP_K = 64
FIRST_TOKEN_TOP_K = 5000  # a wide choice of first token spreads the texts over more subjects
TOP_K_GROUP_SIZE = 32
REPETITION_PENALTY = 0.7  # subtracted from a token's logit for each recent occurrence; small models loop without it
REPETITION_WINDOW = 32
CPU_KV_CACHE_BYTES = 2**29
GPU_KV_CACHE_BYTES = 2**33
FIRST_BATCH_ROWS = 48  # doubles with each batch, so that a request for a few thousand tokens is quick
MEMOIZED_TOKEN_COUNT = 2**21  # per seed; training and the index both read the start of the same text

# For each model, the sampled batches by (weight fingerprint, seed, length, batch index).
_SAMPLED_BATCHES: WeakKeyDictionary[LanguageModel, dict[tuple[str, str, int, int], Tensor]] = WeakKeyDictionary()


class _Int8Model(NamedTuple):
    blocks: Int8Blocks
    compute_logits: Callable[[Tensor], Tensor]


def sample_sequences(model: LanguageModel, length: int, seed: str) -> Iterator[list[int]]:
    """Endless sequences of `length` tokens. Each is sampled from the start token alone, and holds no special token."""
    model.require_causal("sampling text (--data self)")
    weight_fingerprint = model.fingerprint
    head = OutputHead(model)
    max_rows = _compute_max_rows(model, length)
    get_int8_model = lru_cache(partial(_create_int8_model, model, head))
    for batch_index in count():
        # Text that was sampled under an intervention is not the model's own, so it is not memoized.
        memoized = {} if model.has_interventions else _SAMPLED_BATCHES.setdefault(model, {})
        key = (weight_fingerprint, seed, length, batch_index)
        token_ids = memoized.get(key)
        if token_ids is None:
            generator = torch.Generator(model.device).manual_seed(zlib.crc32(f"{seed} {batch_index}".encode()))
            row_count = min(max_rows, FIRST_BATCH_ROWS << min(batch_index, 10))
            int8_model = get_int8_model() if batch_index else None  # one batch does not repay the conversion
            token_ids = _sample_batch(model, head, int8_model, row_count, length, generator).cpu()
            if batch_index * max_rows * length < MEMOIZED_TOKEN_COUNT:
                memoized[key] = token_ids
        yield from token_ids.tolist()


def select_top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A faster, unsorted `logits.topk(k)` for [n, vocabulary].

    The k largest lie in the k groups with the largest maxima, or in the remainder that fills no group.
    """
    row_count, vocabulary_size = logits.shape
    group_count = vocabulary_size // TOP_K_GROUP_SIZE
    if group_count <= k:
        return logits.topk(min(k, vocabulary_size), sorted=False)
    grouped_size = group_count * TOP_K_GROUP_SIZE
    group_maxima = logits[:, :grouped_size].unflatten(1, (TOP_K_GROUP_SIZE, group_count)).amax(1)
    top_groups = group_maxima.topk(k, sorted=False).indices
    members = top_groups[:, None] + group_count * torch.arange(TOP_K_GROUP_SIZE, device=logits.device)[:, None]
    remainder = torch.arange(grouped_size, vocabulary_size, device=logits.device).expand(row_count, -1)
    candidates = torch.cat([members.flatten(1), remainder], 1)
    scores, candidate_indexes = logits.gather(1, candidates).topk(k, sorted=False)
    return scores, candidates.gather(1, candidate_indexes)


def _compute_max_rows(model: LanguageModel, length: int) -> int:
    """The number of sequences that are sampled at once."""
    row_bytes = 4 * length * model.hidden_size * model.layer_count
    if model.device.type == "cpu":
        return max(1, min(CPU_KV_CACHE_BYTES // row_bytes, 128))
    return max(1, min(GPU_KV_CACHE_BYTES // row_bytes, 1024))


@use_default_tensor_settings()
def _create_int8_model(model: LanguageModel, head: OutputHead) -> _Int8Model | None:
    blocks = create_int8_blocks(model, [HookPoint(model.layer_count - 1)])
    return None if blocks is None else _Int8Model(blocks, head.convert_to_int8(create_calibration_batch(model)))


@use_default_tensor_settings()
def _sample_batch(
    model: LanguageModel,
    head: OutputHead,
    int8_model: _Int8Model | None,
    row_count: int,
    length: int,
    generator: torch.Generator,
) -> Tensor:
    """[row_count, length] token ids, without the start token."""
    from sae.models.static_cache import SingleQueryAttention, create_static_cache  # imports transformers

    token_ids = torch.full((row_count, length + 1), get_start_token_id(model), device=model.device)
    attention_mask = torch.ones_like(token_ids)
    token_count = min(len(model.tokenizer), model.vocabulary_size)
    special_ids = model.special_token_ids[model.special_token_ids < token_count].to(model.device)
    cache_name = get_cache_argument_name(model.model)
    static_cache = create_static_cache(model.model, length)
    cache = static_cache
    compute_logits: Callable[[Tensor], Tensor] = head.compute_logits
    # int8 layers return fp32, and the cache keeps the dtype of position 0, which must therefore run in fp32.
    with head.defer_projection(exact=int8_model is not None), ExitStack() as stack:
        for step in range(1, length + 1):
            if step == 2 and int8_model is not None:
                stack.enter_context(int8_model.blocks.use_int8())
                compute_logits = int8_model.compute_logits
            if static_cache is not None:
                static_cache.filled_length = step
            start = 0 if cache is None else step - 1
            inputs = {"input_ids": token_ids[:, start:step], "attention_mask": attention_mask[:, :step]}
            if cache is not None:
                inputs[cache_name] = cache
            if cache_name == "cache_params":  # a state-space model takes the mask of the new tokens only
                inputs["attention_mask"] = attention_mask[:, start:step]
            with nullcontext() if static_cache is None else SingleQueryAttention(static_cache):
                output = model.model(**inputs, use_cache=True)
            cache = find_cache(output)

            logits = compute_logits(output.logits[:, -1])[:, :token_count].index_fill_(1, special_ids, -torch.inf)
            recent_ids = token_ids[:, max(0, step - REPETITION_WINDOW) : step]
            logits.scatter_add_(1, recent_ids, torch.full_like(recent_ids, -REPETITION_PENALTY, dtype=logits.dtype))
            scores, candidates = select_top_k(logits, TOP_K if step > 1 else FIRST_TOKEN_TOP_K)
            if step == 1 and scores.isnan().any():
                raise InputError(f"{model.name} gives NaN logits in {model.precision}")
            choices = scores.float().softmax(-1).multinomial(1, generator=generator)
            token_ids[:, step] = candidates.gather(1, choices)[:, 0]
    return token_ids[:, 1:]
