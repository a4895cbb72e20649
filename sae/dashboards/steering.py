"""A steering sweep as a table, as a plot and in wandb."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from sae.analysis.result_directory import find_parent_run
from sae.analysis.sweep_result import PLOT_FILE, Sweep
from sae.dashboards.tracking import tracked
from sae.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

METRIC_TITLES = {
    "activation": "Feature's peak activation in the text",
    "keyword_rate": "Fraction of texts with a keyword",
    "perplexity": "Perplexity",
    "repetition": "Fraction of bigrams that repeat",
}
METHOD_COLOURS = {"feature": "#1f6fb2", "random": "#8a8a8a", "mean difference": "#d9822b"}
MIN_Y_LIMIT = 0.2  # or the noise in a small fraction fills its panel


def render_terminal(sweep: Sweep) -> Group:
    numeric_columns = [Column(name, justify="right") for name in ("strength", *sweep.metric_names)]
    table = Table("method", *numeric_columns, "fluent", box=None, pad_edge=False)
    for row in sweep.rows:
        metrics = [f"{row[name]:.2f}" for name in sweep.metric_names]
        table.add_row(Text(row["method"]), f"{row['strength']:.4g}", *metrics, "yes" if row["fluent"] else "no")
    best = "none of these" if sweep.best is None else f"{sweep.best:.4g}"
    return Group(table, Text(f"strongest fluent value of feature {sweep.feature}: {best}"))


def render_figure(sweep: Sweep) -> "Figure":
    from matplotlib.figure import Figure

    panel_count = len(sweep.metric_names)
    figure = Figure(figsize=(3.1 * panel_count, 3.2), layout="constrained")
    for panel_number, metric_name in enumerate(sweep.metric_names, 1):
        _plot_metric(figure.add_subplot(1, panel_count, panel_number, xlabel="strength"), sweep, metric_name)
    figure.suptitle(f"Feature {sweep.feature}, scored on the unsteered model (hollow: not fluent)", size="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def _plot_metric(axes: "Axes", sweep: Sweep, metric_name: str) -> None:
    axes.set_title(METRIC_TITLES[metric_name], size="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.axhline(sweep.rows[0][metric_name], color="black", linestyle=":", linewidth=1, label="no steering")
    for method, colour in METHOD_COLOURS.items():
        rows = sorted((row for row in sweep.rows if row["method"] == method), key=lambda row: row["strength"])
        if not rows:
            continue
        strengths = [row["strength"] for row in rows]
        values = [row[metric_name] for row in rows]
        face_colours = [colour if row["fluent"] else "white" for row in rows]
        axes.plot(strengths, values, color=colour, label=method)
        axes.scatter(strengths, values, facecolors=face_colours, edgecolors=colour, zorder=3)
    if sweep.best is not None:
        label = f"strongest fluent: {sweep.best:.4g}"
        axes.axvline(sweep.best, color=METHOD_COLOURS["feature"], linestyle="--", linewidth=1, label=label)
    axes.set_ylim(0, max(axes.get_ylim()[1], MIN_Y_LIMIT))


def log_sweep(
    sweep: Sweep, enabled: bool | None = None, upload_text: bool | None = None, run: str | Path | None = None
) -> None:
    """Log a sweep's table, texts and plot as a wandb run of their own, which is kept in the sweep's directory.

    Args:
        sweep: A result of `Scope.sweep` or `Sweep.load`.
        enabled: Whether to log. Defaults to the choice that the run remembers, initially True.
        upload_text: Whether the prompts, the continuations and the keywords may go online. Defaults to the choice that
            the run remembers, initially False.
        run: The run that remembers these choices. Defaults to the one that holds the sweep's directory, if any.

    Raises:
        InputError: If the sweep has no directory.
    """
    if sweep.directory is None:
        raise InputError("this sweep has no directory; save it and open it with `Sweep.load`")
    text_rows = []
    for row in sweep.rows:
        for index, text in enumerate(row["texts"]):
            prompt = sweep.prompts[index * len(sweep.prompts) // len(row["texts"])]
            text_rows.append([row["method"], row["strength"], str(prompt), text])
    config = {"feature": sweep.feature} | sweep.settings
    with tracked(sweep.directory, enabled, config, upload_text, run or find_parent_run(sweep.directory)) as tracker:
        tracker.log_table("sweep", list(sweep.table[0]), [list(row.values()) for row in sweep.table], private=False)
        tracker.log_table("texts", ["method", "strength", "prompt", "text"], text_rows, private=True)
        tracker.log_image("plot", sweep.directory / PLOT_FILE)
        tracker.log({"best": sweep.best})
