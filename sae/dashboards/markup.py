"""The HTML macros of markup.html, for notebooks and wandb. All corpus text is escaped."""

from collections.abc import Sequence
from functools import cache, lru_cache
from html import escape
from pathlib import Path
from typing import Any

from markupsafe import Markup

from sae.analysis.features.feature import Example
from sae.dashboards.formatting import format_marks, format_percent, format_short_marks
from sae.escaping import escape_control_characters


def render_macro(name: str, *args: Any) -> str:
    """The output of one macro, preceded by its style sheet."""
    macros = load_macros()
    return str(macros.render_styles() + getattr(macros, name)(*args))


@cache
def load_macros() -> Any:
    from jinja2 import Environment

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(escape_control_characters=escape_control_characters, format_percent=format_percent)
    environment.filters.update(format_marks=format_marks, format_short_marks=format_short_marks)
    environment.globals.update(render_tokens=_render_tokens, highlight_example=_highlight_example)
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).module


# These functions run for every token of every feature that is logged to wandb, where a template loop is too slow.
@lru_cache(1 << 16)
def _escape_token(token: str) -> str:
    return escape(escape_control_characters(token))


def _render_tokens(pairs: Sequence[tuple[str, float]]) -> Markup:
    return Markup(" ".join([f"<code>{_escape_token(text)}</code>" for text, _ in pairs]))


def _highlight_example(example: Example, max_activation: float) -> Markup:
    fragments = []
    for token, value in zip(example.tokens, example.activations, strict=True):
        fragment = _escape_token(token)
        if value > 0:
            alpha = int(25 + 165 * value / max_activation)
            fragment = f'<span style="background:#ff9100{alpha:02x}" title="{value:.3g}">{fragment}</span>'
        fragments.append(fragment)
    return Markup(f"<span>{''.join(fragments)}</span>")
