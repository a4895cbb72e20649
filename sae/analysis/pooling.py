"""One row per text: its tokens' codes and activations, pooled. Codes are never expanded to full width."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sae.dictionary.codes import Codes
from sae.dictionary.sae import SAE
from sae.flags import Pooling
from sae.harvest.windows import tokenize_passages
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.token_batch import plan_batches
from sae.progress import show_progress
from sae.side_effects import use_default_tensor_settings
from sae.text.passages import create_passages, split_documents, take_characters

CHUNK_CHARACTERS = 400_000  # the texts of a chunk are tokenized and sorted by length together
PASSAGE_CHARACTERS = 20_000
ROW_OVERHEAD_CHARACTERS = 32  # bounds the rows in a chunk of empty texts
CPU_BATCH_POSITIONS = 2048
CUDA_BATCH_POSITIONS = 16_384
POSITION_BINS_PER_DOUBLING = 4
POSITION_BIN_COUNT = 32
_SCATTER_REDUCTIONS = {"mean": "sum", "max": "amax"}


class TokenActivations(NamedTuple):
    """The content tokens of one forward pass."""

    text_indexes: Tensor  # [n]
    token_indexes: Tensor  # [n], within the text
    activations: Tensor  # [n, d_in]


class PooledTexts(NamedTuple):
    """What `pool_texts` returns. Each list has one item per dictionary."""

    codes: list[Any]  # CSR [texts, width]
    activations: np.ndarray  # [texts, d_in]
    token_counts: np.ndarray  # [texts]: how many tokens were pooled
    max_codes: list[np.ndarray]  # [width]: each latent's largest code on any token
    position_totals: list[np.ndarray]  # [POSITION_BIN_COUNT, width]: the summed codes, by `compute_position_bins`


@use_default_tensor_settings()
@torch.no_grad()
def pool_texts(model: LanguageModel, saes: Sequence[SAE], texts: Sequence[str], pooling: Pooling) -> PooledTexts:
    """Each dictionary's pooled codes, and the pooled activations.

    The dictionaries must have one origin, and share each forward pass. The first position and special tokens are
    excluded. A text with no other token gives zeros.
    """
    activations = np.zeros((len(texts), saes[0].d_in), np.float32)
    token_counts = np.zeros(len(texts), np.int64)
    code_chunks = [[sparse.csr_array((0, sae.width), dtype=np.float32)] for sae in saes]
    statistics = [_LatentStatistics(sae) for sae in saes]
    with show_progress("reading texts", len(texts)) as update_progress:
        for chunk in _split_chunks(texts):
            pooler = _Pooler(saes, chunk.stop - chunk.start, pooling, model.device)
            for tokens in iterate_token_activations(model, saes[0], tokenize_documents(model, texts[chunk])):
                token_codes = [sae.encode(tokens.activations) for sae in saes]
                pooler.add_tokens(tokens, token_codes)
                for latent_statistics, codes in zip(statistics, token_codes, strict=True):
                    latent_statistics.add_codes(tokens, codes)
                update_progress(chunk.start + int(pooler.token_counts.count_nonzero()))
            pooled_codes, activations[chunk] = pooler.compute_rows()
            token_counts[chunk] = pooler.token_counts.numpy()
            for chunks, codes in zip(code_chunks, pooled_codes, strict=True):
                chunks.append(codes)
        update_progress(len(texts))
    return PooledTexts(
        codes=[sparse.vstack(chunks, format="csr") for chunks in code_chunks],
        activations=activations,
        token_counts=token_counts,
        max_codes=[item.max_codes.cpu().numpy() for item in statistics],
        position_totals=[item.position_totals for item in statistics],
    )


def tokenize_documents(model: LanguageModel, texts: Sequence[str]) -> list[np.ndarray]:
    """Each text's token ids, without a BOS. The tokenizer's memory is bounded, since long texts go in passages."""
    parts = [[np.empty(0, np.int32)] for _ in texts]
    # `split_documents` skips a blank text, but its whitespace tokens are pooled like any others.
    blank_ranges = ((index, text, 0, len(text)) for index, text in enumerate(texts) if text.isspace())
    passages = create_passages(chain(split_documents(enumerate(texts), PASSAGE_CHARACTERS), blank_ranges))
    while group := take_characters(passages, CHUNK_CHARACTERS):
        for passage, token_ids in zip(group, tokenize_passages(model, group), strict=True):
            parts[passage.document_id].append(np.array(token_ids, np.int32))
    return [np.concatenate(arrays) for arrays in parts]


def iterate_token_activations(
    model: LanguageModel, sae: SAE, documents: Sequence[np.ndarray]
) -> Iterator[TokenActivations]:
    """The dictionary's inputs on every content token. A document longer than its context is split into windows."""
    hook_point = HookPoint.from_origin(sae.origin)
    assert sae.origin is not None
    window_length = model.get_window_length(sae.origin)
    prefix_length = model.get_prefix_length(sae.origin)
    overlap = 1 - prefix_length  # position 0 gives no row, so without a BOS it repeats the previous token
    windows = [
        _Window(text_index, start, token_ids[start : start + window_length])
        for text_index, token_ids in enumerate(documents)
        for start in range(0, len(token_ids) - overlap, window_length - overlap)
    ]
    max_positions = CUDA_BATCH_POSITIONS if model.device.type == "cuda" else CPU_BATCH_POSITIONS
    special_count = len(model.add_special_tokens([], sae.origin))
    for window_indexes in plan_batches([len(window.token_ids) + special_count for window in windows], max_positions):
        batch_windows = [windows[index] for index in window_indexes]
        batch = model.create_batch(
            [model.add_special_tokens(window.token_ids.tolist(), sae.origin) for window in batch_windows],
            document_ids=[window.text_index for window in batch_windows],
        )
        mask = model.get_content_mask(batch)
        if mask.any():
            activations = model.capture_activations(batch, [hook_point], exact=True)[hook_point][..., : sae.d_in]
            rows, columns = mask.nonzero().T
            starts = rows.new_tensor([window.start for window in batch_windows])
            yield TokenActivations(batch.document_ids[rows], starts[rows] + columns - prefix_length, activations[mask])


