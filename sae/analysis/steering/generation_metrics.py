"""Scoring continuations on the unsteered model: how strongly a concept appears, and how fluent the text is."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sae.analysis.steering.generation import Continuation, decode_continuation
from sae.dictionary.sae import SAE
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall
from sae.models.language_model import LanguageModel
from sae.models.token_batch import plan_batches

MAX_BATCH_POSITIONS = 512  # bounds the logits


class SequenceOutputs(NamedTuple):
    """One sequence's activations at a hook point, [T, d] each, its logits [T, vocabulary] and its content mask [T]."""

    inputs: Tensor
    outputs: Tensor
    logits: Tensor
    content_mask: Tensor


@torch.no_grad()
def score_continuations(
    model: LanguageModel, sae: SAE, feature_id: int, continuations: list[Continuation], keywords: Sequence[str] = ()
) -> dict[str, Any]:
    """The metrics of one row of a sweep, and its texts."""
    total_loss = 0.0
    total_peak_activation = 0.0
    sequence_outputs = run_sequences(model, sae, [continuation.token_ids for continuation in continuations])
    for (prompt_ids, new_ids), (inputs, _, logits, content_mask) in zip(continuations, sequence_outputs, strict=True):
        targets = torch.tensor(new_ids, device=model.device)
        total_loss += float(cross_entropy(logits[len(prompt_ids) - 1 : -1].float(), targets, reduction="sum"))
        new_inputs = inputs[len(prompt_ids) :][content_mask[len(prompt_ids) :]]
        if len(new_inputs):
            total_peak_activation += float(sae.encode_latents(new_inputs, [feature_id]).max())
    texts = [decode_continuation(model, continuation) for continuation in continuations]
    return {
        "activation": total_peak_activation / len(continuations),
        "keyword_rate": compute_keyword_rate(texts, keywords) if keywords else None,
        "perplexity": math.exp(total_loss / sum(len(new_ids) for _, new_ids in continuations)),
        "repetition": _compute_repetition(continuations),
        "texts": texts,
    }


def compute_keyword_rate(texts: Sequence[str], keywords: Sequence[str]) -> float:
    """The fraction of texts that contain a keyword as a whole word, in any case, with or without a final s."""
    alternatives = "|".join(re.escape(keyword.strip()) for keyword in keywords)
    pattern = re.compile(rf"(?<!\w)(?:{alternatives})s?(?!\w)", re.IGNORECASE)
    return sum(bool(pattern.search(text)) for text in texts) / len(texts)


def _compute_repetition(continuations: list[Continuation]) -> float:
    """The fraction of bigrams that occurred earlier in the same continuation."""
    bigram_lists = [list(pairwise(new_ids)) for _, new_ids in continuations]
    repeat_count = sum(len(bigrams) - len(set(bigrams)) for bigrams in bigram_lists)
    return repeat_count / max(1, sum(map(len, bigram_lists)))


def run_sequences(model: LanguageModel, sae: SAE, sequences: list[list[int]]) -> Iterator[SequenceOutputs]:
    """Run the whole model on the sequences, and yield the outputs of each in order."""
    hook_point = HookPoint.from_origin(sae.origin)
    calls: list[HookCall] = []

    def record_call(call: HookCall) -> Tensor:
        calls.append(call)
        return call.outputs

    for indexes in plan_batches([len(sequence) for sequence in sequences], MAX_BATCH_POSITIONS, sort=False):
        batch = model.create_batch([sequences[index] for index in indexes])
        with model.register_intervention(hook_point, record_call), model.use_precision(exact=True):
            logits = model.compute_logits(batch)
        call = calls.pop()
        tensors = (call.inputs, call.outputs, logits, model.get_content_mask(batch))
        for row, index in enumerate(indexes):
            yield SequenceOutputs(*(tensor[row, : len(sequences[index])] for tensor in tensors))
