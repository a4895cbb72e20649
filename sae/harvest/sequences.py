"""Converting a corpus to token sequences and token batches."""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from sae import distributed
from sae.devices import require_memory
from sae.dictionary.origin import Origin
from sae.errors import InputError, require_positive
from sae.harvest.prefetch import prefetch_items
from sae.harvest.windows import WindowSplitter, tokenize_passages
from sae.models.language_model import LanguageModel
from sae.models.text_generation import sample_sequences
from sae.models.token_batch import TokenBatch, plan_batches
from sae.text.corpus import Corpus
from sae.text.passages import Passage, hash_text, take_characters

PASSAGE_CHARACTERS_PER_POSITION = 16  # a passage holds about four sequences
ESTIMATED_CHARACTERS_PER_TOKEN = 6  # a high estimate, to size buffers of text
TOKENIZER_BATCH_CHARACTERS = 2**19
CHUNK_ROWS = 32_768  # a chunk's sequences are batched together, and make one shard of a store
BATCH_POSITIONS = {"cpu": 1024, "cuda": 32_768}  # per forward pass, for a hidden size up to 2048

Window = tuple[int, int, int, np.ndarray]
"""The first three fields of a `TokenSequence`, and consecutive int32 tokens of the document.

An array, since the garbage collector would visit every item of a list.
"""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """The model's input for one window of a document."""

    document_id: int
    document_hash: int
    passage_hash: int
    token_ids: np.ndarray
    """[length] int32, with the model's special tokens, such as a BOS."""
    row_positions: np.ndarray
    """[rows]: the indexes in `token_ids` of the non-special tokens after position 0. Each gives one row."""

    def replace_tokens(self, token_ids: np.ndarray, row_positions: np.ndarray) -> "TokenSequence":
        return replace(self, token_ids=token_ids, row_positions=row_positions)

    def truncate_rows(self, row_count: int) -> "TokenSequence":
        """Keep the first `row_count` rows, and the final special tokens, such as an encoder's [SEP]."""
        row_positions = self.row_positions[:row_count]
        parts = [self.token_ids[: row_positions[-1] + 1], self.token_ids[self.row_positions[-1] + 1 :]]
        return self.replace_tokens(np.concatenate(parts), row_positions)


def iterate_token_batches(
    model: LanguageModel, corpus: Corpus, origin: Origin, token_count: int | None, *, this_rank_only: bool = False
) -> Iterator[TokenBatch]:
    """Right-padded batches with `token_count` content tokens in total, or the whole corpus if it is None.

    With `this_rank_only`, the batches are divided among the ranks.
    """
    if corpus.is_generated and token_count is None:
        raise InputError("data 'self' is unbounded, so the number of tokens must be given")
    sequences = iterate_sequences(model, corpus, origin, token_count)
    return batch_sequences(model, sequences, origin.context, token_count, this_rank_only=this_rank_only)


def batch_sequences(
    model: LanguageModel,
    sequences: Iterable[TokenSequence],
    context: int,
    token_count: int | None,
    *,
    this_rank_only: bool = False,
) -> Iterator[TokenBatch]:
    """`iterate_token_batches` for given sequences."""
    groups = (
        [chunk[index] for index in indexes]
        for chunk in split_into_chunks(sequences, token_count)
        for indexes in plan_forward_passes(model, chunk, context)
    )
    start = distributed.get_rank() if this_rank_only else 0
    step = distributed.get_world_size() if this_rank_only else 1
    for group in islice(groups, start, None, step):
        yield create_token_batch(model, group, context)


def iterate_sequences(
    model: LanguageModel,
    corpus: Corpus,
    origin: Origin,
    expected_token_count: int | None = None,
    seed: int = 0,
    excluded_hashes: Container[int] = (),
) -> Iterator[TokenSequence]:
    """Yield the corpus in random order, without the documents and passages of `excluded_hashes`.

    `expected_token_count` only sizes the buffer of text.
    """
    # A forward pass holds about 16 floats per hidden value. Generation also caches every block's keys and values.
    float_count = origin.context * model.hidden_size * (16 + 2 * model.layer_count * corpus.is_generated)
    require_memory(model.device, f"a context of {origin.context:,} tokens", 4 * float_count)
    if corpus.source and corpus.is_generated:
        windows = _generate_windows(model, origin, f"{corpus.source.split} {seed}")
        sequences = _create_sequences(model, origin, windows)
    else:
        expected_characters = ESTIMATED_CHARACTERS_PER_TOKEN * (expected_token_count or 0)
        passages = corpus.sample_passages(PASSAGE_CHARACTERS_PER_POSITION * origin.context, seed, expected_characters)
        if excluded_hashes:
            passages = (passage for passage in passages if not is_passage_in(passage, excluded_hashes))
        sequences = convert_passages(model, origin, passages, seed)
    if (first_sequence := next(sequences, None)) is None:
        raise InputError(f"{corpus.name} is empty: it holds no text")
    yield first_sequence
    yield from sequences


def is_passage_in(passage: Passage, hashes: Container[int]) -> bool:
    """Whether `hashes` has the passage or its document."""
    return passage.document_hash in hashes or passage.text_hash in hashes


