"""The flags that several commands share, each described once."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args

from tyro.conf import DisallowNone, FlagCreatePairsOff, arg
from tyro.constructors import PrimitiveConstructorSpec

from sae.dictionary.origin import Site

DATA_HELP = (
    "A file or directory (text, JSON Lines, CSV, Parquet), a hub dataset, or `self` for text that the model writes."
)


def create_list_spec(metavar: str, parse_words: Callable[[list[str]], Any]) -> PrimitiveConstructorSpec:
    """A flag that takes one or more values. `parse_words` gives a list, of which a single item is unwrapped."""

    def parse_flag(words: list[str]) -> Any:
        if not words:
            raise ValueError("expected at least one value")
        values = parse_words(words)
        return values[0] if len(values) == 1 else values

    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=metavar,
        instance_from_str=parse_flag,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [*map(str, value)] if isinstance(value, list | tuple) else [str(value)],
    )


def _parse_layers(words: list[str]) -> list:
    try:
        return words if words == ["all"] else [int(word) for word in words]
    except ValueError:
        raise ValueError(f"expected integers or 'all', got {' '.join(words)!r}") from None


def _parse_sites(words: list[str]) -> list:
    for word in words:
        if word not in get_args(Site):
            raise ValueError(f"invalid choice {word!r} (choose from {', '.join(get_args(Site))})")
    return words


Layers = Annotated[int | Sequence[int] | Literal["all"], create_list_spec("{all}|{INT ...}", _parse_layers)]
# One constructor for the whole union, since tyro hides the cause of an error in one of a union's members.
OptionalLayers = Annotated[
    int | Sequence[int] | Literal["all"] | None,
    create_list_spec("{all}|{INT ...}", lambda words: [None] if words == ["None"] else _parse_layers(words)),
]
Sites = Annotated[Site | Sequence[Site], create_list_spec("{resid,mlp,attn,transcoder} ...", _parse_sites)]
Data = Annotated[str, arg(help=DATA_HELP)]
Split = Annotated[
    str, arg(help="The split of a hub dataset, or of a directory that has splits. With `self`, each is different text.")
]
DataConfig = Annotated[str | None, arg(name="data-config", help="The configuration of a hub dataset.")]
Column = Annotated[str | None, arg(help="The column that holds the text, if it is not `text`.")]
MovedModel = Annotated[str | None, arg(help="A hub id or directory to use in place of the model that the run names.")]
Device = Annotated[str | None, arg(help="By default CUDA or MPS when it is available, else the CPU.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"], arg(help="For the model's products; auto is the fastest accurate one.")
]
Wandb = Annotated[
    bool | None,
    DisallowNone,
    arg(help="Log to wandb: online with a login, else offline. Default: the run's last choice, initially yes."),
]
UploadText = Annotated[
    bool | None,
    DisallowNone,
    arg(help="Let corpus text, prompts and paths go to wandb online. Default: the run's last choice, initially no."),
]
Json = Annotated[bool, FlagCreatePairsOff, arg(help="Print the result as one JSON object.")]
Pooling = Literal["mean", "max"]
