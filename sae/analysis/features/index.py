"""The feature index of a run: one safetensors file with a row per latent. Reading it does not import torch."""

import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sae import files
from sae.analysis.features.feature import Feature
from sae.dictionary.stored_identity import compute_stored_fingerprint, iterate_stored_content, read_weights_header
from sae.errors import InputError
from sae.fingerprint import compute_fingerprint

if TYPE_CHECKING:
    from torch import Tensor

    from sae.dictionary.origin import Origin
    from sae.dictionary.sae import SAE

FORMAT_VERSION = 2
INDEX_FILE = "features.safetensors"
LATENT_ARRAY_NAMES = (
    "counts",
    "max_activations",
    "histogram",
    *(name + suffix for name in ("tokens", "promoted", "suppressed", "neighbours") for suffix in ("", "_values")),
    *(name + suffix for name in ("top", "sample") for suffix in ("", "_values", "_quantiles")),
)
"""The tensors that have one row per latent, in every format version."""
READ_AHEAD_ROWS = 64
_METADATA_KEY = "sparsescope"


@dataclass(frozen=True)
class IndexContents:
    """A computed index, before it is written."""

    arrays: dict[str, NDArray]
    """The tensors of `LATENT_ARRAY_NAMES`, `is_outlier`, `is_positional` and `token_counts`."""
    texts: list[str]
    """The token texts that the arrays refer to by index."""
    token_count: int
    origin: "Origin"


class FeatureIndex:
    """The features of one run, as `scope.features` returns them. `index[id]` is a `Feature`.

    The file is memory-mapped, so only the requested rows are read. An unpickled index maps it again on first use.

    Attributes:
        run: The run directory.
        path: The index file.
        token_count: The number of tokens that were indexed.
        counts: [width] int64, the number of tokens that each feature fired on.
        max_activations: [width] float32, the largest activation of each feature.
        is_outlier: [width] bool, each feature's `is_outlier`.
        is_positional: [width] bool, each feature's `is_positional`.
        texts: The token texts that the stored arrays refer to by index.
        origin: The `model`, `layer`, `site` and `context` of the indexed activations.
        fingerprint: A checksum of the contents.
        dictionary_fingerprint: A checksum of the stored dictionary that the index describes.
    """

    def __init__(self, run: Path):
        self.run = run.absolute()
        self.path = self.run / INDEX_FILE
        with self._report_damage():
            self._file = safe_open(self.path, "numpy")
            header = _read_header(self._file)
            files.require_version(self.path, header["version"], FORMAT_VERSION)
            self.token_count: int = header["tokens"]
            self.fingerprint: str = header["build"]
            self.origin: dict[str, Any] = header["origin"]
            self.dictionary_fingerprint: str = header["files"]
            self._version = header["version"]
            self._weights_fingerprint = header["weights"]
            self.texts: list[str] = json.loads(self._file.get_tensor("texts").tobytes())
            self.counts = self.read_array("counts")
            self.max_activations = self.read_array("max_activations")
            self.is_outlier = self._read_mark("is_outlier")
            self.is_positional = self._read_mark("is_positional")

    @classmethod
    def open(cls, run: str | Path) -> "FeatureIndex":
        """Open the index of a run, without loading its dictionary or its model.

        Args:
            run: The run directory.

        Returns:
            The index.

        Raises:
            InputError: The index is missing, is damaged, or was built from other weights than the run's.
        """
        run = Path(run).expanduser()
        read_weights_header(run)  # so that absent or truncated weights are not reported as a stale index
        if not (run / INDEX_FILE).is_file():
            raise InputError(f"{run} has no feature index; build one with `sae features {run} --data TEXT`")
        index = cls(run)
        if index._version == 1:
            stored_fingerprint = compute_fingerprint(iterate_stored_content(run), length=32)
        else:
            stored_fingerprint = compute_stored_fingerprint(run)
        if index.dictionary_fingerprint != stored_fingerprint:
            raise InputError(f"{index.path} was built from another dictionary; {_format_rebuild_hint(run)}")
        return index

    def require_dictionary(self, sae: "SAE") -> "FeatureIndex":
        """Check that the index describes a dictionary in memory, which may have been edited since it was loaded.

        Args:
            sae: The dictionary.

        Returns:
            This index.

        Raises:
            InputError: The index was built from other weights.
        """
        fingerprint = _compute_version_1_weights_fingerprint(sae) if self._version == 1 else sae.fingerprint
        if self._weights_fingerprint != fingerprint:
            raise InputError(f"{self.path} was built from another dictionary than the one loaded; load the run again")
        return self

    def read_array(self, name: str, latents: int | slice = slice(None)) -> NDArray:
        """Read rows of a stored tensor.

        Args:
            name: A tensor that has one row per latent, such as "top_values".
            latents: One latent id, or a slice of them. Defaults to all.

        Returns:
            The row, or the rows.
        """
        return self._arrays[name][latents]

    def read_token_frequencies(self, token_ids: list[int]) -> NDArray:
        """Read how frequent some tokens are in the indexed text.

        Args:
            token_ids: Ids in the model's vocabulary.

        Returns:
            [len(token_ids)], each token's fraction of the indexed tokens.
        """
        counts = self._file.get_tensor("token_counts")
        return np.array([counts[id] if id < len(counts) else 0 for id in token_ids]) / self.token_count

    def compute_density_histogram(self) -> tuple[NDArray, NDArray]:
        """Compute the histogram of log10(density) over the live features.

        Returns:
            The counts [40] and the bin edges [41].
        """
        log_densities = np.log10(self.densities[self.counts > 0])
        return np.histogram(log_densities, bins=40, range=(-np.log10(2 * self.token_count), 0))

    @cached_property
    def densities(self) -> NDArray:
        """[width], the fraction of the indexed tokens that each feature fired on."""
        return self.counts / self.token_count

    @cached_property
    def live_ids(self) -> list[int]:
        """The ids of the features that fired at least once."""
        return np.flatnonzero(self.counts).tolist()

    @cached_property
    def suggested_ids(self) -> NDArray:
        """[width], all ids, easiest to interpret first: rare features that fire on whole words and promote them."""
        top_text_ids = self.read_array("tokens")
        is_word = [text[:1] == " " and text[1:].isalpha() and len(text) > 4 for text in self.texts]
        word_mask = np.array([*is_word, False])[top_text_ids]  # an empty slot has id -1
        promoted_mask = (top_text_ids[:, :, None] == self.read_array("promoted")[:, None]).any(2)
        word_scores = self.read_array("tokens_values") * word_mask * (1 + promoted_mask)
        scores = word_scores.sum(1) * np.where(self.densities < 0.01, 1, 0.01)
        return np.lexsort((-self.max_activations, -scores, self.is_marked, self.counts == 0)).astype(np.int32)

    @cached_property
    def is_marked(self) -> NDArray:
        """[width] bool: `is_outlier` or `is_positional`. Such features follow the others in every ranking."""
        return self.is_outlier | self.is_positional

    @cached_property
    def _file(self) -> Any:
        """The mapped file of an unpickled index. The constructor sets this attribute itself."""
        if not self.path.is_file():
            raise InputError(f"{self.path} was removed after this index was pickled; {_format_rebuild_hint(self.run)}")
        with self._report_damage():
            file = safe_open(self.path, "numpy")
            if _read_header(file)["build"] != self.fingerprint:
                raise InputError(f"{self.path} was rebuilt after this index was pickled; load the run again")
        return file

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        return {name: _BufferedTensor(self._file.get_slice(name)) for name in LATENT_ARRAY_NAMES}

    def _read_mark(self, name: str) -> NDArray:
        return self._file.get_tensor(name).astype(bool) if self._version > 1 else np.zeros(len(self), bool)

    @contextmanager
    def _report_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is damaged ({error}); {_format_rebuild_hint(self.run)}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_arrays")}

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[Feature]:
        return (Feature(self, id) for id in range(len(self)))

    def __getitem__(self, id: SupportsIndex) -> Feature:
        try:
            latent_id = operator.index(id)
        except TypeError:
            latent_id = -1
        if not 0 <= latent_id < len(self):
            raise InputError(f"there is no feature {id!r:.40}: {self.run} has features 0 to {len(self) - 1}")
        return Feature(self, latent_id)

    def __repr__(self) -> str:
        return f"FeatureIndex({len(self):,} features, {len(self.live_ids):,} live, {self.token_count:,} tokens)"


