"""The features that fire on each token of a text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from sae.analysis.features.index import FeatureIndex
from sae.analysis.steering.clamping import get_clamped_values, list_open_clamps
from sae.dictionary.sae import SAE
from sae.display import Displayable
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.prompts import require_text
from sae.models.token_decoding import decode_token_bytes, is_continuation
from sae.models.windows import capture_in_windows
from sae.side_effects import use_default_tensor_settings

MAX_TEXT_CHARACTERS = 1_000_000  # the activations of a whole text are in memory at once


class TokenFeatures(NamedTuple):
    """The features that fire on one token.

    Attributes:
        token: The token's text.
        features: `(id, activation)` pairs, strongest first.
    """

    token: str
    features: list[tuple[int, float]]


class Inspection(Displayable, list[TokenFeatures]):
    """A list with one `TokenFeatures` per token of a text. It prints as a table.

    Attributes:
        features: The index that labels each feature with its top tokens, or None if the run has no index.
        clamped_values: For each token, the features that a clamp holds there, as `{id: value}`. The token's `features`
            have these values too, unless they are 0.
    """

    features: FeatureIndex | None = None
    clamped_values: Sequence[Mapping[int, float]] = ()

    def list_displayed_features(self, token_index: int, limit: int) -> list[tuple[int, float, bool]]:
        """List the features that the table shows for a token: the clamped ones, then the strongest.

        Args:
            token_index: The token's index in this list.
            limit: The most features to return.

        Returns:
            One `(id, value, whether it is clamped)` per feature.
        """
        clamped_values = self.clamped_values[token_index] if self.clamped_values else {}
        displayed = [(id, value, True) for id, value in clamped_values.items()]
        displayed += [(id, value, False) for id, value in self[token_index].features if id not in clamped_values]
        return displayed[:limit]

    def get_label_tokens(self, id: int) -> list[tuple[str, float]]:
        """Get the tokens that label a feature in the table.

        Args:
            id: The feature's id.

        Returns:
            Its first two `top_tokens`, or an empty list without an index.
        """
        return [] if self.features is None else self.features[id].top_tokens[:2]


def require_bounded_text(text: str) -> str:
    if len(require_text(text)) > MAX_TEXT_CHARACTERS:
        raise InputError(f"the text has {len(text):,} characters; inspect and search take {MAX_TEXT_CHARACTERS:,}")
    return text


@use_default_tensor_settings()
@torch.no_grad()
def inspect_text(model: LanguageModel, sae: SAE, text: str, index: FeatureIndex | None = None) -> Inspection:
    """The features that fire on each token. Tokens that share a character are merged, with their largest activation.

    A text longer than the dictionary's context is read in windows. A clamped feature has its clamped value.
    """
    origin = sae.origin
    HookPoint.from_origin(origin)
    assert origin is not None
    token_ids = model.tokenize_texts([require_bounded_text(text)])[0]
    window_length = model.get_window_length(origin)
    if len(token_ids) > window_length and any(clamp.positions is not None for clamp in list_open_clamps(model, sae)):
        raise InputError(
            f"the text has {len(token_ids):,} tokens, so it is read in windows of {window_length:,}, "
            "where a clamp's positions do not apply; inspect a shorter text, or clamp without positions"
        )
    activations, is_valid = capture_in_windows(model, origin, token_ids)
    codes = sae.encode(activations[:, : sae.d_in])
    offsets = codes.offsets.tolist()
    latents = codes.latents.tolist()
    values = codes.values.tolist()
    is_valid_token = is_valid.tolist()
    clamped_by_position = get_clamped_values(model, sae, model.add_special_tokens(token_ids, origin))
    clamped_by_token = clamped_by_position[model.get_prefix_length(origin) :]

    spans: list[tuple[bytearray, dict[int, float], dict[int, float]]] = []
    for token_index, token_bytes in enumerate(decode_token_bytes(model, token_ids)):
        if not (spans and is_continuation(token_bytes)):
            spans.append((bytearray(), {}, {}))
        span_bytes, max_values, clamped_values = spans[-1]
        span_bytes.extend(token_bytes)
        clamped_values.update(clamped_by_token[token_index])
        if is_valid_token[token_index]:
            for pair in range(offsets[token_index], offsets[token_index + 1]):
                max_values[latents[pair]] = max(values[pair], max_values.get(latents[pair], 0))

    inspection = Inspection()
    inspection.features = index
    inspection.clamped_values = [clamped_values for _, _, clamped_values in spans]
    for span_bytes, max_values, clamped_values in spans:
        # Encoding a steered activation does not return the clamped value, since encoder · decoder is not 1.
        features = [(id, value) for id, value in (max_values | clamped_values).items() if value]
        features.sort(key=lambda pair: -pair[1])
        inspection.append(TokenFeatures(span_bytes.decode(errors="replace"), features))
    return inspection
