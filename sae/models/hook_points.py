"""The address of an activation inside a language model."""

import operator
from dataclasses import dataclass
from typing import get_args

from sae.dictionary.origin import Origin, Site
from sae.errors import InputError


@dataclass(frozen=True, order=True)
class HookPoint:
    """A site in one block of a language model. It is hashable, and sorts by layer and then by site name.

    Attributes:
        layer: The block's index, from 0. With the site `resid`, -1 is the input of block 0.
        site: `resid` (the default) is the block's output. `mlp` and `attn` are what those sublayers add to the
            residual stream. `transcoder` is the MLP's input together with its output.
    """

    layer: int
    site: Site = "resid"

    def __post_init__(self) -> None:
        if self.site not in get_args(Site):
            raise InputError(f"site must be one of {', '.join(get_args(Site))}; got {self.site!r}")
        try:
            object.__setattr__(self, "layer", operator.index(self.layer))  # JSON cannot store numpy's integers
        except TypeError:
            raise InputError(f"layer must be an integer, got {self.layer!r}") from None

    @classmethod
    def from_origin(cls, origin: Origin | None) -> "HookPoint":
        """Get the hook point that a dictionary was trained on.

        Args:
            origin: The dictionary's `origin`.

        Raises:
            InputError: If `origin` is None.
        """
        if origin is None:
            raise InputError("the dictionary names no language model; set one with `sae import RUN --model ...`")
        return cls(origin.layer, origin.site)

    @property
    def name(self) -> str:
        """The site and the layer, as in `resid-5`."""
        return f"{self.site}-{self.layer}"


def require_layer_in_range(hook_point: HookPoint, layer_count: int, model_name: str) -> None:
    first_layer = -1 if hook_point.site == "resid" else 0
    if not first_layer <= hook_point.layer < layer_count:
        raise InputError(f"layer {hook_point.layer} is out of range: {model_name} has layers 0 to {layer_count - 1}")
