"""Publication of a run's features to the local page and to wandb."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae.analysis.features.feature import Example
from sae.analysis.features.index import FeatureIndex
from sae.dashboards.formatting import format_example, format_tokens
from sae.dashboards.markup import load_macros
from sae.dashboards.page import write_page
from sae.dashboards.tracking import Tracker
from sae.runs.directory import RunDirectory

if TYPE_CHECKING:
    from sae.scope import Scope

TABLE_COLUMNS = (
    "id",
    "density",
    "max_activation",
    "top_tokens",
    "promotes",
    "suppresses",
    "top_example",
    "typical_example",
    "examples_page",
)
PRIVATE_COLUMNS = ("top_tokens", "top_example", "typical_example", "examples_page")
# wandb uploads each HTML object as a separate file, so features share pages.
MIN_FEATURES_PER_PAGE = 64
MAX_PAGE_COUNT = 256


def publish(scope: "Scope", tracker: Tracker | None = None) -> Path:
    """Write the local page of a run's features, and optionally log them to wandb.

    Args:
        scope: A run that has a feature index.
        tracker: A tracker from `tracked`, which receives the held-out metrics and every live feature. Defaults to
            None, which writes only the page.

    Returns:
        The path of `RUN/dashboard/index.html`.

    Raises:
        InputError: The run has no valid index, or another command is writing to it.
    """
    index = FeatureIndex.open(scope.run)  # the scope's cached index may describe weights that have been replaced
    page_path = write_page(index)
    if tracker is not None:
        log_features(index, tracker)
    return page_path


def log_evaluation(evaluation: Mapping[str, Any], tracker: Tracker) -> None:
    """Log the numbers of `RunDirectory.read_evaluation`: under `held_out/` only if training never saw the data."""
    prefix = "held_out" if evaluation.get("held_out") else "eval"
    numbers = {name: value for name, value in evaluation.items() if type(value) in (int, float)}
    if numbers:
        tracker.log({f"{prefix}/{name}": value for name, value in numbers.items()})


def log_features(index: FeatureIndex, tracker: Tracker) -> None:
    """Log the evaluation, the density histogram, and a table and example pages of the live features."""
    if not tracker.enabled:
        return
    live_ids = index.live_ids
    log_evaluation(RunDirectory(index.run).read_evaluation(), tracker)
    dead_count = len(index) - len(live_ids)
    tracker.log({"index/tokens": index.token_count, "index/live": len(live_ids), "index/dead": dead_count})
    histogram = index.compute_density_histogram()
    tracker.submit_job(lambda wandb, run: run.log({"log10_density": wandb.Histogram(np_histogram=histogram)}))

    page_size = max(MIN_FEATURES_PER_PAGE, math.ceil(len(live_ids) / MAX_PAGE_COUNT))
    tracker.log_table("features", TABLE_COLUMNS, _iterate_table_rows(index, page_size, tracker), PRIVATE_COLUMNS)
    page_ids = (live_ids[start : start + page_size] for start in range(0, len(live_ids), page_size))
    tracker.log_pages("examples", (_render_examples_page(index, ids) for ids in page_ids))


def _iterate_table_rows(index: FeatureIndex, page_size: int, tracker: Tracker) -> Iterator[list[Any]]:
    """Runs on the tracker's thread. The private cells are None unless the tracker sends them."""
    for row_index, id in enumerate(index.live_ids):
        feature = index[id]
        cells = {
            "id": feature.id,
            "density": feature.density,
            "max_activation": feature.max_activation,
            "promotes": format_tokens(feature.promoted_tokens),
            "suppresses": format_tokens(feature.suppressed_tokens),
        }
        if tracker.allows_text:
            # Samples are sorted by activation, so the fourth of eight is near the median.
            typical_examples = feature.read_examples("sample", slice(3, 4)) or feature.read_examples("sample", slice(1))
            cells["top_tokens"] = format_tokens(feature.top_tokens)
            cells["top_example"] = _format_example_cell(feature.read_examples("top", slice(1)))
            cells["typical_example"] = _format_example_cell(typical_examples)
            cells["examples_page"] = row_index // page_size
        yield [cells.get(column) for column in TABLE_COLUMNS]


def _format_example_cell(examples: list[Example]) -> str:
    return f"{examples[0].activation:.3g}: {format_example(examples[0])}" if examples else ""


def _render_examples_page(index: FeatureIndex, ids: list[int]) -> str:
    macros = load_macros()
    fragments = ['<!doctype html><meta charset="utf-8"><body style="background:white">', macros.render_styles()]
    for id in ids:
        feature = index[id]
        top_examples = feature.read_examples("top", slice(4))
        sampled_examples = feature.read_examples("sample", slice(1, None, 4))
        fragments.append(macros.render_feature(feature, top_examples, sampled_examples))
    return "".join(fragments)
