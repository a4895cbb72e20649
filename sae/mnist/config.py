"""The settings of a comparison. Importable without torch, so that `sae mnist --help` is quick."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from sae.errors import InputError, require_positive
from sae.training.config import TrainConfig

Variant = Literal["basic", "basic_2d", "denoising", "denoising_conv", "dropout", "sparse", "vae", "vae_2d"]
Corruption = Literal["gaussian", "dropout", "squares"]
MAX_LATENTS = 512
MAX_WIDTH = 16384


@dataclass(frozen=True)
class MnistConfig:
    variants: tuple[Variant, ...] = get_args(Variant)
    """The variants to train. PCA always runs, and `dropout` implies `basic`."""
    latents: int = 32
    """The latent count of PCA, `basic`, `dropout` and `vae`. The denoisers have four times as many."""
    epochs: int | None = None
    """Passes over the training images. Default: 4 to 20, by variant."""
    corruptions: tuple[Corruption, ...] = get_args(Corruption)
    """The corruptions that the denoisers are trained on."""
    l0: float = 32
    """For `sparse`: the mean number of active latents per image."""
    width: int = 1024
    """For `sparse`: the number of latents in the dictionary."""
    seed: int = 0
    """Seeds the weights, the order of the images, the corruptions and the samples."""
    device: str | None = None
    """Default: CUDA when it is available, else the CPU."""

    def __post_init__(self) -> None:
        variants = _normalize_choices("variants", self.variants, get_args(Variant))
        if "dropout" in variants:
            variants = _normalize_choices("variants", (*variants, "basic"), get_args(Variant))
        corruptions = _normalize_choices("corruptions", self.corruptions, get_args(Corruption))
        object.__setattr__(self, "variants", variants)
        object.__setattr__(self, "corruptions", corruptions)
        require_positive(latents=self.latents, epochs=self.epochs)
        for name, limit in ("latents", MAX_LATENTS), ("width", MAX_WIDTH):
            if getattr(self, name) > limit:
                raise InputError(f"{name} must be at most {limit}, got {getattr(self, name)}")
        TrainConfig(l0=self.l0, width=self.width, seed=self.seed)  # validates `sparse` before any variant trains


def _normalize_choices(name: str, value: str | Iterable[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    """`value` as a non-empty tuple without duplicates, in the order of `choices`."""
    selected = {value} if isinstance(value, str) else set(value)
    if not selected or not selected <= set(choices):
        raise InputError(f"{name} must be one or more of {', '.join(choices)}, got {value!r}")
    return tuple(choice for choice in choices if choice in selected)
