"""`sae import`"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from sae import flags
from sae.cli import shell


@dataclass(frozen=True)
class Options:
    """Convert a SAELens, sparsify, Gemma Scope, dictionary_learning or OpenAI dictionary to a run.

    The options from --model to --scale default to what its files specify, and override it.
    """

    source: tyro.conf.Positional[Annotated[str, tyro.conf.arg(metavar="SOURCE")]]
    """A file, a directory, or OWNER/REPOSITORY/PATH on the Hugging Face hub."""
    out: Path
    """The run directory to write. It must be new or empty."""
    model: str | None = None
    """The language model: a hub id or a directory."""
    layer: int | None = None
    """The block index, counted from 0. With resid, -1 is the input of block 0."""
    site: Literal["resid", "mlp", "attn", "transcoder"] | None = None
    """The block's output, what its MLP or attention adds, or its MLP's input mapped to its output."""
    context: int | None = None
    """Tokens per sequence in training."""
    prepend_bos: Literal["yes", "no"] | None = None
    """Whether training sequences started with a BOS token."""
    center: Literal["yes", "no"] | None = None
    """Whether each token's mean was subtracted in training (TransformerLens's center_writing_weights)."""
    scale: float | None = None
    """The factor on the activations in training, if the weights do not include it."""
    data: str = "self"
    """Text for the fit check: a file, a directory or a hub dataset. "self" is sampled from a causal model."""
    tokens: int = 2048
    """The number of tokens for the fit check."""
    force: bool = False
    """Write the run even if the dictionary fails the fit check."""
    device: flags.Device = None
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "import", args)
    from sae.importing import import_run

    arguments = asdict(options)
    for name in ("prepend_bos", "center"):
        arguments[name] = None if arguments[name] is None else arguments[name] == "yes"
    as_json = arguments.pop("json")
    sae = import_run(**arguments)
    assert sae.origin is not None
    origin = {name: getattr(sae.origin, name) for name in ("model", "layer", "site", "context", "prepend_bos")}
    result = {"run": str(options.out), **origin, "width": sae.width, **sae.metadata["import"]}
    shell.print_result(result, as_json)
