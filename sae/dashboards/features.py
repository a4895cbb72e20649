"""The renderer of examples, features, feature lists and inspections. All corpus text is escaped."""

from typing import TYPE_CHECKING

from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Column, Table
from rich.text import Text

from sae.analysis.features.feature import Example, Feature, FeatureList
from sae.dashboards.formatting import format_marks, format_percent, format_short_marks, format_tokens, quote_token
from sae.dashboards.markup import render_macro
from sae.escaping import escape_control_characters

if TYPE_CHECKING:
    from sae.analysis.features.inspection import Inspection  # imports torch

HIGHLIGHT_COLOURS = ["#ffe9c7", "#ffd699", "#ffbd66", "#ff9f33"]
SPARKLINE_CHARACTERS = " ▁▂▃▄▅▆▇█"
FOCUS_COLUMN = 40
TERMINAL_FEATURES_PER_TOKEN = 3
HTML_FEATURES_PER_TOKEN = 5


def render_terminal(result: "Example | Feature | FeatureList | Inspection") -> RenderableType:
    if isinstance(result, Example):
        return render_example(result, max(result.activations))
    if isinstance(result, Feature):
        return _render_feature(result)
    if isinstance(result, FeatureList):
        return _render_feature_list(result)
    return _render_inspection(result)


def render_html(result: "Example | Feature | FeatureList | Inspection") -> str:
    if isinstance(result, Example):
        return render_macro("render_example", result, max(result.activations))
    if isinstance(result, Feature):
        return render_macro("render_feature", result, result.top_examples, result.sampled_examples)
    if isinstance(result, FeatureList):
        return render_macro("render_feature_list", result)
    return render_macro("render_inspection", result, HTML_FEATURES_PER_TOKEN)


def render_example(example: Example, max_activation: float, focus_column: int | None = None) -> Text:
    """Tokens highlighted by activation, with «» around the focus. `focus_column` gives one line, aligned there."""
    prefix = Text(overflow="ellipsis", no_wrap=False)
    suffix = Text()
    for position, (token, value) in enumerate(zip(example.tokens, example.activations, strict=True)):
        text = escape_control_characters(token)
        if position == example.focus:
            text = f"«{text}»"
        segment = prefix if position < example.focus else suffix
        segment.append(text, _select_highlight_style(value, max_activation))
    if focus_column is not None:
        prefix.pad_left(focus_column)
        prefix = prefix.divide([len(prefix) - focus_column])[1]
        prefix.no_wrap = True
    return prefix + suffix


def _select_highlight_style(value: float, max_activation: float) -> str:
    if not value > 0:
        return ""
    level = min(int(value / max_activation * len(HIGHLIGHT_COLOURS)), len(HIGHLIGHT_COLOURS) - 1)
    return f"#000000 on {HIGHLIGHT_COLOURS[level]}"


def _render_feature(feature: Feature) -> Group:
    title = Text(f"feature {feature.id}", "bold")
    summary = _create_labelled_grid("left")
    if feature.count:
        title.append(f"  fires on {format_percent(feature.density)} of tokens ({feature.count:,})", "not bold")
        if marks := format_marks(feature):
            title.append(f", {marks}", "not bold")
        counts, _ = feature.histogram
        sparkline = "".join(SPARKLINE_CHARACTERS[-(-8 * count // counts.max())] for count in counts)
        summary.add_row("activations", Text(f"0 {sparkline} {feature.max_activation:.4g}"))
        summary.add_row("top tokens", Text(format_tokens(feature.top_tokens)))
    else:
        title.append(f"  never fired in the {feature.index.token_count:,} tokens indexed", "not bold")
    if feature.promoted_tokens:
        summary.add_row("promotes", Text(format_tokens(feature.promoted_tokens)))
        summary.add_row("suppresses", Text(format_tokens(feature.suppressed_tokens)))
    summary.add_row("neighbours", Text("  ".join(f"{id} ({cosine:.2f})" for id, cosine in feature.neighbours)))
    return Group(title, summary, _render_feature_examples(feature))


def _render_feature_examples(feature: Feature) -> Table:
    grid = _create_labelled_grid("right")
    sections = (
        ("top examples", feature.top_examples, "{0.activation:.3g}"),
        ("a random sample", feature.sampled_examples, "{0.activation:.3g} q{0.quantile:.2f}"),
    )
    for heading, examples, label_format in sections:
        if examples:
            grid.add_row()
            grid.add_row("", Text(heading, "bold"))
        for example in examples:
            grid.add_row(label_format.format(example), render_example(example, feature.max_activation, FOCUS_COLUMN))
    return grid


def _render_feature_list(features: FeatureList) -> Table | Text:
    if not features:
        return Text("no feature fires on this")
    number_columns = (Column(name, justify="right", no_wrap=True) for name in ("feature", "density", "max"))
    token_columns = (Column(name, ratio=1, no_wrap=True) for name in ("top tokens", "promotes"))
    table = Table(*number_columns, *token_columns, box=None, pad_edge=False, expand=True)
    for feature in features:
        table.add_row(
            str(feature.id),
            format_percent(feature.density),
            f"{feature.max_activation:.3g}",
            Text(format_short_marks(feature) + format_tokens(feature.top_tokens[:6])),
            Text(format_tokens(feature.promoted_tokens[:6])),
        )
    return table


def _render_inspection(inspection: "Inspection") -> Table:
    table = Table(Column("token", no_wrap=True), Column("active", justify="right"), box=None, expand=True)
    for column_index in range(TERMINAL_FEATURES_PER_TOKEN):
        table.add_column("" if column_index else "strongest features", ratio=1, no_wrap=True)
    for token_index, (token, features) in enumerate(inspection):
        cells = []
        for id, value, is_clamped in inspection.list_displayed_features(token_index, TERMINAL_FEATURES_PER_TOKEN):
            note = "(clamped) " if is_clamped else ""
            label = format_tokens(inspection.get_label_tokens(id))
            if inspection.features is not None:
                label = format_short_marks(inspection.features[id]) + label
            cells.append(Text.assemble((str(id), "bold"), f" {value:.3g} {note}", (label, "dim")))
        table.add_row(Text(quote_token(token)), str(len(features)), *cells)
    return table


def _create_labelled_grid(label_justify: JustifyMethod) -> Table:
    label_column = Column(style="dim", no_wrap=True, justify=label_justify)
    return Table.grid(label_column, Column(ratio=1), padding=(0, 2), expand=True)
