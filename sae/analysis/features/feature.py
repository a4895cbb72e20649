"""One feature and its examples, read from the feature index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from sae.display import Displayable

TOKENS_BEFORE_FOCUS = 19
TOKENS_AFTER_FOCUS = 8
HISTOGRAM_BIN_COUNT = 48


class IndexReader(Protocol):
    """The part of a `FeatureIndex` that a `Feature` reads."""

    token_count: int
    fingerprint: str
    texts: list[str]
    counts: NDArray
    max_activations: NDArray
    is_outlier: NDArray
    is_positional: NDArray

    def read_array(self, name: str, latents: int | slice = ...) -> NDArray: ...


@dataclass(frozen=True)
class Example(Displayable):
    """One firing of a feature, in its context. Tokens that share a character are merged into one.

    Attributes:
        tokens: The text of each token: up to 19 before the firing, the firing, and up to 8 after it.
        activations: The feature's activation on each of `tokens`. A merged token has the maximum over its parts.
        focus: The index of the firing in `tokens`.
        quantile: The fraction of the feature's firings that are weaker, interpolated from its histogram.
    """

    tokens: list[str]
    activations: list[float]
    focus: int
    quantile: float

    @property
    def activation(self) -> float:
        """The activation at `focus`."""
        return self.activations[self.focus]

    @property
    def text(self) -> str:
        """The concatenated tokens."""
        return "".join(self.tokens)


class Feature(Displayable):
    """One latent of a dictionary, as `scope.features[id]` returns it. Lists are strongest first, and load on first use.

    Attributes:
        id: The latent's index in the dictionary.
        index: The feature index that it is read from.
        count: The number of indexed tokens that it fired on.
        density: `count` as a fraction of all indexed tokens.
        max_activation: Its largest activation, or 0 if it never fired.
        is_outlier: Whether over half of its summed activation is on outlier tokens, whose norm is unusually large.
        is_positional: Whether over half of its summed activation is at position 1. Both marks are False in an index
            of format version 1.
    """

    def __init__(self, index: IndexReader, id: int):
        self.index = index
        self.id = id
        self.count = int(index.counts[id])
        self.density = self.count / index.token_count
        self.max_activation = float(index.max_activations[id])
        self.is_outlier = bool(index.is_outlier[id])
        self.is_positional = bool(index.is_positional[id])

    @cached_property
    def top_tokens(self) -> list[tuple[str, float]]:
        """Up to 10 distinct tokens, as `(text, largest activation)`."""
        return self._read_token_pairs("tokens")

    @cached_property
    def top_examples(self) -> list[Example]:
        """Up to 12 examples with the largest activations, each from a different passage."""
        return self.read_examples("top")

    @cached_property
    def sampled_examples(self) -> list[Example]:
        """Up to 8 examples, sampled uniformly from the passages that are not in `top_examples`."""
        return self.read_examples("sample")

    @cached_property
    def promoted_tokens(self) -> list[tuple[str, float]]:
        """The 10 tokens whose logits one unit of the feature raises most, as `(text, change from the mean logit)`.

        It is empty if the model has no output head, and so is `suppressed_tokens`.
        """
        return self._read_token_pairs("promoted")

    @cached_property
    def suppressed_tokens(self) -> list[tuple[str, float]]:
        """The 10 tokens whose logits one unit of the feature lowers most, as `(text, change from the mean logit)`."""
        return self._read_token_pairs("suppressed")

    @cached_property
    def neighbours(self) -> list[tuple[int, float]]:
        """Up to 6 features with the most similar decoder rows, as `(id, cosine similarity)`."""
        return self._read_pairs("neighbours")

    @cached_property
    def histogram(self) -> tuple[NDArray, NDArray]:
        """The counts [bins] and edges [bins + 1] of the positive activations, as `numpy.histogram` returns them."""
        counts = np.trim_zeros(self.index.read_array("histogram", self.id), "b")
        edges = np.arange(len(counts) + 1) * compute_bin_width(np.float32(self.max_activation))
        return counts, edges

    def read_examples(self, kind: Literal["top", "sample"], slots: slice = slice(None)) -> list[Example]:
        """Read some of the examples, without building the others.

        Args:
            kind: "top" for `top_examples`, or "sample" for `sampled_examples`.
            slots: The examples to read. Defaults to all.

        Returns:
            The examples, strongest first.
        """
        text_id_windows = self.index.read_array(kind, self.id)[slots].tolist()
        value_windows = self.index.read_array(f"{kind}_values", self.id)[slots].tolist()
        quantiles = self.index.read_array(f"{kind}_quantiles", self.id)[slots].tolist()
        return [
            Example(
                tokens=[self.index.texts[text_id] for text_id in text_ids if text_id >= 0],
                activations=[value for text_id, value in zip(text_ids, values, strict=True) if text_id >= 0],
                focus=TOKENS_BEFORE_FOCUS - text_ids[:TOKENS_BEFORE_FOCUS].count(-1),
                quantile=quantile,
            )
            for text_ids, values, quantile in zip(text_id_windows, value_windows, quantiles, strict=True)
            if text_ids[TOKENS_BEFORE_FOCUS] >= 0
        ]

    def to_dict(self) -> dict[str, object]:
        """Convert the feature for JSON.

        Returns:
            The object that `sae features --show ID --json` prints, with one key per attribute except `index`.
        """
        counts, edges = self.histogram
        return {
            "id": self.id,
            "count": self.count,
            "density": self.density,
            "max_activation": self.max_activation,
            "is_outlier": self.is_outlier,
            "is_positional": self.is_positional,
            "top_tokens": self.top_tokens,
            "promoted_tokens": self.promoted_tokens,
            "suppressed_tokens": self.suppressed_tokens,
            "neighbours": self.neighbours,
            "histogram": {"counts": counts.tolist(), "edges": edges.tolist()},
            "top_examples": [vars(example) for example in self.top_examples],
            "sampled_examples": [vars(example) for example in self.sampled_examples],
        }

    def _read_pairs(self, name: str) -> list[tuple[int, float]]:
        ids = self.index.read_array(name, self.id).tolist()
        values = self.index.read_array(f"{name}_values", self.id).tolist()
        return [(id, value) for id, value in zip(ids, values, strict=True) if id >= 0]

    def _read_token_pairs(self, name: str) -> list[tuple[str, float]]:
        return [(self.index.texts[text_id], value) for text_id, value in self._read_pairs(name)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self.id == other.id and self.index.fingerprint == other.index.fingerprint

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"Feature({self.id}, density={self.density:.2g}, {[text for text, _ in self.top_tokens[:4]]})"


class FeatureList(Displayable, list[Feature]):
    """A list of features that prints as a table."""


def compute_bin_width(max_activations: NDArray | np.float32) -> NDArray:
    """A histogram covers the range from 0 to the smallest power of two above the latent's maximum activation."""
    return np.ldexp(1 / HISTOGRAM_BIN_COUNT, np.frexp(max_activations)[1])
