"""A probe's result as text tables, as a figure and in wandb."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from sae.analysis.result_directory import find_parent_run
from sae.escaping import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from sae.analysis.probe_result import Carrier, ProbeResult

METRIC_TITLES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
CLASSIFIER_TITLES = {"gnb": "naive Bayes", "lr": "logistic regression"}
CLASSIFIER_COLOURS = {"gnb": "C0", "lr": "C1"}
PRIVATE_COLUMNS = ("class", "top_tokens")
INPUT_LINE_STYLES = {"codes": "-", "activations": "--"}


def render_terminal(result: "ProbeResult") -> RenderableType:
    """The table of scores, then each class's carriers."""
    summary = Text(f"{result.sizes['train']} training and {result.sizes['test']} test texts; 95% intervals")
    sections: list[RenderableType] = [summary, _create_score_table(result)]
    for label, carriers in result.carriers.items():
        heading = f"\n{escape_control_characters(str(label))}"
        omitted_ids = result.length_driven.get(label)
        if carriers:
            sections += [Text(heading, style="bold"), Padding.indent(_create_carrier_table(carriers), 2)]
        elif omitted_ids:
            sections.append(Text(f"{heading}: no latent is higher in this class, except through text length"))
        else:
            sections.append(Text(f"{heading}: no latent is higher in this class"))
        if omitted_ids:
            sections.append(Text(f"  omitted as length-driven: {', '.join(map(str, omitted_ids))}"))
    return Group(*sections)


def render_figure(result: "ProbeResult") -> "Figure":
    """Test accuracy against the number of columns, and the learning curves if there are any."""
    from matplotlib.figure import Figure

    panel_count = 2 if result.curves else 1
    figure = Figure(figsize=(5 * panel_count, 3.8), layout="constrained")
    _plot_accuracy(result, figure.add_subplot(1, panel_count, 1))
    if result.curves:
        axes = figure.add_subplot(1, panel_count, 2)
        axes.set_title("Learning curves on all latents", size="medium")
        result.curves.plot(axes)
    return figure


def log_probe(
    result: "ProbeResult",
    directory: str | Path,
    enabled: bool | None = None,
    upload_text: bool | None = None,
    run: str | Path | None = None,
) -> None:
    """Log the tables and the plot as a wandb run, stored in the `directory` that `result` was saved to.

    The other arguments are those of `log_sweep`. Class labels and top tokens are private.
    """
    from sae.analysis.probe_result import PLOT_FILE
    from sae.dashboards.tracking import tracked

    report = result.to_dict()
    carrier_rows = [
        row | {"class": str(row["class"]), "top_tokens": " | ".join(token for token, _ in row["top_tokens"])}
        for row in report["carriers"]
    ]
    tables = {"results": result.table, "carriers": carrier_rows, "learning_curves": report["learning_curves"]}
    summary = {
        f"{row['input']}/{row['classifier']}/{metric}": row[metric]
        for row in result.results
        if row["k"] is None
        for metric in METRIC_TITLES
    }
    summary |= {f"length/{metric}": result.length[metric] for metric in METRIC_TITLES}
    config = {name: report[name] for name in ("classes", "texts", "pooling", "seed")}
    with tracked(directory, enabled, config, upload_text, run or find_parent_run(Path(directory))) as tracker:
        for name, rows in tables.items():
            if rows:
                tracker.log_table(name, list(rows[0]), [list(row.values()) for row in rows], PRIVATE_COLUMNS)
        tracker.log_image("plot", Path(directory) / PLOT_FILE)
        tracker.log(summary)


def _create_score_table(result: "ProbeResult") -> Table:
    table = Table("input", Column("k", justify="right"), "", *METRIC_TITLES.values(), box=None, pad_edge=False)
    for row in result.results:
        table.add_row(row["input"], str(row["k"] or "all"), row["classifier"], *_format_scores(row))
    table.add_row("majority class", "", "", *_format_scores(result.majority))
    table.add_row("text length", "", "lr", *_format_scores(result.length))
    return table


def _format_scores(row: dict[str, Any]) -> list[str]:
    return [
        "-" if row[metric] is None else "{:.3f} {:.3f}-{:.3f}".format(row[metric], *row[f"{metric}_interval"])
        for metric in METRIC_TITLES
    ]


def _create_carrier_table(carriers: list["Carrier"]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("clamp", min_width=12, no_wrap=True)
    for title in ("AUROC", "fires on", "of the rest"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("top tokens", overflow="fold")
    for carrier in carriers:
        tokens = " ".join(f"'{escape_control_characters(token)}'" for token, _ in carrier.top_tokens)
        table.add_row(
            f"{carrier.id}={carrier.max_activation:.3g}",
            f"{carrier.auroc:.3f}",
            f"{carrier.inside:.0%}",
            f"{carrier.outside:.0%}",
            Text(tokens),
        )
    return table


def _plot_accuracy(result: "ProbeResult", axes: "Axes") -> None:
    for input_name, line_style in INPUT_LINE_STYLES.items():
        for classifier, title in CLASSIFIER_TITLES.items():
            rows = [row for row in result.results if row["input"] == input_name and row["classifier"] == classifier]
            column_counts = [str(row["k"] or "all") for row in rows]
            accuracies = [row["accuracy"] for row in rows]
            low, high = zip(*(row["accuracy_interval"] for row in rows), strict=True)
            colour = CLASSIFIER_COLOURS[classifier]
            axes.plot(column_counts, accuracies, line_style, color=colour, label=f"{title}, {input_name}")
            axes.fill_between(column_counts, low, high, color=colour, alpha=0.12, linewidth=0)
    axes.axhline(result.majority["accuracy"], color="black", linestyle=":", linewidth=1, label="majority class")
    axes.axhline(result.length["accuracy"], color="grey", linestyle="-.", linewidth=1, label="text length")
    axes.set(xlabel="columns used", ylabel="test accuracy")
    axes.set_title("Latents against raw dimensions", size="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(edgecolor="none", framealpha=0.9, fontsize="small")
