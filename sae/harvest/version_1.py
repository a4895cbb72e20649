"""Version 1's fingerprints and shards, by which its stopped runs resume and its stores hold data out.

Everything here reproduces stored values, so it must not follow changes to the readers.
"""

from collections.abc import Collection, Iterable, Iterator
from io import TextIOWrapper
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from sae.dictionary.origin import Origin
from sae.fingerprint import compute_fingerprint
from sae.harvest.held_out import UNKNOWN_BOS
from sae.harvest.sequences import TokenSequence
from sae.harvest.spans import SpanReader
from sae.models.language_model import LanguageModel
from sae.models.weight_fingerprint import compute_version_1_fingerprint
from sae.text.columns import select_columns
from sae.text.corpus import Corpus, group_files
from sae.text.file_formats import get_file_format, open_decompressed
from sae.text.passages import hash_text, take_characters
from sae.text.records import read_file
from sae.text.source import TextSource

FINGERPRINT_LENGTH = 16


def restore_sequences(tokens: np.ndarray, positions: np.ndarray) -> list[TokenSequence]:
    """The sequences of a shard's rows [n], each as its own document. Special tokens were not stored; all become BOS."""
    starts = (np.diff(positions) <= 0).nonzero()[0] + 1
    sequences = []
    for row_tokens, row_positions in zip(np.split(tokens, starts), np.split(positions, starts), strict=True):
        token_ids = np.full(row_positions[-1] + 1, UNKNOWN_BOS, np.int32)
        token_ids[row_positions] = row_tokens
        token_hash = hash_text(token_ids.tobytes().hex())
        sequences.append(TokenSequence(token_hash, token_hash, token_hash, token_ids, row_positions))
    return sequences


def compute_array_fingerprint(reader: SpanReader) -> str:
    buffer = torch.empty(reader.span_rows, reader.width, dtype=reader.dtype, device="cpu")
    span_ids = np.unique(np.linspace(0, reader.span_count - 1, 512).astype(int))
    spans = (reader.read_spans(np.array([span_id]), buffer) for span_id in span_ids)
    return compute_fingerprint(chain([f"{reader.row_count} {reader.width}"], spans))


def compute_iterable_fingerprint(first_batch: Tensor) -> str:
    return compute_fingerprint([first_batch.float()])


def matches_corpus(corpus: Corpus, stored: str) -> bool:
    """Whether `stored` is the fingerprint of `corpus`, in version 1 or later."""
    return stored == (_compute_corpus_fingerprint(corpus) if len(stored) == FINGERPRINT_LENGTH else corpus.fingerprint)


def compute_live_fingerprint(model: LanguageModel, origin: Origin, corpus: Corpus) -> str:
    weights = compute_version_1_fingerprint(model.model)
    origin_repr = f"Origin(model='', layer={origin.layer}, site={origin.site!r}, context={origin.context})"
    held_out_texts = []
    if not corpus.is_generated:
        texts = list(dict.fromkeys(take_characters(_sample_passages(corpus, 16 * origin.context), 2**23)))
        held_out_texts = sorted(texts[: max(1, len(texts) // 20)])
    text = _compute_corpus_fingerprint(corpus)
    return compute_fingerprint([f"({weights!r}, {origin_repr}, {text!r}, {held_out_texts!a})"])


def _compute_corpus_fingerprint(corpus: Corpus) -> str:
    def iterate_items() -> Iterator[str | bytes]:
        if corpus.source:
            yield repr(corpus.source.columns if corpus.paths else corpus.source)
        elif isinstance(corpus.documents, Collection):
            yield from map(repr, corpus.documents)
        for path in corpus.paths:
            yield str(path.stat().st_size)
            with path.open("rb") as file:
                while file.tell() < 2**30 / len(corpus.paths) and (chunk := file.read(2**20)):
                    yield chunk

    return compute_fingerprint(iterate_items())


def _sample_passages(corpus: Corpus, max_length: int) -> Iterator[str]:
    """Passages are in the same random order as today, given the same division into passages."""
    source = corpus.source
    if source and not corpus.paths:
        texts = _split_documents(_read_hub_dataset(source), max_length)
        return (passage.text for passage in Corpus(texts).sample_passages(max_length))

    def read_ranges() -> Iterator[tuple[int, str, int, int]]:
        documents = _read_files(group_files(corpus.paths, 0)[0], source.columns) if source else corpus.documents
        return ((0, text, 0, len(text)) for text in _split_documents(documents, max_length))

    return (passage.text for passage in corpus.sample_ranges(read_ranges, seed=0))


def _split_documents(documents: Iterable[str | None], max_length: int) -> Iterator[str]:
    for document in documents:
        text = (document or "").strip()
        start = 0
        while start < len(text):
            end = start + max_length
            if end < len(text):
                indexes = (text.rfind(separator, end - max_length // 4, end) for separator in ("\n", ". ", " "))
                end = next((index + 1 for index in indexes if index > 0), end)
            if passage := text[start:end].strip():
                yield passage
            start = end


def _read_hub_dataset(source: TextSource) -> Iterator[str | None]:
    import datasets

    rows = datasets.load_dataset(source.data, source.config, split=source.split, streaming=True)
    rows = (rows.decode(False) if rows.features else rows).shuffle(seed=0, buffer_size=10_000)
    return (text for _, (text,) in select_columns(source.data, enumerate(rows, 1), source.columns))


def _read_files(paths: list[Path], columns: list[str]) -> Iterator[str | None]:
    for path in paths:
        if get_file_format(path) in ("text", None):
            with TextIOWrapper(open_decompressed(path), encoding="utf-8-sig") as file:
                yield from _read_plain_text(file)
        else:
            yield from (text for _, (text,) in read_file(path, columns))


def _read_plain_text(file: IO[str]) -> Iterator[str]:
    """Yield each line, or each paragraph of a hard-wrapped file."""
    first_lines = list(islice(iter(lambda: file.readline(200), ""), 1000))
    is_wrapped = _is_hard_wrapped(first_lines)
    text = ""
    for line in chain(first_lines, iter(lambda: file.readline(2**20), "")):
        has_newline = line.endswith("\n")
        text += line.strip() + " " if is_wrapped and has_newline else line
        if has_newline and not (is_wrapped and line.strip()):
            yield text
            text = ""
        elif len(text) >= 2**20:
            end = max(text.rfind(" "), 0) or len(text)
            yield text[:end]
            text = text[end:]
    yield text


def _is_hard_wrapped(lines: list[str]) -> bool:
    lengths = sorted(len(line.rstrip()) for line in lines if line.strip())
    if len(lengths) < 20 or len(lengths) == len(lines):
        return False
    width = lengths[len(lengths) * 95 // 100]
    continued_lines = [line.rstrip() for line, next_line in pairwise(lines) if next_line.strip()]
    wrapped_count = sum(len(line) > 0.8 * width and line[-1] not in ".!?\"'”" for line in continued_lines)
    return 50 <= width <= 120 and wrapped_count > 0.4 * len(lengths)
