"""`sae mnist`"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from sae import flags
from sae.cli import shell
from sae.mnist.config import MnistConfig


@dataclass(frozen=True)
class Options:
    """Train a family of autoencoders on MNIST, compare them in one table, and plot what each learned."""

    out: Path
    """The directory for the report, figures and weights."""
    data: Path | None = None
    """A directory of MNIST's four IDX files, gzipped or not. Default: download MNIST from the hub."""
    config: MnistConfig = field(default_factory=MnistConfig)
    overwrite: bool = False
    """Replace an earlier comparison in --out."""
    wandb: bool = True
    """Log to wandb: online when a key is set, otherwise offline in the output directory."""
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "mnist", args)

    from sae.mnist.family import compare

    settings = asdict(options.config)
    report = compare(options.out, options.data, wandb=options.wandb, overwrite=options.overwrite, **settings)
    if options.json:
        shell.print_result(report.results, as_json=True)
    else:
        print(report)
