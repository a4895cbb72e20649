"""A corpus as passages in random order, so that any prefix is a representative sample."""

import math
import pickle
import random
import tempfile
from array import array
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property, lru_cache, partial
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from sae.fingerprint import compute_fast_fingerprint
from sae.progress import log_message
from sae.text.file_discovery import find_local_files
from sae.text.file_formats import get_file_format
from sae.text.hub_datasets import pin_dataset_revision, read_hub_dataset
from sae.text.passages import (
    Document,
    Passage,
    PassageRange,
    create_passage,
    create_passages,
    hash_text,
    split_blocks,
    split_documents,
    take_characters,
)
from sae.text.records import read_file
from sae.text.source import TextInput, TextSource, resolve_text_source

FILE_GROUP_BYTES = 2**31  # files that are sampled together; a larger directory is read one group at a time
SHUFFLE_CHARACTERS = 2**23  # the shuffle buffer of a source that can be read only sequentially

_get_passage_fields = attrgetter(*(field.name for field in fields(Passage)))  # a tuple pickles faster


class Corpus:
    """Text to sample passages from. Construction validates local paths, so it can precede loading a model.

    A document's id is its index among the source's records, empty ones included, with files in sorted order. A hub
    dataset and a directory over FILE_GROUP_BYTES are shuffled as they are read; their ids follow the reading order.
    """

    def __init__(self, data: TextInput, default_split: str = "train"):
        self.documents = resolve_text_source(data, default_split)
        self.source = self.documents if isinstance(self.documents, TextSource) else None
        self.name = str(self.source.data) if self.source else "the text"
        self.is_generated = self.name == "self"
        self.character_count: int | None = None
        """The total length, once a pass has read the whole corpus."""
        self.paths: list[Path] = []
        """The local files, if any."""
        if self.source and not self.is_generated:
            self.paths = find_local_files(self.source.data, self.source.split) or []

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all the text, or of a hub dataset's commit. Iterators cannot be read twice, so they share one."""
        return compute_fast_fingerprint(self._iterate_fingerprint_items())

    @cached_property
    def _pinned_source(self) -> TextSource:
        """A hub dataset at its current commit, so that every epoch reads the text that the fingerprint names."""
        assert self.source is not None
        return replace(self.source, data=pin_dataset_revision(self.source.data))

    def _iterate_fingerprint_items(self) -> Iterator[str | bytes]:
        if self.source and self.paths:
            yield repr(self.source.columns)
        elif self.source:
            yield repr(self.source if self.is_generated else self._pinned_source)
        elif isinstance(self.documents, Collection):
            yield from map(repr, self.documents)
        for path in self.paths:
            yield str(path.stat().st_size)
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    yield chunk

    def sample_passages(self, max_length: int, seed: int = 0, expected_characters: int = 0) -> Iterator[Passage]:
        """Yield each passage of at most `max_length` characters once, in random order.

        `expected_characters` sets how much text the first pass over the corpus buffers. It does not affect the order.
        """
        if self.source and self.paths:
            file_groups = group_files(self.paths, seed)
            first_id = 0
            for paths in file_groups:
                read_ranges = partial(_read_file_ranges, paths, self.source.columns, first_id, max_length)
                is_whole_corpus = len(file_groups) == 1
                last_id = yield from self.sample_ranges(read_ranges, seed, expected_characters, is_whole_corpus)
                first_id = max(first_id, last_id + 1)
        elif self.source:
            source = self._pinned_source
            records = read_hub_dataset(source.data, source.columns, source.split, source.config, seed)
            yield from _shuffle_in_buffers(enumerate(text for _, (text,) in records), max_length, seed)
        elif isinstance(self.documents, Collection):
            yield from self.sample_ranges(
                lambda: split_documents(enumerate(self.documents), max_length),
                seed,
                expected_characters,
                is_whole_corpus=True,
            )
        else:
            yield from _shuffle_in_buffers(enumerate(self.documents), max_length, seed)

    def sample_ranges(
        self,
        read_ranges: Callable[[], Iterable[PassageRange]],
        seed: int,
        expected_characters: int = 0,
        is_whole_corpus: bool = False,
    ) -> Generator[Passage, None, int]:
        """Yield passages in order of a random key, and return their highest document id (-1 if there are none).

        Each pass over the documents copies the passages of the next range of keys to a temporary file.
        """
        buffered_characters = max(expected_characters, 2 * SHUFFLE_CHARACTERS)
        min_key = 0.0
        document_id = -1
        hash_document = lru_cache(1)(hash_text)
        while min_key < 1:
            draw_key = random.Random(seed).random
            character_count = 0
            max_key = 1.0
            keys = array("d")
            document_ids = array("q")
            offsets = array("q", [0])
            with tempfile.TemporaryFile() as buffer_file:
                for document_id, text, start, end in read_ranges():
                    character_count += end - start
                    max_key = min_key + buffered_characters / character_count
                    if min_key <= (key := draw_key()) < max_key:
                        if end - start == len(text):  # a corpus may have millions of short documents
                            record = text.encode(errors="replace")
                        else:
                            passage = create_passage((document_id, text, start, end), hash_document)
                            record = pickle.dumps(_get_passage_fields(passage))
                        keys.append(key)
                        document_ids.append(document_id)
                        offsets.append(offsets[-1] + buffer_file.write(record))
                if is_whole_corpus:
                    self.character_count = character_count
                for index in np.argsort(keys, kind="stable"):
                    if keys[index] >= max_key:
                        break
                    buffer_file.seek(offsets[index])
                    yield _decode_passage(document_ids[index], buffer_file.read(offsets[index + 1] - offsets[index]))
            min_key = max_key
            buffered_characters *= 4
        return document_id


def _decode_passage(document_id: int, record: bytes) -> Passage:
    """`record` is a passage's pickled fields, or a whole document in UTF-8, which never starts as a pickle does."""
    if record.startswith(pickle.PROTO):
        return Passage(*pickle.loads(record))
    text = record.decode()
    return Passage(document_id, hash_text(text), text, "", "")


def _read_file_ranges(paths: list[Path], columns: list[str], first_id: int, max_length: int) -> Iterator[PassageRange]:
    if (byte_count := _sum_file_sizes(paths)) > 2**28:
        log_message(f"reading {byte_count / 1e9:.2g} GB of text, to sample all of it")
    document_ids = count(first_id)
    for path in paths:
        documents: Iterator[Any] = ((next(document_ids), text) for _, (text,) in read_file(path, columns))
        is_plain_text = get_file_format(path) in ("text", None)
        yield from (split_blocks if is_plain_text else split_documents)(documents, max_length)


def group_files(paths: list[Path], seed: int) -> list[list[Path]]:
    """Partition the files at random into groups of about FILE_GROUP_BYTES."""
    group_count = min(len(paths), math.ceil(_sum_file_sizes(paths) / FILE_GROUP_BYTES)) or 1
    shuffled_paths = random.Random(seed).sample(paths, len(paths))
    return [sorted(shuffled_paths[index::group_count]) for index in range(group_count)]


def _sum_file_sizes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _shuffle_in_buffers(documents: Iterable[Document], max_length: int, seed: int) -> Iterator[Passage]:
    passages = create_passages(split_documents(documents, max_length))
    generator = random.Random(seed)
    while buffer := take_characters(passages, SHUFFLE_CHARACTERS):
        generator.shuffle(buffer)
        yield from buffer
