"""The index's table of token texts. It merges the tokens into which a byte-level tokenizer splits 猫 or 🙂."""

import numpy as np
from numpy.typing import NDArray

from sae.models.language_model import LanguageModel
from sae.models.token_decoding import decode_token_bytes, is_continuation


class TokenSpellings:
    """The bytes and the text of one model's tokens. Each token is decoded once, for any number of text tables."""

    def __init__(self, model: LanguageModel):
        self._model = model
        self.token_bytes: dict[int, bytes] = {}
        self.texts: dict[int, str] = {}
        self.has_partial_character: dict[int, bool] = {}

    def add_tokens(self, token_ids: list[int]) -> None:
        new_ids = [token_id for token_id in token_ids if token_id not in self.token_bytes]
        if not new_ids:
            return
        for token_id, data in zip(new_ids, decode_token_bytes(self._model, new_ids), strict=True):
            self.token_bytes[token_id] = data
            self.texts[token_id] = data.decode(errors="backslashreplace") or "\ufffd"
            self.has_partial_character[token_id] = data.decode(errors="ignore").encode() != data


class TextTable:
    """Assigns an id to each distinct text of a token or of a span of tokens. The id -1 means no text."""

    def __init__(self, spellings: TokenSpellings, token_arrays: list[NDArray]):
        """`token_arrays` contain every token id that will be looked up, and -1 for padding."""
        # The lookup arrays have one extra entry at the end, which the padding id -1 selects.
        is_used = np.zeros(max(int(array.max()) for array in token_arrays) + 2, bool)
        for array in token_arrays:
            is_used[array] = True
        token_ids = np.flatnonzero(is_used[:-1]).tolist()
        spellings.add_tokens(token_ids)
        self._bytes_by_token = spellings.token_bytes
        self._ids_by_text: dict[str, int] = {}

        self._text_ids = np.full(len(is_used), -1, np.int32)
        self._text_ids[token_ids] = [self._intern_text(spellings.texts[token_id]) for token_id in token_ids]
        self._has_partial_character = np.zeros_like(is_used)
        self._has_partial_character[token_ids] = [spellings.has_partial_character[token_id] for token_id in token_ids]
        self._is_continuation = np.zeros_like(is_used)
        self._is_continuation[token_ids] = [is_continuation(self._bytes_by_token[token_id]) for token_id in token_ids]

    @property
    def texts(self) -> list[str]:
        return list(self._ids_by_text)

    def get_text_ids(self, tokens: NDArray) -> NDArray:
        r"""The text id of each token on its own. The bytes of a partial character are escaped, as in `\xe7`."""
        return self._text_ids[tokens]

    def merge_split_characters(self, tokens: NDArray, values: NDArray, focus: int) -> tuple[NDArray, NDArray]:
        """Convert windows [..., window] of token ids and activations to text ids and activations.

        A span of tokens that share a character becomes one entry with the span's maximum activation. That entry is at
        `focus` if the span covers it, or else at the span's start. Characters that the window truncates are dropped.
        """
        window_size = tokens.shape[-1]
        flat_tokens = tokens.ravel()
        text_ids = self._text_ids[flat_tokens]
        values = values.flatten()
        span_starts, span_lengths = self._find_spans(flat_tokens, window_size)
        for length in np.unique(span_lengths):
            spans = span_starts[span_lengths == length, None] + np.arange(length)
            merged_ids = self._intern_spans(flat_tokens[spans])
            is_focus = spans % window_size == focus
            destinations = spans[np.arange(len(spans)), is_focus.argmax(1)]
            max_values = values[spans].max(1)
            unmerged_ids = text_ids[destinations]
            text_ids[spans] = -1
            values[spans] = 0
            # A firing on a truncated character keeps its escaped bytes, so that its example keeps a focus.
            text_ids[destinations] = np.where((merged_ids < 0) & is_focus.any(1), unmerged_ids, merged_ids)
            values[destinations] = np.where(text_ids[destinations] < 0, 0, max_values)
        return text_ids.reshape(tokens.shape), values.reshape(tokens.shape)

    def _find_spans(self, flat_tokens: NDArray, window_size: int) -> tuple[NDArray, NDArray]:
        """The start index and the length of each span of tokens that share a character within one window."""
        partial_indexes = np.flatnonzero(self._has_partial_character[flat_tokens])
        follows_partial = (np.diff(partial_indexes, prepend=-2) == 1) & (partial_indexes % window_size > 0)
        extends_span = follows_partial & self._is_continuation[flat_tokens[partial_indexes]]
        span_offsets = np.flatnonzero(~extends_span)
        return partial_indexes[span_offsets], np.diff(span_offsets, append=len(partial_indexes))

    def _intern_spans(self, span_tokens: NDArray) -> NDArray:
        """The text id of each row of `span_tokens` [spans, length]; -1 if it holds no complete character."""
        unique_spans, inverse = np.unique(span_tokens, axis=0, return_inverse=True)
        span_bytes = [b"".join(map(self._bytes_by_token.__getitem__, span)) for span in unique_spans.tolist()]
        return np.array([self._intern_text(data.decode(errors="ignore")) for data in span_bytes])[inverse]

    def _intern_text(self, text: str) -> int:
        return self._ids_by_text.setdefault(text, len(self._ids_by_text)) if text else -1
