"""`sae eval`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from sae import flags
from sae.cli import shell
from sae.errors import InputError
from sae.progress import log_message
from sae.runs.suite_layout import is_suite_directory
from sae.text.source import TextSource

PRINTED_SEQUENCE_COUNT = 3
PRINTED_SEQUENCE_CHARACTERS = 80
SUITE_COLUMNS = ("run", "l0", "explained_variance", "delta_ce", "ce_recovered", "dead_fraction", "tokens", "held_out")


@dataclass(frozen=True)
class Options:
    """Measure a dictionary on the data that its training held out, or on --data, and write RUN/eval.json."""

    run: Positional[Path]
    """The directory of a run, or of a suite, whose runs share each pass of the model."""
    data: Annotated[str | None, arg(help=f"{flags.DATA_HELP} Default: the run's held-out data.")] = None
    split: flags.Split = "validation"
    data_config: flags.DataConfig = None
    column: flags.Column = None
    tokens: int | None = None
    """Tokens to measure on, sampled from all of the text. Default: 100,000, or without --data as many as training's."""
    overwrite: Annotated[bool, FlagCreatePairsOff] = False
    """Write eval.json even if it has an evaluation of more tokens, or if --model has other weights than the run's."""
    model: flags.MovedModel = None
    device: flags.Device = None
    precision: flags.Precision = "auto"
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "eval", args)
    source = _create_text_source(options)
    if is_suite_directory(options.run):
        _evaluate_suite(options, source)
    else:
        _evaluate_run(options, source)


def _evaluate_suite(options: Options, source: TextSource | None) -> None:
    from sae.run_analysis import report_quality_problems
    from sae.suite import Suite

    suite = Suite.load(options.run, options.model, options.device, options.precision)
    results = []
    for name, result in suite.evaluate(source, options.tokens, options.overwrite).items():
        problems = report_quality_problems(result, suite[name].sae, name)
        details = {"problems": problems, "worst_sequences": result.worst_sequences}
        results.append({"run": str(options.run / name)} | result | details)
    shell.print_results(results, options.json, SUITE_COLUMNS)


def _evaluate_run(options: Options, source: TextSource | None) -> None:
    from sae.run_analysis import report_quality_problems
    from sae.scope import Scope

    scope = Scope.load(options.run, options.model, options.device, options.precision)
    result = scope.evaluate(source, options.tokens, options.overwrite)
    problems = report_quality_problems(result, scope.sae)
    if options.json:
        shell.print_result(result | {"problems": problems, "worst_sequences": result.worst_sequences}, as_json=True)
        return
    shell.print_result(result, as_json=False)
    for sequence in result.worst_sequences[:PRINTED_SEQUENCE_COUNT]:
        text = sequence["text"][:PRINTED_SEQUENCE_CHARACTERS]
        log_message(f"among the worst sequences: delta_ce {sequence['delta_ce']:.3g} on {text!r}")


def _create_text_source(options: Options) -> TextSource | None:
    if options.data is not None:
        return TextSource(options.data, options.split, options.data_config, options.column)
    for name in ("split", "data_config", "column"):
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"--{name.replace('_', '-')} needs --data")
    return None
