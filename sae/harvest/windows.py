"""Tokenizing passages as their whole documents would be, and dividing the tokens into windows of whole words."""

from collections.abc import Iterator
from functools import cache

from sae.models.language_model import LanguageModel
from sae.text.passages import MARGIN_CHARACTERS, Passage

MAX_TOKENS_PER_CHARACTER = 4  # UTF-8 bytes


def tokenize_passages(model: LanguageModel, passages: list[Passage]) -> list[list[int]]:
    """Each passage's slice of its document's tokens.

    A passage is tokenized with its margins, whose tokens are then removed. A token that spans the boundary between two
    passages belongs to the second.
    """
    texts = []
    for passage in passages:
        texts.append(passage.left_margin + passage.text + passage.right_margin)
        if passage.left_margin:
            texts.append(passage.left_margin)
        if passage.right_margin:
            tail = (passage.left_margin + passage.text)[-MARGIN_CHARACTERS:]
            texts += [tail, tail + passage.right_margin]
    tokenized_texts = iter(model.tokenize_texts(texts))
    slices = []
    for passage in passages:
        token_ids = next(tokenized_texts)
        start = 0
        end = len(token_ids)
        if passage.left_margin:
            start = _count_common_tokens(next(tokenized_texts), token_ids)
        if passage.right_margin:
            tail_ids = next(tokenized_texts)
            extended_tail_ids = next(tokenized_texts)
            end -= len(extended_tail_ids) - _count_common_tokens(tail_ids, extended_tail_ids)
        slices.append(token_ids[start : max(start, end)])
    return slices


def _count_common_tokens(first_ids: list[int], second_ids: list[int]) -> int:
    count = min(len(first_ids), len(second_ids))
    return next((index for index in range(count) if first_ids[index] != second_ids[index]), count)


class WindowSplitter:
    """Divides tokens into windows of at most `max_length`, each starting at a word, else at a whole character."""

    def __init__(self, model: LanguageModel, max_length: int):
        self._tokenizer = model.tokenizer
        self._max_length = max_length
        # SentencePiece and WordPiece decode a token's leading space only after another token.
        (self._prefix_ids,) = model.tokenize_texts(["a"])
        self._prefix_length = len(self._decode_tokens(self._prefix_ids))
        self._get_token_text = cache(self._decode_after_prefix)

    def split_tokens(self, token_ids: list[int]) -> Iterator[list[int]]:
        start = 0
        while len(token_ids) - start > self._max_length:
            end = self._find_window_end(token_ids, start + self._max_length)
            yield token_ids[start:end]
            start = end
        if token_ids:
            yield token_ids[start:]

    def _find_window_end(self, token_ids: list[int], max_end: int) -> int:
        """The window keeps at least half of its length."""
        candidates = range(max_end, max_end - self._max_length // 2 - 1, -1)
        for index in candidates:
            if self._get_token_text(token_ids[index])[:1].isspace():
                return index
            if self._get_token_text(token_ids[index - 1])[-1:].isspace():
                return index
        for index in candidates[:MAX_TOKENS_PER_CHARACTER]:
            if not self._starts_inside_character(token_ids, index):
                return index
        return max_end

    def _starts_inside_character(self, token_ids: list[int], index: int) -> bool:
        # SentencePiece replaces a whole run of byte tokens if it ends inside a character, so each length is tried.
        lengths = range(1, MAX_TOKENS_PER_CHARACTER + 1)
        return all(self._decode_tokens(token_ids[index : index + length]).startswith("\ufffd") for length in lengths)

    def _decode_after_prefix(self, token_id: int) -> str:
        return self._decode_tokens([*self._prefix_ids, token_id])[self._prefix_length :]

    def _decode_tokens(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
