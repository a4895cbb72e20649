"""Plain-text formatting that the terminal, HTML and wandb renderers share."""

from collections.abc import Sequence
from functools import lru_cache

from sae.analysis.features.feature import Example, Feature
from sae.escaping import escape_control_characters


@lru_cache(1 << 16)  # a wandb table quotes 30 tokens per feature
def quote_token(text: str) -> str:
    return f"'{escape_control_characters(text)}'"


def format_tokens(pairs: Sequence[tuple[str, float]]) -> str:
    """The quoted texts of `(text, value)` pairs."""
    return " ".join([quote_token(text) for text, _ in pairs])


def format_percent(fraction: float) -> str:
    """A percentage with two significant digits, never in exponent notation."""
    rounded_percent = float(f"{100 * fraction:.2g}")
    return f"{rounded_percent:.7f}".rstrip("0").rstrip(".") + "%"


def format_marks(feature: Feature) -> str:
    """Where a marked feature mostly fires; empty for any other."""
    marks = {"on outlier tokens": feature.is_outlier, "at position 1": feature.is_positional}
    descriptions = [description for description, is_set in marks.items() if is_set]
    return f"mostly {' and '.join(descriptions)}" if descriptions else ""


def format_short_marks(feature: Feature) -> str:
    """The marks as a prefix for a table cell."""
    return "[outlier] " * feature.is_outlier + "[position 1] " * feature.is_positional


def format_example(example: Example) -> str:
    """The example's text, with «» around the focus token."""
    prefix = "".join(example.tokens[: example.focus])
    suffix = "".join(example.tokens[example.focus + 1 :])
    return escape_control_characters(f"{prefix}«{example.tokens[example.focus]}»{suffix}")
