"""`sae probe`"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from sae import flags
from sae.analysis.labelled import Labelled
from sae.analysis.result_directory import lock_result_directory
from sae.cli import shell
from sae.errors import InputError
from sae.escaping import escape_control_characters
from sae.flags import Pooling
from sae.progress import log_message

if TYPE_CHECKING:
    from sae.analysis.classifier import TextClassifier
    from sae.scope import Scope


@dataclass(frozen=True)
class Options:
    """Classify labelled texts from their features, and compare with the same probes on raw activations."""

    run: tyro.conf.Positional[Path]
    """The run directory."""
    train: str | None = None
    """Labelled texts: a CSV, JSON Lines or Parquet file, a directory of them, or a hub dataset."""
    test: str | None = None
    """Labelled test texts, in the same forms. Without it, a fifth of each class is held out."""
    text_column: str = "text"
    """The column of texts."""
    label_column: str = "label"
    """The column of labels."""
    train_split: str = "train"
    """The split of --train, for a hub dataset or a directory."""
    test_split: str = "test"
    """The split of --test, for a hub dataset or a directory."""
    data_config: flags.DataConfig = None
    pooling: Pooling = "mean"
    """The reduction over a text's tokens."""
    classify: shell.Texts = field(default_factory=list)
    """New texts to classify with the fitted probe."""
    saved: Path | None = None
    """For --classify: the directory of a saved probe, instead of --train."""
    out: Path | None = None
    """The output directory. By default a new one under RUN/probes."""
    seed: int = 0
    """The seed of the test split, the cross-validation and the learning curves."""
    model: flags.MovedModel = None
    device: flags.Device = None
    precision: flags.Precision = "auto"
    wandb: flags.Wandb = None
    upload_text: flags.UploadText = None
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "probe", args)
    texts = shell.flatten_groups(options.classify)
    if options.train is not None and options.saved is None:
        _fit_probe(options, options.train, texts)
    elif options.train is None and options.saved is not None:
        _classify_with_saved_probe(options, options.saved, texts)
    else:
        raise InputError("give either --train with labelled texts, or --saved with the directory of a saved probe")


def _fit_probe(options: Options, train_source: str, texts: list[str]) -> None:
    train_data = _read_labelled(options, train_source, options.train_split)
    test_data = None if options.test is None else _read_labelled(options, options.test, options.test_split)

    from sae.analysis.probe_result import RESULT_FILES, write_probe_files
    from sae.dashboards.probing import log_probe

    scope = _load_scope(options)
    scope.sae  # noqa: B018 - refuses an invalid run before a directory is created in it
    with (
        nullcontext(options.out) if options.out else scope.run_directory.create_result_directory("probes") as path,
        lock_result_directory(path, RESULT_FILES) as output_directory,
    ):
        result = scope.probe(train_data, test=test_data, pooling=options.pooling, seed=options.seed)
        write_probe_files(result, output_directory)

    predictions = _predict_labels(result.classifier, texts)
    if options.json:
        report = result.to_dict() | {"out": output_directory}
        if predictions:
            report["predictions"] = predictions
        shell.print_result(report, as_json=True)
    else:
        print(result)
        if predictions:
            print(f"\n{_format_predictions(predictions)}")
    log_message(f"the results, the plot and the classifier are in {output_directory}")
    log_probe(result, output_directory, options.wandb, options.upload_text, scope.run)


def _classify_with_saved_probe(options: Options, probe_directory: Path, texts: list[str]) -> None:
    if not texts or options.test or options.out:
        raise InputError("--saved requires --classify TEXT, and excludes --test and --out")

    from sae.analysis.classifier import TextClassifier

    predictions = _predict_labels(TextClassifier.load(probe_directory, _load_scope(options)), texts)
    if options.json:
        shell.print_result({"predictions": predictions}, as_json=True)
    else:
        print(_format_predictions(predictions))


def _read_labelled(options: Options, source: str, split: str) -> Labelled:
    return Labelled.read(source, options.text_column, options.label_column, split, options.data_config)


def _load_scope(options: Options) -> "Scope":
    from sae.dashboards.privacy import resolve_choices
    from sae.scope import Scope

    scope = Scope.load(options.run, options.model, options.device, options.precision)
    resolve_choices(scope.run, options.wandb, options.upload_text)  # the run remembers them, whatever is logged now
    return scope


def _predict_labels(classifier: "TextClassifier", texts: list[str]) -> list[dict[str, Any]]:
    return [
        {"text": text, "label": classifier.classes[probabilities.argmax()], "probability": float(probabilities.max())}
        for text, probabilities in zip(texts, classifier.predict_proba(texts), strict=True)
    ]


def _format_predictions(predictions: list[dict[str, Any]]) -> str:
    lines = ["{label}  {probability:.3f}  {text}".format(**prediction) for prediction in predictions]
    return "\n".join(map(escape_control_characters, lines))
