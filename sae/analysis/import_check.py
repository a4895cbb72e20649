"""The fit check of an import: whether a dictionary reconstructs the activations that it is said to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from sae.analysis.metrics import measure
from sae.dictionary.origin import Origin
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.harvest.rows import require_finite_activations
from sae.harvest.sequences import iterate_token_batches
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.text.corpus import Corpus
from sae.text.source import TextInput

MIN_EXPLAINED_VARIANCE = 0.3  # well below that of a working dictionary, even a transcoder
NEIGHBOR_ERROR_RATIO = 0.9  # a neighboring layer below this fraction of the unexplained variance is the more likely one
MAX_CONTEXT = 48  # the default token count then spans many sequences, which the model can sample in one batch


@dataclass(frozen=True)
class FitMetrics:
    l0: float
    explained_variance: float
    tokens: int

    def __str__(self) -> str:
        return f"explained variance {self.explained_variance:.4f}, L0 {self.l0:.1f}"


def describe_origin(origin: Origin) -> str:
    return f"the {origin.site} site of block {origin.layer} of {origin.model}"


def sample_activations(
    model: LanguageModel, origin: Origin, data: TextInput, token_count: int, include_neighbors: bool
) -> dict[int, list[Tensor]]:
    """Batches of rows by layer, for the same tokens: at `origin`, and optionally at the adjacent residual layers."""
    corpus = Corpus(data)
    if corpus.is_generated and not model.is_causal:
        raise InputError(f"{model.name} is an encoder, so it cannot generate text for the fit check: pass --data")
    layers = [origin.layer]
    if include_neighbors and origin.site == "resid":
        layers += [layer for layer in (origin.layer - 1, origin.layer + 1) if -1 <= layer < model.layer_count]
    hook_points = [HookPoint(layer, origin.site) for layer in layers]
    batches_by_layer: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    short_origin = replace(origin, context=min(origin.context, MAX_CONTEXT))
    for batch in iterate_token_batches(model, corpus, short_origin, token_count):
        content_mask = model.get_content_mask(batch)
        for hook_point, activations in model.capture_activations(batch, hook_points).items():
            rows = activations[content_mask]
            require_finite_activations(model, hook_point, rows)
            batches_by_layer[hook_point.layer].append(rows)
    return batches_by_layer


def measure_fit(sae: SAE, batches: Sequence[Tensor]) -> FitMetrics:
    metrics = measure(sae, batches)
    return FitMetrics(metrics["l0"], metrics["explained_variance"], sum(map(len, batches)))


def require_good_fit(sae: SAE, origin: Origin, fit: FitMetrics, batches_by_layer: Mapping[int, list[Tensor]]) -> None:
    """Raise `InputError` if `fit`, measured at `origin`, is poor, or is clearly better at another sampled layer."""
    if not fit.explained_variance >= MIN_EXPLAINED_VARIANCE:  # NaN fails too
        raise InputError(
            f"the dictionary does not fit {describe_origin(origin)} ({fit}): check --model, --layer and --site"
        )
    # The residual stream changes so slowly that a layer index that is off by one still passes the check above.
    for layer, batches in batches_by_layer.items():
        if layer == origin.layer:
            continue
        neighbor_fit = measure_fit(sae, batches)
        if 1 - neighbor_fit.explained_variance < NEIGHBOR_ERROR_RATIO * (1 - fit.explained_variance):
            raise InputError(
                f"the dictionary fits layer {layer} ({neighbor_fit}) better than layer {origin.layer} ({fit}); "
                "--layer N is the output of block N, counted from 0, and --force skips this check"
            )