def convert_passages(
    model: LanguageModel, origin: Origin, passages: Iterator[Passage], seed: int = 0
) -> Iterator[TokenSequence]:
    """The sequences of `passages`, shuffled within each group that is tokenized together."""
    return _create_sequences(model, origin, _iterate_windows(model, passages, model.get_window_length(origin), seed))


def _create_sequences(model: LanguageModel, origin: Origin, windows: Iterable[Window]) -> Iterator[TokenSequence]:
    """Add the model's special tokens to each window, and skip those that give no row."""
    is_content_token = np.ones(max(len(model.tokenizer), int(model.special_token_ids.max()) + 1), dtype=bool)
    is_content_token[model.special_token_ids.cpu().numpy()] = False
    can_exceed_vocabulary = len(is_content_token) > model.vocabulary_size
    prefix, suffix = np.split(
        np.array(model.add_special_tokens([], origin), np.int32), [model.get_prefix_length(origin)]
    )
    for document_id, document_hash, passage_hash, window in windows:
        # A window that starts with a special token would otherwise have it after the BOS.
        start = 0
        while start < len(window) and not is_content_token[window[start]]:
            start += 1
        if start == len(window):
            continue
        token_ids = np.concatenate((prefix, window[start:], suffix))
        if can_exceed_vocabulary and token_ids.max() >= model.vocabulary_size:
            raise InputError(
                f"the tokenizer of {model.name} gives token {token_ids.max()}, "
                f"outside the model's vocabulary of {model.vocabulary_size}"
            )
        has_row = is_content_token.take(token_ids)
        has_row[0] = False
        (row_positions,) = has_row.nonzero()
        if len(row_positions):
            yield TokenSequence(document_id, document_hash, passage_hash, token_ids, row_positions)


def _generate_windows(model: LanguageModel, origin: Origin, seed: str) -> Iterator[Window]:
    """Each generated sequence is one document."""
    for document_id, token_ids in enumerate(sample_sequences(model, model.get_window_length(origin), seed)):
        document_hash = hash_text(str(token_ids))
        yield document_id, document_hash, document_hash, np.array(token_ids, np.int32)


def _iterate_windows(model: LanguageModel, passages: Iterator[Passage], length: int, seed: int) -> Iterator[Window]:
    """Tokenize the passages in groups, and yield each group's windows of up to `length` tokens in random order."""
    splitter = WindowSplitter(model, length)

    def tokenize_groups() -> Iterator[list[Window]]:
        while group := take_characters(passages, TOKENIZER_BATCH_CHARACTERS):
            windows: list[Window] = []
            for passage, token_ids in zip(group, tokenize_passages(model, group), strict=True):
                source = (passage.document_id, passage.document_hash, passage.text_hash)
                windows += [
                    (*source, np.fromiter(window, np.int32, len(window))) for window in splitter.split_tokens(token_ids)
                ]
            yield windows

    generator = np.random.default_rng(seed)
    # On a CPU, a background tokenizer would compete with the model for cores.
    for windows in tokenize_groups() if model.device.type == "cpu" else prefetch_items(tokenize_groups()):
        generator.shuffle(windows)
        yield from windows


def split_into_chunks(
    sequences: Iterable[TokenSequence], token_count: int | None = None, chunk_rows: int | None = None
) -> Iterator[list[TokenSequence]]:
    """Yield lists of whole sequences with at least `chunk_rows` rows, ending at exactly `token_count` rows in total."""
    require_positive(tokens=token_count)
    chunk = []
    row_count = 0
    remaining_rows = token_count or math.inf
    for sequence in sequences:
        if len(sequence.row_positions) >= remaining_rows:
            chunk.append(sequence.truncate_rows(int(remaining_rows)))
            break
        chunk.append(sequence)
        row_count += len(sequence.row_positions)
        remaining_rows -= len(sequence.row_positions)
        if row_count >= (chunk_rows or CHUNK_ROWS):
            yield chunk
            chunk = []
            row_count = 0
    if chunk:
        yield chunk


def count_rows(sequences: Iterable[TokenSequence]) -> int:
    return sum(len(sequence.row_positions) for sequence in sequences)


def plan_forward_passes(model: LanguageModel, sequences: list[TokenSequence], context: int) -> list[list[int]]:
    """The indexes of the sequences in each forward pass. Similar lengths share a pass, to minimize padding."""
    max_positions = max(1, BATCH_POSITIONS.get(model.device.type, 8192) * 2048 // max(model.hidden_size, 2048))
    lengths = [len(sequence.token_ids) for sequence in sequences]
    return plan_batches(lengths, max_positions, round_length=partial(_round_length, context=context))


def create_token_batch(model: LanguageModel, sequences: list[TokenSequence], context: int) -> TokenBatch:
    return model.create_batch(
        [sequence.token_ids for sequence in sequences],
        document_ids=[sequence.document_id for sequence in sequences],
        length=_round_length(max(len(sequence.token_ids) for sequence in sequences), context),
    )


def _round_length(length: int, context: int) -> int:
    """Round up to one of a few lengths, since the backends cache memory for every distinct batch shape."""
    step = 8 if length > 16 else 2
    return min(context, math.ceil(length / step) * step)