class _BufferedTensor:
    """A mapped tensor whose single rows are read in chunks, since each call of safetensors has a high fixed cost."""

    def __init__(self, tensor: Any):
        self._tensor = tensor
        self._row_count = tensor.get_shape()[0]
        self._chunk: tuple[int, NDArray] = (-1, np.empty(0))  # its start and its rows, which threads replace together

    def __getitem__(self, rows: int | slice) -> NDArray:
        if not isinstance(rows, int) or not 0 <= rows < self._row_count:
            return self._tensor[rows]
        offset = rows % READ_AHEAD_ROWS
        start = rows - offset
        buffered_start, chunk = self._chunk
        if buffered_start != start:
            chunk = self._tensor[start : min(start + READ_AHEAD_ROWS, self._row_count)]
            self._chunk = (start, chunk)
        return chunk[offset, ...].copy()


def serialize_index(contents: IndexContents, sae: "SAE", run: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors and the metadata of `INDEX_FILE`. `sae` must be the dictionary that is stored in `run`."""
    import torch

    encoded_texts = np.frombuffer(bytearray(json.dumps(contents.texts).encode()), np.uint8)
    arrays = contents.arrays | {"texts": encoded_texts}
    header = {
        "tokens": contents.token_count,
        "origin": asdict(contents.origin),
        "version": FORMAT_VERSION,
        "build": compute_fingerprint(arrays.values()),
        "files": compute_stored_fingerprint(run),
        "weights": sae.fingerprint,
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors, {_METADATA_KEY: json.dumps(header)}


def _read_header(file: Any) -> dict[str, Any]:
    return json.loads((file.metadata() or {})[_METADATA_KEY])


def _compute_version_1_weights_fingerprint(sae: "SAE") -> str:
    """Covers only one value of every row."""
    tensors = sae.encoder[:, 0], sae.decoder[:, 0], sae.b_enc, sae.b_dec, sae.threshold
    return compute_fingerprint([*(tensor for tensor in tensors if tensor is not None), str(sae.k)], length=32)


def _format_rebuild_hint(run: Path) -> str:
    return f"build it again with `sae features {run} --data TEXT`"
