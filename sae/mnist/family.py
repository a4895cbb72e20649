"""Train and evaluate the variants, and write their weights, figures and report."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from sae.dashboards.tracking import Tracker, tracked
from sae.devices import select_device
from sae.errors import InputError
from sae.files import lock_directory, read_json, write_atomically, write_json
from sae.mnist.config import MnistConfig, Variant
from sae.mnist.data import Digits
from sae.mnist.evaluation import evaluate_variant, measure_accuracies
from sae.mnist.figures import FigurePlotter
from sae.mnist.models import FORMAT_VERSION, ImageModel
from sae.mnist.report import Report
from sae.mnist.variants import compute_principal_axes, create_pca_model, train_autoencoder, train_sparse_autoencoder
from sae.progress import log_message
from sae.runs.directory import RunDirectory
from sae.side_effects import use_default_tensor_settings

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
FIGURES_DIRECTORY = "figures"
COMMON_OUTPUTS = (REPORT_FILE, FIGURES_DIRECTORY, "pca", RESULTS_FILE)


@use_default_tensor_settings()
def compare(
    out: str | Path,
    data: str | Path | Digits | None = None,
    *,
    wandb: bool = True,
    overwrite: bool = False,
    **settings: Any,
) -> Report:
    """Train a family of autoencoders on images and compare them, as `sae mnist` does.

    Args:
        out: The directory for the report, figures and weights.
        data: A directory of MNIST's four IDX files, or a `Digits`. Default: download MNIST from the hub.
        wandb: Whether to log to wandb. Default: True.
        overwrite: Whether to replace an earlier comparison in `out`. Default: False.
        **settings: The command's other options: `variants` (default: all), `latents` (32), `epochs` (4 to 20, by
            variant), `corruptions` (all), `l0` (32), `width` (1024), `seed` (0) and `device` (CUDA if available).

    Returns:
        The results, which print as a table.

    Raises:
        InputError: If a setting or the data is invalid, or `out` holds files that may not be replaced.
    """
    output_directory = Path(out).expanduser()
    config = MnistConfig(**settings)
    # Both checks precede the download, so that they fail early.
    select_device(config.device)
    _find_replaceable_outputs(output_directory, config, overwrite)
    digits = data if isinstance(data, Digits) else Digits.load(data)
    with lock_directory(output_directory):
        for path in _find_replaceable_outputs(output_directory, config, overwrite):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != RESULTS_FILE:
                path.unlink(missing_ok=True)
        # The header is written first, so that --overwrite also recognizes an interrupted comparison.
        header = {"version": FORMAT_VERSION, "config": asdict(config)}
        write_json(output_directory / RESULTS_FILE, header | {"variants": {}})
        with tracked(output_directory, wandb, asdict(config)) as tracker:
            models, results = _train_and_evaluate(digits, config, output_directory, tracker)
            report = Report(header | results)
            write_json(output_directory / RESULTS_FILE, report.results)
            plotter = FigurePlotter(models, results["variants"], digits, config)
            _publish_report(report, plotter, output_directory, tracker)
    return report


def _find_replaceable_outputs(output_directory: Path, config: MnistConfig, overwrite: bool) -> list[Path]:
    """The outputs of an earlier comparison. Raises `InputError` if the new one would replace any other file."""
    earlier_names: list[str] = []
    try:
        results = read_json(output_directory / RESULTS_FILE)
        trained_variants = [name for name in get_args(Variant) if name in results["config"]["variants"]]
        if results.keys() >= {"version", "variants"}:
            earlier_names = [*COMMON_OUTPUTS, *trained_variants]
    except (OSError, InputError, KeyError, TypeError):
        pass  # the file is absent, or another program's
    for name in (*COMMON_OUTPUTS, *config.variants):
        path = output_directory / name
        if path.exists() and name not in earlier_names:
            raise InputError(f"{path} exists, and `sae mnist` did not write it; choose another --out")
    if earlier_names and not overwrite:
        raise InputError(f"{output_directory} holds an earlier comparison; choose another --out, or pass --overwrite")
    return [output_directory / name for name in earlier_names]


def _train_and_evaluate(
    digits: Digits, config: MnistConfig, output_directory: Path, tracker: Tracker
) -> tuple[dict[str, ImageModel], dict[str, Any]]:
    principal_axes = compute_principal_axes(digits.train)
    models: dict[str, ImageModel] = {}
    variant_metrics = {}
    for name in "pca", *config.variants:
        variant_directory = output_directory / name
        training_metrics = {}
        if name == "pca":
            models[name] = create_pca_model(digits.train, principal_axes, config.latents)
        elif name == "sparse":
            models[name] = train_sparse_autoencoder(digits.train, config, variant_directory)
            for record in RunDirectory(variant_directory).read_metrics_log():
                metrics = {f"sparse/{key}": record[key] for key in ("loss", "l0", "explained_variance")}
                tracker.log(metrics, record["step"])
        else:
            models[name], training_metrics["loss"] = train_autoencoder(name, digits.train, config, tracker.log)
        models[name].save(variant_directory)
        variant_metrics[name] = evaluate_variant(name, models[name], digits, principal_axes, config) | training_metrics
    log_message("classifying the raw pixels")
    accuracies = measure_accuracies(
        digits.train.flatten(1).numpy(), digits.test.flatten(1).numpy(), digits, config.seed
    )
    pixel_metrics = {"latents": len(principal_axes), "accuracy": accuracies}
    return models, {"pixels": pixel_metrics, "variants": variant_metrics}


def _publish_report(report: Report, plotter: FigurePlotter, output_directory: Path, tracker: Tracker) -> None:
    figure_paths = {}
    for name, figure in plotter.plot_figures():
        figure_paths[name] = output_directory / FIGURES_DIRECTORY / f"{name}.png"
        with write_atomically(figure_paths[name]) as temporary_path:
            figure.savefig(temporary_path, dpi=100)
        tracker.log_image(name, figure_paths[name])
    report.write_page(output_directory / REPORT_FILE, figure_paths)
    table = report.format_table()
    tracker.log_table("comparison", table.columns.tolist(), table.to_numpy().tolist(), private=False)
    tracker.log({f"{name}/test_mse": metrics["test_mse"] for name, metrics in report.results["variants"].items()})
    log_message(f"the report is {output_directory / REPORT_FILE}")
