"""`sae features`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from sae import flags
from sae.cli import shell
from sae.errors import InputError
from sae.runs.suite_layout import find_runs, is_suite_directory, require_single_run
from sae.text.source import TextSource

if TYPE_CHECKING:
    from sae.analysis.features.index import FeatureIndex
    from sae.display import Displayable
    from sae.scope import Scope

SUITE_COLUMNS = ("run", "features", "live", "tokens", "page")


@dataclass(frozen=True)
class Options:
    """Index a run's features with --data, or query them. With neither, rewrite the page and print a few features."""

    run: Positional[Path]
    """The directory of a run, or of a suite, whose runs are indexed in one pass. A query takes one run."""
    data: str | None = None
    """Build the index, the page and the wandb tables from a file, a directory, a hub dataset, a store or `self`."""
    tokens: int | None = None
    """The number of tokens to index. By default a million of a text, or all of a store."""
    split: flags.Split = "train"
    data_config: flags.DataConfig = None
    column: flags.Column = None
    show: int | None = None
    """Print the feature with this id."""
    search: str | None = None
    """List the features that represent this word or phrase."""
    inspect: str | None = None
    """List the features that fire on each token of this text."""
    model: flags.MovedModel = None
    device: flags.Device = None
    precision: flags.Precision = "auto"
    overwrite: bool = False
    """Replace the index even if it covers more tokens."""
    wandb: flags.Wandb = None
    upload_text: flags.UploadText = None
    artifact: bool = False
    """Also log the run directory as a wandb artifact."""
    json: flags.Json = False

    @property
    def query_flags(self) -> list[str]:
        return [f"--{name}" for name in ("show", "search", "inspect") if getattr(self, name) is not None]


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "features", args)
    _validate_options(options)
    if options.query_flags:
        require_single_run(options.run, options.query_flags[0])
        _print_query_result(options)
        return

    is_suite = is_suite_directory(options.run)
    indexes = _open_indexes(options, is_suite) if options.data is None else _build_indexes(options, is_suite)
    if not indexes:
        return
    if is_suite:
        group = options.run.expanduser().resolve().name
        results = [
            {"run": str(options.run / index.run.name)} | _publish_index(options, index, group) for index in indexes
        ]
        shell.print_results(results, options.json, SUITE_COLUMNS)
    else:
        from sae.dashboards.terminal import print_sample_features

        result = _publish_index(options, indexes[0])
        print_sample_features(indexes[0])
        shell.print_result(result, options.json)


def _validate_options(options: Options) -> None:
    action_flags = options.query_flags if options.data is None else ["--data", *options.query_flags]
    if len(action_flags) > 1:
        raise InputError(f"give one of {' and '.join(action_flags)} at a time")
    for name in ("tokens", "split", "data_config", "column", "overwrite"):
        if options.data is None and getattr(options, name) != getattr(Options, name):
            raise InputError(f"--{name.replace('_', '-')} applies to building the index, which needs --data")
    if options.artifact and (options.query_flags or options.wandb is False):
        conflicting_flag = options.query_flags[0] if options.query_flags else "--no-wandb"
        raise InputError(f"--artifact cannot be combined with {conflicting_flag}")


def _print_query_result(options: Options) -> None:
    result, json_result = _run_query(options)
    if options.json:
        shell.print_result(json_result, as_json=True)
        return

    from rich.console import Console

    console = Console()
    if console.is_terminal:
        console.print(result)
    else:
        print(result)


def _run_query(options: Options) -> tuple["Displayable", dict[str, Any]]:
    """The result of --show, --search or --inspect, and its JSON form."""
    from sae.analysis.features.index import FeatureIndex

    if options.show is not None:  # loads neither torch nor the model
        feature = FeatureIndex.open(options.run)[options.show]
        return feature, feature.to_dict()
    scope = _load_scope(options)
    if options.search is not None:
        features = scope.search(options.search)
        return features, {"features": [feature.to_dict() for feature in features]}
    inspection = scope.inspect(options.inspect or "")
    return inspection, {"tokens": [token_features._asdict() for token_features in inspection]}


def _load_scope(options: Options) -> "Scope":
    from sae.scope import Scope

    return Scope.load(options.run, options.model, options.device, options.precision)


def _open_indexes(options: Options, is_suite: bool) -> list["FeatureIndex"]:
    from sae.analysis.features.index import FeatureIndex

    runs = find_runs(options.run.expanduser()) if is_suite else [options.run]
    return sorted(map(FeatureIndex.open, runs), key=lambda index: (index.origin["layer"], index.origin["site"]))


def _build_indexes(options: Options, is_suite: bool) -> list["FeatureIndex"]:
    """The new indexes on rank 0, and none on other ranks."""
    from sae import distributed
    from sae.suite import Suite

    assert options.data is not None
    source = TextSource(options.data, options.split, options.data_config, options.column)
    with distributed.join_process_group(options.device):
        if is_suite:
            suite = Suite.load(options.run, options.model, options.device, options.precision)
            indexes = list(suite.index(source, options.tokens, options.overwrite).values())
        else:
            indexes = [_load_scope(options).index(source, options.tokens, options.overwrite)]
        return indexes if distributed.get_rank() == 0 else []


def _publish_index(options: Options, index: "FeatureIndex", group: str | None = None) -> dict[str, Any]:
    """Write the page, and log to wandb in `group`. Returns the run's result."""
    from sae.dashboards.page import write_page
    from sae.dashboards.privacy import resolve_choices
    from sae.dashboards.publish import log_features
    from sae.dashboards.tracking import tracked

    page_path = write_page(index)
    if options.data is not None or options.artifact or options.wandb or options.upload_text:
        with tracked(index.run, options.wandb, upload_text=options.upload_text, group=group) as tracker:
            log_features(index, tracker)
            if options.artifact:
                tracker.log_directory()
    else:
        resolve_choices(index.run, options.wandb, options.upload_text)
    return {"features": len(index), "live": len(index.live_ids), "tokens": index.token_count, "page": str(page_path)}
