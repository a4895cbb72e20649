"""Search for the features that represent a word or phrase."""

import torch
from torch import Tensor

from sae.analysis.features.feature import FeatureList
from sae.analysis.features.index import FeatureIndex
from sae.analysis.features.inspection import require_bounded_text
from sae.dictionary.sae import DENSE_ENCODE_MAX_ROWS, SAE
from sae.errors import InputError, require_positive
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.token_decoding import decode_token_bytes, is_continuation
from sae.models.windows import capture_in_windows
from sae.side_effects import use_default_tensor_settings

# Averaging the codes over several prefixes reduces the effect of any one position or phrasing.
PREFIXES = ("The", "Topic:", "It is about", "We know that", "She wrote a book on", "They talked for a while about")
MIN_QUERY_POSITION = 2  # some models give position 1 an outlier activation, whatever its token
MAX_DENSE_TOKEN_COUNT = 256
CANDIDATE_COUNT = 64
MIN_TOKEN_FREQUENCY = 1e-4  # a lower frequency does not increase a token's weight
MIN_FEATURE_DENSITY = 2e-3  # a lower density does not increase a score: the rarest features often detect one spelling
WORD_PREFIX_WEIGHT = 0.4


@use_default_tensor_settings()
@torch.no_grad()
def search_features(model: LanguageModel, sae: SAE, index: FeatureIndex, text: str, limit: int = 10) -> FeatureList:
    """Up to `limit` features that represent `text`, best first. `index` must be the index of `sae`.

    A feature scores high if it fires strongly on all the rarer tokens of the text, is near its own maximum there, has
    a low density, and promotes those tokens. Marked features follow all others.
    """
    require_positive(limit=limit)
    token_ids = _tokenize_query(model, text)
    token_indexes, latents, mean_values = _compute_mean_codes(sae, _capture_query(model, sae, token_ids))
    active_ids, active_indexes = latents.unique(return_inverse=True)
    if not len(active_ids):
        return FeatureList()
    token_weights = _compute_token_weights(model, index, token_ids)
    peak_values = torch.zeros(len(active_ids)).scatter_reduce_(0, active_indexes, mean_values, "amax")
    weighted_sums = torch.zeros(len(active_ids)).index_add_(
        0, active_indexes, mean_values * token_weights[token_indexes]
    )
    decoder = sae.decoder[active_ids].float()

    max_activations = torch.from_numpy(index.max_activations)[active_ids]
    relative_activations = (peak_values / max_activations).clamp_max(1).sqrt()
    specificities = -torch.from_numpy(index.densities)[active_ids].clamp(MIN_FEATURE_DENSITY, 0.9).log()
    detection_scores = weighted_sums * decoder.norm(dim=1).cpu() * relative_activations * specificities
    is_marked = torch.from_numpy(index.is_marked)[active_ids]
    candidates = _rank_features(detection_scores, is_marked)[: max(CANDIDATE_COUNT, limit)]

    # Some features detect a word but promote other tokens. Steering needs one that does both.
    scores = detection_scores[candidates]
    logits = model.project_to_logits(decoder[candidates])
    if logits is not None:
        z_scores = (logits[:, token_ids] - logits.mean(1, keepdim=True)) / logits.std(1, keepdim=True)
        promotion_scores = z_scores.nan_to_num().cpu() @ token_weights / token_weights.sum()
        scores = scores * (0.5 + promotion_scores.clamp(0, 6))
    order = _rank_features(scores, is_marked[candidates])[:limit]
    features = [index[id] for id in active_ids[candidates[order]].tolist()]
    # A feature that never fired in the index has no maximum to steer relative to, so it follows those that did.
    return FeatureList(sorted(features, key=lambda feature: (index.is_marked[feature.id], feature.count == 0)))


def _rank_features(scores: Tensor, is_marked: Tensor) -> Tensor:
    """The indexes of the unmarked features by descending score, then those of the marked ones."""
    order = scores.argsort(descending=True, stable=True)
    return order[is_marked[order].argsort(stable=True)]


