"""Where a dictionary's activations come from."""

from dataclasses import dataclass, field
from typing import Literal

Site = Literal["resid", "mlp", "attn", "transcoder"]


@dataclass(frozen=True)
class Origin:
    """The model, layer and site whose activations a dictionary reads.

    Attributes:
        model: A Hugging Face hub id or a directory.
        layer: The block index, counted from 0. With site `resid`, -1 is the input of block 0.
        site: `resid` (default) is the block's output. `mlp` and `attn` are what those sublayers add to the residual
            stream. `transcoder` maps the MLP's input to its output.
        context: Tokens per sequence, the first position included. Default 128.
        prepend_bos: Whether each sequence starts with a BOS token. The default, None, is the model's own convention.
        revision: The model's commit on the hub. Default None.
        model_fingerprint: A hash of the model's weights. Default None.
    """

    model: str
    layer: int
    site: Site = "resid"
    context: int = 128
    prepend_bos: bool | None = field(default=None, compare=False)
    revision: str | None = field(default=None, compare=False)
    model_fingerprint: str | None = field(default=None, compare=False)
