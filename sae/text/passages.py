"""Dividing documents into passages of bounded length, which can be sampled and tokenized separately."""

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

from xxhash import xxh3_64, xxh3_64_intdigest

from sae.errors import InputError

MARGIN_CHARACTERS = 48  # of neighbouring text, with which a tokenizer treats a passage's ends as in the whole document
HASH_CHUNK_CHARACTERS = 2**16
LAST_PUNCTUATION = re.compile(r".*\w(?=\W)", re.DOTALL)

SizedText = TypeVar("SizedText", bound=Sized)

Document = tuple[int, str | None]
"""A document's id, which is its index in the source, and its text (None for an empty cell)."""

PassageRange = tuple[int, str, int, int]
"""A document's id and whole text, and a passage's start and end in it. A plain tuple, since most are discarded."""


@dataclass(slots=True)
class Passage:
    """A non-empty part of one document, exactly as saved. Its length is in characters.

    Attributes:
        document_id: The document's index in the source.
        document_hash: `hash_text` of the whole document.
        text: The passage.
        left_margin: Up to MARGIN_CHARACTERS that precede it in the document.
        right_margin: Up to MARGIN_CHARACTERS that follow it.
    """

    document_id: int
    document_hash: int
    text: str
    left_margin: str
    right_margin: str

    def __len__(self) -> int:
        return len(self.text)

    @property
    def text_hash(self) -> int:
        return hash_text(self.text) if self.left_margin or self.right_margin else self.document_hash


def hash_text(text: str) -> int:
    """A non-negative int64 that identifies `text`. Whitespace around a short text is ignored."""
    if len(text) <= HASH_CHUNK_CHARACTERS:
        return xxh3_64_intdigest(text.strip().encode(errors="replace")) >> 1
    digest = xxh3_64()
    for start in range(0, len(text), HASH_CHUNK_CHARACTERS):  # so that a long document is not copied
        digest.update(text[start : start + HASH_CHUNK_CHARACTERS].encode(errors="replace"))
    return digest.intdigest() >> 1


def split_documents(documents: Iterable[Document], max_length: int) -> Iterator[PassageRange]:
    """Partition each non-blank document into ranges of at most `max_length` characters."""
    for document_id, text in documents:
        if text is None:
            continue
        if not isinstance(text, str):
            raise InputError(f"a document must be a str, got {type(text).__name__}")
        if not text or text.isspace():
            continue
        if len(text) <= max_length:
            yield document_id, text, 0, len(text)
        else:
            yield from _split_range(document_id, text, 0, len(text), max_length)


def split_blocks(blocks: Iterable[tuple[int, str]], max_length: int) -> Iterator[PassageRange]:
    """`split_documents` for the consecutive blocks of one text. Their passages' margins extend into the neighbours."""
    left_margin = ""
    for (document_id, text), (_, next_text) in pairwise(chain(blocks, [(0, "")])):
        extended_text = left_margin + text + next_text[:MARGIN_CHARACTERS]
        yield from _split_range(document_id, extended_text, len(left_margin), len(left_margin) + len(text), max_length)
        left_margin = (left_margin + text[-MARGIN_CHARACTERS:])[-MARGIN_CHARACTERS:]


def _split_range(document_id: int, text: str, start: int, end: int, max_length: int) -> Iterator[PassageRange]:
    while end - start > max_length:
        boundary = _find_boundary(text, start, start + max_length)
        yield document_id, text, start, boundary
        start = boundary
    yield document_id, text, start, end


def create_passages(ranges: Iterable[PassageRange]) -> Iterator[Passage]:
    """A document is hashed once for all of its consecutive ranges."""
    hash_document = lru_cache(1)(hash_text)
    return (create_passage(passage_range, hash_document) for passage_range in ranges)


def create_passage(passage_range: PassageRange, hash_document: Callable[[str], int] = hash_text) -> Passage:
    """Copy the range and its margins out of its document."""
    document_id, text, start, end = passage_range
    left_margin = text[max(0, start - MARGIN_CHARACTERS) : start]
    return Passage(document_id, hash_document(text), text[start:end], left_margin, text[end : end + MARGIN_CHARACTERS])


def _find_boundary(text: str, start: int, end: int) -> int:
    """Where to end a passage within `text[start:end]`: at the end of a line, else of a sentence, else of a word."""
    last_quarter = end - (end - start) // 4
    for separator, search_start in (("\n", last_quarter), (". ", last_quarter), (" ", start), ("\n", start)):
        index = text.rfind(separator, search_start, end)
        # A tokenizer divides a run of whitespace by its whole length, so the run stays in one passage.
        if index >= 0 and (length := len(text[start : index + 1].rstrip())):
            return start + length
    match = LAST_PUNCTUATION.match(text, start, end)
    return match.end() if match else end


def take_characters(texts: Iterable[SizedText], character_count: int) -> list[SizedText]:
    """The leading strings or passages, up to the one that brings their total length to `character_count`."""
    taken = []
    for text in texts:
        taken.append(text)
        character_count -= len(text)
        if character_count <= 0:
            break
    return taken
