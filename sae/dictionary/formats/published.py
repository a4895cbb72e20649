"""A dictionary as its files describe it, which may omit settings that are needed to use it."""

from dataclasses import dataclass, replace

from sae.dictionary.formats.names import parse_hook_point
from sae.dictionary.origin import Origin, Site
from sae.dictionary.weights import DictionaryWeights
from sae.errors import InputError


@dataclass
class PublishedDictionary:
    """None means that the files do not specify the value."""

    format: str
    weights: DictionaryWeights
    model: str | None = None
    input_hook: str | None = None
    """The files' name for the tensor that the dictionary reads."""
    layer: int | None = None
    site: Site | None = None
    target_hook: str | None = None
    """The files' name for the tensor that a transcoder predicts; "" if unnamed, and None for an autoencoder."""
    context: int | None = None
    prepend_bos: bool | None = None
    revision: str | None = None
    model_fingerprint: str | None = None
    center: bool | None = False
    """Whether each token's mean was subtracted from the training activations."""
    scale: float | None = 1.0
    """The factor on the training activations, if it is not yet folded into the weights."""

    def set_input_hook(self, hook: str | None) -> None:
        """Record the hook, and its layer and site if it is supported. `target_hook` must already be set."""
        if hook:
            self.input_hook = hook
            self.layer, self.site = parse_hook_point(hook, self.target_hook) or (None, None)

    def require_convertible(self) -> None:
        """Raise `InputError` if `scale` is unknown, or if it or `center` conflicts with the architecture."""
        normalize = self.weights.normalize
        if self.scale is None:
            raise InputError(
                "the dictionary was trained on scaled activations, and its files lack the factor: pass it to "
                "`sae import` as --scale (SAELens's pretrained_saes.yaml lists it as norm_scaling_factor)"
            )
        if (self.scale != 1 and normalize != "none") or (self.center and normalize == "constant_norm_rescale"):
            raise InputError(f"a dictionary with {normalize} cannot also be scaled or centered")
        if self.center and self.target_hook is not None:
            raise InputError("a transcoder that was trained on centered activations is not supported")

    def convert_to_raw_units(self, origin: Origin | None) -> DictionaryWeights:
        """The weights for raw activations, with `scale` and `center` applied."""
        self.require_convertible()
        weights = self.weights
        if self.scale is not None and self.scale != 1:
            weights = replace(
                weights,
                encoder=weights.encoder * self.scale,
                decoder=weights.decoder / self.scale,
                b_dec=weights.b_dec / self.scale,
            )
            weights.require_finite(f"with scale {self.scale}")
        if self.center and weights.normalize == "none":
            weights = replace(weights, normalize="center")
        return replace(weights, origin=origin)
