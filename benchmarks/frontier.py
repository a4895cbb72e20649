"""A table of the results of `benchmarks.quality`, and a plot of error against L0 at the first result's site.

python -m benchmarks.frontier results.jsonl frontier.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

ERROR_METRICS = {
    "unexplained variance": lambda metrics: 1 - metrics["explained_variance"],
    "added cross-entropy": lambda metrics: metrics["delta_ce"],
}
LIBRARY_STYLES = {"saelens": ("SAELens", "tab:gray"), "ours": ("sparsescope", "tab:blue")}
MARKERS = {"l1": "o", "topk": "s", "batchtopk": "^", "jumprelu": "D", "matryoshka": "v"}


def format_site(result: dict) -> str:
    return f"{result['model'].split('/')[-1]}, {result['site']} {result['layer']}"


def format_table_row(result: dict) -> str:
    ours = result["ours"]
    peer = result["saelens"]
    cells = [format_site(result), result["arch"], f"{ours['l0']:.1f} / {peer['l0']:.1f}"]
    for get_error in ERROR_METRICS.values():
        cells.append(f"{get_error(ours):.3f} / {get_error(peer):.3f} = {get_error(ours) / get_error(peer):.2f}")
    cells.append(f"{ours['dead_fraction']:.1%} / {peer['dead_fraction']:.1%}")
    return f"| {' | '.join(cells)} |"


def plot_frontier(results: list[dict]) -> Figure:
    first_result = results[0]
    site_results = [result for result in results if format_site(result) == format_site(first_result)]
    site_results.sort(key=lambda result: result["l0"])
    ticks = sorted({round(result["l0"]) for result in site_results})
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (metric_name, get_error) in zip(figure.subplots(1, 2), ERROR_METRICS.items(), strict=True):
        for library, (label, color) in LIBRARY_STYLES.items():
            for arch, marker in MARKERS.items():
                points = [result[library] for result in site_results if result["arch"] == arch]
                if points:
                    axes.plot(
                        [metrics["l0"] for metrics in points],
                        [get_error(metrics) for metrics in points],
                        label=f"{label} {arch}",
                        marker=marker,
                        color=color,
                        fillstyle="full" if arch == "l1" else "none",
                    )
        axes.set(xscale="log", xlabel="held-out L0", ylabel=metric_name, ylim=(0, None))
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.axes[-1].legend(fontsize=7)
    figure.suptitle(f"{format_site(first_result)}, width {first_result['width']:,}, {first_result['tokens']:,} tokens")
    return figure


def main(results_path: str, image_path: str) -> None:
    results = [json.loads(line) for line in Path(results_path).read_text().splitlines()]
    for result in results:
        print(format_table_row(result))
    plot_frontier(results).savefig(image_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
