"""`sae harvest`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import arg

from sae import flags
from sae.cli import shell
from sae.dictionary.origin import Origin
from sae.text.source import TextSource

if TYPE_CHECKING:
    from sae.harvest.store import Store


@dataclass(frozen=True)
class Options:
    """Store a language model's activations. Repeat the command to resume after an interruption."""

    model: str
    """A hub id or a directory."""
    layer: flags.Layers
    """The block index, counted from 0; or several, or `all`. With site `resid`, -1 is the input of block 0."""
    text: TextSource
    out: Path
    """The store's directory. With several layers or sites, the parent of one store for each."""
    site: flags.Sites = Origin.site
    """The block's output, what its MLP or attention adds to the stream, or its MLP's input and output."""
    context: int = Origin.context
    """Tokens per sequence, the first position included."""
    tokens: Annotated[float, arg(metavar="INT")] = 1_000_000
    """Rows to store, such as 1e6, sampled from all of the text."""
    device: flags.Device = None
    precision: flags.Precision = "auto"
    json: flags.Json = False


def main(args: list[str]) -> None:
    options = shell.parse_options(Options, "harvest", args)

    from sae.harvest.hook_point_lists import expand_hook_points
    from sae.harvest.store import harvest

    hook_points = expand_hook_points(options.layer, options.site, options.model)
    origins = [Origin(options.model, point.layer, point.site, options.context) for point in hook_points]
    arguments = (options.text, options.out, options.tokens, options.device, options.precision)
    if isinstance(options.layer, int) and isinstance(options.site, str):
        shell.print_result(_summarize_store(harvest(origins[0], *arguments)), options.json)
        return
    summaries = [_summarize_store(store) for store in harvest(origins, *arguments)]
    if options.json:
        shell.print_result({"stores": summaries}, as_json=True)
    else:
        names = ", ".join(point.name for point in hook_points)
        byte_count = sum(summary["bytes"] for summary in summaries)
        shell.print_result(summaries[0] | {"store": f"{options.out}: {names}", "bytes": byte_count}, as_json=False)


def _summarize_store(store: "Store") -> dict[str, Any]:
    byte_count = sum(shard.path.stat().st_size for shard in store.shards)
    return {"store": store.path, "tokens": store.rows, "d": store.d, "bytes": byte_count}