def compute_position_bins(token_indexes: np.ndarray) -> np.ndarray:
    """The bin of each index of a token in its text. Bins widen geometrically, and the last has no upper bound."""
    return np.minimum(POSITION_BINS_PER_DOUBLING * np.log2(token_indexes + 1), POSITION_BIN_COUNT - 1).astype(np.int64)


class _Window(NamedTuple):
    text_index: int
    start: int
    token_ids: np.ndarray


class _LatentStatistics:
    """Each latent's maximum, and its sum by position, over the tokens of all texts."""

    def __init__(self, sae: SAE):
        self.max_codes = torch.zeros(sae.width, device=sae.device)
        self.position_totals = np.zeros((POSITION_BIN_COUNT, sae.width), np.float32)

    def add_codes(self, tokens: TokenActivations, codes: Codes) -> None:
        values = codes.values.float()
        self.max_codes.scatter_reduce_(0, codes.latents.long(), values, "amax")
        bins = compute_position_bins(tokens.token_indexes.cpu().numpy())[codes.rows.cpu().numpy()]
        flat_indexes = bins * codes.width + codes.latents.cpu().numpy()
        np.add.at(self.position_totals.reshape(-1), flat_indexes, values.cpu().numpy())


class _Pooler:
    """Running sums or maxima over the tokens of each text in a chunk."""

    def __init__(self, saes: Sequence[SAE], text_count: int, pooling: Pooling, device: torch.device):
        self.text_count = text_count
        self.is_mean = pooling == "mean"
        self.reduction = _SCATTER_REDUCTIONS[pooling]
        self.codes = [sparse.csr_array((text_count, sae.width), dtype=np.float32) for sae in saes]
        self.activations = torch.full((text_count, saes[0].d_in), 0.0 if self.is_mean else -torch.inf, device=device)
        self.token_counts = torch.zeros(text_count, dtype=torch.long)

    def add_tokens(self, tokens: TokenActivations, token_codes: Sequence[Codes]) -> None:
        row_indexes = tokens.text_indexes[:, None].expand_as(tokens.activations)
        self.activations.scatter_reduce_(0, row_indexes, tokens.activations, self.reduction)
        self.token_counts += tokens.text_indexes.bincount(minlength=self.text_count).cpu()
        for index, dictionary_codes in enumerate(token_codes):
            codes = self._reduce_codes(tokens, dictionary_codes)
            self.codes[index] = self.codes[index] + codes if self.is_mean else self.codes[index].maximum(codes)

    def compute_rows(self) -> tuple[list[Any], np.ndarray]:
        """The pooled codes and activations. Call it once, after the last tokens."""
        token_counts = self.token_counts.float().numpy()
        activations = self.activations.cpu().numpy()
        activations[token_counts == 0] = 0
        if self.is_mean:
            activations /= np.maximum(token_counts, 1)[:, None]
            for codes in self.codes:
                codes.data /= np.repeat(token_counts, np.diff(codes.indptr))
        return self.codes, activations

    def _reduce_codes(self, tokens: TokenActivations, codes: Codes) -> Any:
        """CSR [texts, width]: each text's sum or maximum over `tokens`."""
        flat_indexes = tokens.text_indexes[codes.rows] * codes.width + codes.latents
        unique_indexes, inverse_indexes = flat_indexes.unique(return_inverse=True)
        values = codes.values.new_zeros(len(unique_indexes))
        values.scatter_reduce_(0, inverse_indexes, codes.values, self.reduction)
        rows, latents = np.divmod(unique_indexes.cpu().numpy(), codes.width)
        coordinates = (rows.astype(np.int32), latents.astype(np.int32))
        return sparse.csr_array((values.cpu().numpy(), coordinates), shape=(self.text_count, codes.width))


def _split_chunks(texts: Sequence[str]) -> Iterator[slice]:
    start = 0
    character_count = 0
    for stop, text in enumerate(texts, 1):
        character_count += len(text) + ROW_OVERHEAD_CHARACTERS
        if character_count >= CHUNK_CHARACTERS or stop == len(texts):
            yield slice(start, stop)
            start = stop
            character_count = 0