def _tokenize_query(model: LanguageModel, text: str) -> list[int]:
    """The tokens that `text` has in the middle of a sentence, without special tokens."""
    text = require_bounded_text(text).strip(" ")
    # Some tokenizers prepend a space to a text, so the query is tokenized after a word that is then removed.
    separator = " " if text[:1].isalnum() else ""
    word_ids, token_ids = model.tokenize_texts(["a", f"a{separator}{text}"])
    special_ids = set(model.special_token_ids.tolist())
    token_ids = [token_id for token_id in token_ids[len(word_ids) :] if token_id not in special_ids]
    if not token_ids:
        raise InputError("the text to search for is empty")
    return token_ids


def _capture_query(model: LanguageModel, sae: SAE, token_ids: list[int]) -> list[Tensor]:
    """The activations [len(token_ids), ...] of the query after each prefix that fits the dictionary's context."""
    origin = sae.origin
    hook_point = HookPoint.from_origin(origin)
    assert origin is not None
    first_position = model.get_prefix_length(origin)
    prefixes = model.tokenize_texts(PREFIXES)
    prefixes = [prefix for prefix in prefixes if first_position + len(prefix) >= MIN_QUERY_POSITION]
    fitting_prefixes = [
        prefix for prefix in prefixes if len(prefix) + len(token_ids) <= model.get_window_length(origin)
    ]
    if not fitting_prefixes:
        activations, _ = capture_in_windows(model, origin, [*prefixes[0], *token_ids])
        return [activations[-len(token_ids) :]]
    batch = model.create_batch([model.add_special_tokens([*prefix, *token_ids], origin) for prefix in fitting_prefixes])
    activations = model.capture_activations(batch, [hook_point], exact=True)[hook_point]
    return [
        rows.narrow(0, first_position + len(prefix), len(token_ids))
        for rows, prefix in zip(activations, fitting_prefixes, strict=True)
    ]


def _compute_mean_codes(sae: SAE, activations_by_prefix: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The token index, the latent and the value, each [n], of the nonzero codes averaged over the prefixes."""
    token_count = len(activations_by_prefix[0])
    # Small chunks use the dense encoder. Loading the sparse kernels would take longer than a short search.
    chunk_size = DENSE_ENCODE_MAX_ROWS if token_count <= MAX_DENSE_TOKEN_COUNT else token_count
    pair_keys = []
    values = []
    for activations in activations_by_prefix:
        for start in range(0, token_count, chunk_size):
            codes = sae.encode(activations[start : start + chunk_size, : sae.d_in])
            pair_keys.append((codes.rows.long() + start).cpu() * sae.width + codes.latents.cpu())
            values.append(codes.values.cpu().float() / len(activations_by_prefix))
    unique_keys, key_indexes = torch.cat(pair_keys).unique(return_inverse=True)
    mean_values = torch.zeros(len(unique_keys)).index_add_(0, key_indexes, torch.cat(values))
    return unique_keys // sae.width, unique_keys % sae.width, mean_values


def _compute_token_weights(model: LanguageModel, index: FeatureIndex, token_ids: list[int]) -> Tensor:
    """[len(token_ids)]: low for frequent tokens, and for non-final tokens of a word, where it is not yet identified."""
    frequencies = torch.from_numpy(index.read_token_frequencies(token_ids)).float()
    rarities = frequencies.clamp(MIN_TOKEN_FREQUENCY, 0.9).log() / torch.tensor(MIN_TOKEN_FREQUENCY).log()
    position_weights = [
        WORD_PREFIX_WEIGHT if next_bytes[:1].isalpha() or is_continuation(next_bytes) else 1.0
        for next_bytes in decode_token_bytes(model, token_ids[1:])
    ]
    return rarities**3 * torch.tensor([*position_weights, 1.0])
