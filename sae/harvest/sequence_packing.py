"""Token sequences as flat tensors, for a store's shards and a run's held-out data."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from sae.harvest.sequences import TokenSequence

SEQUENCE_TENSOR_NAMES = (
    "sequence_tokens",
    "sequence_lengths",
    "row_counts",
    "document_ids",
    "document_hashes",
    "passage_hashes",
)


def pack_sequences(sequences: list[TokenSequence]) -> dict[str, Tensor]:
    """`positions` [rows] and `sequence_tokens` [tokens] in int32; the other tensors are [sequences] int64."""
    arrays = {
        "positions": np.concatenate([sequence.row_positions for sequence in sequences], dtype=np.int32),
        "sequence_tokens": np.concatenate([sequence.token_ids for sequence in sequences], dtype=np.int32),
        "sequence_lengths": np.array([len(sequence.token_ids) for sequence in sequences], np.int64),
        "row_counts": np.array([len(sequence.row_positions) for sequence in sequences], np.int64),
        "document_ids": np.array([sequence.document_id for sequence in sequences], np.int64),
        "document_hashes": np.array([sequence.document_hash for sequence in sequences], np.int64),
        "passage_hashes": np.array([sequence.passage_hash for sequence in sequences], np.int64),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def unpack_sequences(tensors: Mapping[str, Tensor]) -> list[TokenSequence]:
    """The inverse of `pack_sequences`. The result shares no memory with `tensors`, which may map a file."""
    arrays = {name: tensors[name].numpy().copy() for name in ("positions", *SEQUENCE_TENSOR_NAMES)}
    fields = zip(
        arrays["document_ids"].tolist(),
        arrays["document_hashes"].tolist(),
        arrays["passage_hashes"].tolist(),
        np.split(arrays["sequence_tokens"], arrays["sequence_lengths"].cumsum()[:-1]),
        np.split(arrays["positions"], arrays["row_counts"].cumsum()[:-1]),
        strict=True,
    )
    return [TokenSequence(*sequence_fields) for sequence_fields in fields]
