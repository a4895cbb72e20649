"""Carriers: the latents that best separate a class from the rest, and their top tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sae.analysis.pooling import PooledTexts, iterate_token_activations, tokenize_documents
from sae.analysis.probe_result import Carrier
from sae.analysis.probing.length import find_length_driven_latents
from sae.dictionary.sae import SAE
from sae.flags import Pooling
from sae.models.language_model import LanguageModel
from sae.models.token_decoding import decode_tokens_in_context

CARRIERS_PER_CLASS = 5
TEXTS_PER_CARRIER = 8  # its highest-activating texts, which are encoded again to find its top tokens
TOP_TOKEN_COUNT = 5
DECODING_RADIUS = 3  # a UTF-8 character spans at most four tokens


class LatentRanking(NamedTuple):
    """The latents that are higher in one class than in the rest, best first."""

    latents: np.ndarray
    """Without the length-driven ones."""
    length_driven_latents: list[int]
    """Those that would otherwise be carriers."""


class _Occurrence(NamedTuple):
    activation: float
    text_index: int
    token_index: int


def rank_latents(pooled: PooledTexts, y: np.ndarray, auroc: np.ndarray, pooling: Pooling) -> list[LatentRanking]:
    """For each class, by decreasing `auroc` [classes, width]."""
    rankings = []
    for class_index, class_auroc in enumerate(auroc):
        latents = np.argsort(-class_auroc, kind="stable")[: np.count_nonzero(class_auroc > 0.5)]
        is_length_driven = find_length_driven_latents(pooled, y == class_index, pooling)[latents]
        excluded_carriers = latents[:CARRIERS_PER_CLASS][is_length_driven[:CARRIERS_PER_CLASS]]
        rankings.append(LatentRanking(latents[~is_length_driven], excluded_carriers.tolist()))
    return rankings


def find_carriers(
    model: LanguageModel,
    sae: SAE,
    texts: Sequence[str],
    pooled: PooledTexts,
    y: np.ndarray,
    auroc: np.ndarray,
    rankings: list[LatentRanking],
) -> list[list[Carrier]]:
    """The first latents of each class's ranking, from the class indexes y [texts] and auroc [classes, width]."""
    latents = sorted({latent for ranking in rankings for latent in ranking.latents[:CARRIERS_PER_CLASS].tolist()})
    codes = pooled.codes[0][:, latents].tocsc()
    active_fractions = {}
    top_text_indexes = set()
    for class_index, ranking in enumerate(rankings):
        in_class = y == class_index
        for latent in ranking.latents[:CARRIERS_PER_CLASS].tolist():
            values = codes[:, [latents.index(latent)]].toarray()[:, 0]
            is_active = values > 0
            active_fractions[class_index, latent] = (is_active[in_class].mean(), is_active[~in_class].mean())
            top_text_indexes.update(np.argsort(-values * in_class, kind="stable")[:TEXTS_PER_CARRIER].tolist())

    top_tokens = _find_top_tokens(model, sae, [texts[index] for index in sorted(top_text_indexes)], latents)
    carriers: list[list[Carrier]] = [[] for _ in rankings]
    for (class_index, latent), (inside, outside) in active_fractions.items():
        carrier = Carrier(latent, float(auroc[class_index, latent]), float(inside), float(outside), top_tokens[latent])
        carriers[class_index].append(carrier)
    return carriers


@torch.no_grad()
def _find_top_tokens(
    model: LanguageModel, sae: SAE, texts: list[str], latents: list[int]
) -> dict[int, list[tuple[str, float]]]:
    """For each latent, the distinct tokens of `texts` with the highest activations."""
    documents = tokenize_documents(model, texts)
    strongest: dict[int, dict[int, _Occurrence]] = {latent: {} for latent in latents}  # by latent and token id
    for tokens in iterate_token_activations(model, sae, documents):
        codes = sae.encode(tokens.activations)
        mask = torch.isin(codes.latents, codes.latents.new_tensor(latents))
        columns = (codes.latents, codes.values, tokens.text_indexes[codes.rows], tokens.token_indexes[codes.rows])
        for latent, *fields in zip(*(column[mask].tolist() for column in columns), strict=True):
            occurrence = _Occurrence(*fields)
            token_id = int(documents[occurrence.text_index][occurrence.token_index])
            strongest[latent][token_id] = max(occurrence, strongest[latent].get(token_id, occurrence))
    return {latent: _decode_top_tokens(model, documents, list(strongest[latent].values())) for latent in latents}


def _decode_top_tokens(
    model: LanguageModel, documents: list[np.ndarray], occurrences: list[_Occurrence]
) -> list[tuple[str, float]]:
    activation_by_token: dict[str, float] = {}
    for activation, text_index, token_index in sorted(occurrences, reverse=True):
        start = max(0, token_index - DECODING_RADIUS)
        token_ids = documents[text_index][start : token_index + DECODING_RADIUS + 1].tolist()
        activation_by_token.setdefault(decode_tokens_in_context(model, token_ids)[token_index - start], activation)
        if len(activation_by_token) == TOP_TOKEN_COUNT:
            break
    return list(activation_by_token.items())
