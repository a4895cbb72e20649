"""The hook points that one pass serves: from lists of layers and sites, or from a list of origins."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from sae.dictionary.origin import Origin, Site
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.loading import report_loading_errors, resolve_model_name


def expand_hook_points(
    layers: int | Sequence[int] | Literal["all"],
    sites: Site | Sequence[Site],
    model_name: str,
    revision: str | None = None,
) -> list[HookPoint]:
    """Each of `sites` in each of `layers`, by layer, in the given order. Only "all" reads the model's config."""
    if isinstance(layers, str):
        if layers != "all":
            raise InputError(f"layer must be an integer, a list of integers or 'all'; got {layers!r}")
        layers = range(_read_layer_count(model_name, revision))
    layer_list = list(layers) if isinstance(layers, Iterable) else [layers]
    site_list = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    hook_points = [HookPoint(layer, site) for layer in layer_list for site in site_list]
    _require_distinct(hook_points)
    return hook_points


def list_hook_points(origins: Sequence[Origin]) -> list[HookPoint]:
    """The hook point of each origin. Origins that one pass cannot serve raise `InputError`."""
    hook_points = [HookPoint.from_origin(origin) for origin in origins]
    _require_distinct(hook_points)
    for name in ("model", "revision", "context", "prepend_bos"):
        values = list(dict.fromkeys(getattr(origin, name) for origin in origins))
        if len(values) > 1:
            raise InputError(f"origins that share a pass must have the same {name}, got {values[0]} and {values[1]}")
    return hook_points


def resolve_origins(model: LanguageModel, origins: Sequence[Origin | None]) -> list[Origin]:
    """`model.resolve_origin` of each of `origins`. The weights are hashed once per context and BOS convention."""
    resolved_origins = []
    resolved_by_format: dict[tuple[int, bool | None], Origin] = {}
    for origin in origins:
        hook_point = HookPoint.from_origin(origin)
        model.require_hook_point(hook_point)
        assert origin is not None
        sequence_format = (origin.context, origin.prepend_bos)
        if sequence_format not in resolved_by_format:
            resolved_by_format[sequence_format] = model.resolve_origin(origin)
        resolved = resolved_by_format[sequence_format]
        resolved_origins.append(replace(resolved, layer=hook_point.layer, site=hook_point.site))
    return resolved_origins


def _require_distinct(hook_points: list[HookPoint]) -> None:
    if not hook_points:
        raise InputError("expected at least one layer and one site, got none")
    for index, hook_point in enumerate(hook_points):
        if hook_point in hook_points[:index]:
            raise InputError(f"layer {hook_point.layer} with site {hook_point.site} is given twice")


def _read_layer_count(model_name: str, revision: str | None) -> int:
    from transformers import AutoConfig

    name = resolve_model_name(model_name)
    with report_loading_errors(f"model {name}"):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return config.get_text_config().num_hidden_layers
