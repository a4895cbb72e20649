"""`sae train`"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from sae import flags
from sae.cli import shell
from sae.errors import InputError
from sae.run_config import RunConfig, read_config, validate_settings

SUITE_COLUMNS = ("run", "l0", "explained_variance", "delta_ce", "dead_fraction", "diverged_step")
L0Values = Annotated[
    float | Sequence[float], flags.create_list_spec("FLOAT ...", lambda words: [float(word) for word in words])
]


@dataclass(frozen=True)
class Options(RunConfig):
    """Train a sparse autoencoder on a model's activations (--model, --layer, --data) or on stored ones.

    With several layers, sites or L0s, --out is a suite: one run for each combination, all from one pass.
    """

    l0: L0Values = RunConfig.l0  # type: ignore[assignment]
    """Mean number of active latents per token."""
    layer: flags.OptionalLayers = None  # type: ignore[assignment]
    """The indexes of the blocks, from 0, or `all`."""
    site: flags.Sites = RunConfig.site  # type: ignore[assignment]
    """The block's output, its MLP's or attention's output, or its MLP's input mapped to its output."""
    config: Path | None = None
    """A TOML or YAML file of settings with these flags' names. Flags override it."""
    json: flags.Json = False

    def __post_init__(self) -> None:
        """The values are validated for each run, once the config file and the lists have been applied."""


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "train", args)
    # Defaults are not passed on, so that the config file or --resume can supply those settings.
    explicit_names = {_get_setting_name(arg) for arg in args if arg.startswith("--")} - {"config", "json"}
    settings = read_config(options.config) if options.config else {}
    settings |= {name: value for name, value in asdict(options).items() if name in explicit_names}
    if not settings.get("out"):
        raise InputError("--out is required: the directory for the run")
    settings = validate_settings(settings.items(), "the command")

    from sae.pipeline import find_suite_reason

    if find_suite_reason(settings):
        _train_suite(settings, options.json)
    else:
        _train_run(settings, options.json)


def _train_run(settings: dict[str, Any], as_json: bool) -> None:
    from sae.pipeline import LAST_STEP_KEYS, train_and_report

    _, report = train_and_report(settings, show=not as_json)
    if not as_json:  # the problems have been printed already
        report = {name: value for name, value in report.items() if name not in (*LAST_STEP_KEYS, "problems")}
    shell.print_result(report, as_json)


def _train_suite(settings: dict[str, Any], as_json: bool) -> None:
    from sae.suite_pipeline import require_no_divergence, train_suite_and_report

    reports = train_suite_and_report(settings)
    rows = reports if as_json else [report | {"run": Path(report["run"]).name} for report in reports]
    shell.print_results(rows, as_json, SUITE_COLUMNS)
    require_no_divergence(reports)


def _get_setting_name(flag: str) -> str:
    return flag.removeprefix("--").partition("=")[0].replace("-", "_").removeprefix("no_")
