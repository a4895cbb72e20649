"""`sae steer`"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sae import flags
from sae.cli import shell
from sae.errors import InputError
from sae.escaping import escape_control_characters
from sae.progress import log_message

if TYPE_CHECKING:
    from sae.scope import Scope

Assignments = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="ID=VALUE ...")]
SHOWN_FEATURE_COUNT = 10  # at each end of an attribution
GENERATION_OPTIONS = ("chat", "max_new_tokens", "seed", "temperature", "top_k", "top_p", "repetition_penalty")
OPTIONS_BY_MODE = {"sweep": ("strengths", "examples", "keywords", "out"), "attribute": ("versus",)}


@dataclass(frozen=True)
class Options:
    """Print text with and without features clamped, sweep a feature's strength, or rank the features behind a token."""

    run: tyro.conf.Positional[Path]
    """The run directory."""
    prompt: Annotated[list[str], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="TEXT")]
    """The text to continue. Repeat the flag for several."""
    clamp: Assignments = field(default_factory=list)
    """Hold features at values: 123=8.5, 123=4x (times its maximum), or 123=0 to ablate."""
    add: Assignments = field(default_factory=list)
    """Add to features instead."""
    sweep: int | None = None
    """Try this feature at a range of strengths, with controls, and report the strongest that stays fluent."""
    strengths: shell.Texts = field(default_factory=list)
    """For --sweep: the values to try, such as 20 40 2x. By default they are searched for."""
    examples: shell.Texts = field(default_factory=list)
    """For --sweep: texts about the concept, which add the difference-of-means control."""
    keywords: shell.Texts = field(default_factory=list)
    """For --sweep: words that show the concept, which add a column."""
    out: Path | None = None
    """For --sweep: where to save it. By default a new directory under RUN/sweeps."""
    wandb: flags.Wandb = None
    upload_text: flags.UploadText = None
    attribute: str | None = None
    """Rank the prompt's active features by their effect on this next token's logit, minus the mean logit."""
    versus: str | None = None
    """For --attribute: subtract this token's logit instead of the mean."""
    chat: bool = False
    """Send the prompt as the user's message, through the model's chat template."""
    max_new_tokens: int = 40
    """The most tokens to generate per text."""
    seed: int = 0
    """For the sampling. The baseline and the steered text use the same one."""
    temperature: float | None = None
    """0 is greedy. This and the next three default to the model's own settings."""
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    model: flags.MovedModel = None
    device: flags.Device = None
    precision: flags.Precision = "auto"
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "steer", args)
    _validate_options(options)
    clamp = _parse_assignments(options.clamp)
    add = _parse_assignments(options.add)

    from sae.dashboards.privacy import resolve_choices
    from sae.scope import Scope

    scope = Scope.load(options.run, options.model, options.device, options.precision)
    resolve_choices(scope.run, options.wandb, options.upload_text)  # the run remembers them, whatever is logged now
    settings = {name: getattr(options, name) for name in GENERATION_OPTIONS if getattr(options, name) is not None}
    if options.sweep is not None:
        _print_sweep(scope, options.sweep, options, settings)
    elif options.attribute is not None:
        _print_attributions(scope, options.attribute, options)
    else:
        _print_comparison(scope, clamp, add, options, settings)


def _print_comparison(
    scope: "Scope", clamp: dict[int, str], add: dict[int, str], options: Options, settings: dict[str, Any]
) -> None:
    steered_texts = scope.generate(options.prompt, clamp, add, **settings)
    baseline_texts = scope.generate(options.prompt, **settings)
    if options.json:
        shell.print_result({"prompt": options.prompt, "baseline": baseline_texts, "steered": steered_texts}, True)
        return
    columns = [Column(header, ratio=1, overflow="fold") for header in ("baseline", "steered")]
    table = Table(*columns, show_lines=True, expand=True)
    for prompt, *texts in zip(options.prompt, baseline_texts, steered_texts, strict=True):
        prefix = escape_control_characters(prompt, keep="\n") + ("\n" if options.chat else "")
        table.add_row(*(Text.assemble((prefix, "bold"), escape_control_characters(text, keep="\n")) for text in texts))
    Console().print(table)


def _print_sweep(scope: "Scope", feature_id: int, options: Options, settings: dict[str, Any]) -> None:
    from sae.dashboards.steering import log_sweep

    sweep = scope.sweep(
        feature_id,
        options.prompt,
        shell.flatten_groups(options.strengths) or None,
        examples=shell.flatten_groups(options.examples),
        keywords=shell.flatten_groups(options.keywords),
        out=options.out,
        **settings,
    )
    if options.json:
        result = {"feature": sweep.feature, "best": sweep.best, "table": sweep.table, "out": sweep.directory}
        shell.print_result(result, True)
    else:
        print(sweep)
    log_message(f"the table, texts and plot are in {sweep.directory}")
    log_sweep(sweep, options.wandb, options.upload_text, scope.run)


def _print_attributions(scope: "Scope", target_token: str, options: Options) -> None:
    attributions = scope.attribute(options.prompt[0], target_token, options.versus, options.chat)
    if options.json:
        shell.print_result({"features": [asdict(attribution) for attribution in attributions]}, True)
        return
    lines = [
        f"{attribution.id:>7} {attribution.effect:>+8.3f} {attribution.activation:>11.2f}  "
        f"{attribution.position} '{escape_control_characters(attribution.token)}'"
        for attribution in attributions
    ]
    hidden_count = len(lines) - 2 * SHOWN_FEATURE_COUNT
    if hidden_count > 0:
        lines[SHOWN_FEATURE_COUNT:-SHOWN_FEATURE_COUNT] = [f"    ... {hidden_count} more, which --json lists"]
    header = "feature   effect  activation  at" if attributions else "no feature is active on this prompt"
    print(header, *lines, sep="\n")


def _validate_options(options: Options) -> None:
    if not options.prompt:
        raise InputError("give a --prompt")
    requested_modes = [bool(options.clamp or options.add), options.sweep is not None, options.attribute is not None]
    if sum(requested_modes) != 1:
        raise InputError("give one of --clamp ID=VALUE (or --add), --sweep ID and --attribute TOKEN")
    for mode, names in OPTIONS_BY_MODE.items():
        for name in names:
            if getattr(options, name) and getattr(options, mode) is None:
                raise InputError(f"--{name} requires --{mode}")
    if options.attribute is not None and len(options.prompt) > 1:
        raise InputError("--attribute takes one --prompt")


def _parse_assignments(groups: Assignments) -> dict[int, str]:
    """The ID=VALUE arguments of a flag, by feature id."""
    if [] in groups:
        raise InputError("expected ID=VALUE after --clamp or --add")
    values: dict[int, str] = {}
    for assignment in shell.flatten_groups(groups):
        feature_id, _, value = (part.strip() for part in assignment.partition("="))
        if not feature_id.removeprefix("-").isdecimal() or not value:
            raise InputError(f"expected ID=VALUE, such as 123=8.5 or 123=4x, got {assignment!r}")
        if int(feature_id) in values:
            raise InputError(f"feature {feature_id} is given twice")
        values[int(feature_id)] = value
    return values
