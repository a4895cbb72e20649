"""Conversion of another library's dictionary to a run, after checking that it fits its model."""

from dataclasses import asdict, replace
from pathlib import Path

from torch import nn

from sae import files
from sae.analysis.import_check import describe_origin, measure_fit, require_good_fit, sample_activations
from sae.dictionary.formats.detection import read_published_dictionary
from sae.dictionary.formats.names import is_sublayer_output
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.sources import find_weights_file
from sae.dictionary.origin import Origin, Site
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.model_loader import ModelLoader
from sae.models.language_model import LanguageModel
from sae.models.sites import has_post_sublayer_norm
from sae.runs.directory import RunDirectory
from sae.side_effects import use_default_tensor_settings
from sae.text.source import TextInput


@use_default_tensor_settings()
def import_run(
    source: str | Path,
    out: str | Path,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    context: int | None = None,
    prepend_bos: bool | None = None,
    center: bool | None = None,
    scale: float | None = None,
    data: TextInput = "self",
    tokens: int = 2048,
    force: bool = False,
    device: str | None = None,
) -> SAE:
    """Convert a SAELens, sparsify, Gemma Scope, dictionary_learning or OpenAI dictionary to a run.

    The arguments from `model` to `scale` default to what the dictionary's files specify, and override it.

    Args:
        source: A file, a directory, or `OWNER/REPOSITORY[@REVISION]/PATH` on the Hugging Face hub.
        out: The run directory to write. It must be new or empty.
        model: The language model's hub id or directory.
        layer: The block index, counted from 0. With site `resid`, -1 is the input of block 0.
        site: `resid`, `mlp`, `attn` or `transcoder`.
        context: Tokens per sequence in training; 128 if the files do not specify it.
        prepend_bos: Whether training sequences started with a BOS token; the model's own convention if the files
            do not specify it.
        center: Whether each token's mean was subtracted from the training activations.
        scale: The factor on the training activations, if the weights do not include it.
        data: Text for the fit check. The default, `self`, is text sampled from the model, which an encoder
            cannot do.
        tokens: The number of tokens for the fit check. Default 2048.
        force: Write the run even if the dictionary fails the fit check. Default False.
        device: The device for the fit check. Default: CUDA when it is available, else the CPU.

    Returns:
        The dictionary, on the CPU. Its `origin` records the model's revision and fingerprint, and its
        `metadata["import"]` has the source, the format and the measured fit.

    Raises:
        InputError: The files are unsupported or omit a required setting, `out` is in use, or the fit check fails;
            or the source is a run whose model's weights have changed, and `model` is not given.
    """
    output_directory = Path(out).expanduser()
    require_positive(context=context, scale=scale, tokens=tokens)
    _require_unused_directory(output_directory)
    published = read_published_dictionary(find_weights_file(source))
    origin = _determine_origin(published, model, layer, site, context, prepend_bos)
    published = replace(
        published, center=published.center if center is None else center, scale=scale or published.scale
    )
    published.require_convertible()  # before the model is loaded
    files.require_disk_space(output_directory, published.weights.encoder.nbytes + published.weights.decoder.nbytes)

    model_loader = ModelLoader(model or None, device, "auto", None)
    language_model = model_loader.load_model(origin)
    model_loader.require_recorded_weights(origin, Path(source))
    origin = language_model.resolve_origin(replace(origin, context=min(origin.context, language_model.max_positions)))
    _require_matching_site(published, language_model, origin, is_site_explicit=site is not None)
    # TransformerLens centers the residual stream only in models with LayerNorm, whose output that does not change.
    if center is None and not any(isinstance(module, nn.LayerNorm) for module in language_model.blocks[0].modules()):
        published.center = False

    def create_dictionary(is_centered: bool) -> SAE:
        weights = replace(published, center=is_centered).convert_to_raw_units(origin)
        return SAE.from_weights(weights).to(language_model.device)

    include_neighbors = not force and origin.layer != published.layer
    batches_by_layer = sample_activations(language_model, origin, data, tokens, include_neighbors)
    batches = batches_by_layer[origin.layer]
    if published.center is None:
        raise InputError(
            "the files do not specify whether each token's mean was subtracted from the activations, as older "
            f"TransformerLens did by default: pass --center yes ({measure_fit(create_dictionary(True), batches)}) "
            f"or --center no ({measure_fit(create_dictionary(False), batches)})"
        )
    sae = create_dictionary(published.center)
    fit = measure_fit(sae, batches)
    if not force:
        require_good_fit(sae, origin, fit, batches_by_layer)
    sae.metadata = sae.metadata | {"import": {"source": str(source), "format": published.format, **asdict(fit)}}

    run_directory = RunDirectory(output_directory)
    with run_directory.lock():
        _require_unused_directory(output_directory)
        run_directory.write_dictionary(sae)
    return sae.cpu()


def _determine_origin(
    published: PublishedDictionary,
    model: str | None,
    layer: int | None,
    site: Site | None,
    context: int | None,
    prepend_bos: bool | None,
) -> Origin:
    """The origin that the files specify, overridden by the arguments that are not None."""
    if published.input_hook and published.site is None and (layer is None or site is None):
        raise InputError(
            f"the dictionary reads {published.input_hook}, which is not a site that sparsescope supports: those are a "
            "block's output, its MLP's or attention's output, and its MLP's input (if it is one of them, pass --layer "
            "and --site)"
        )
    is_transcoder = published.target_hook is not None
    model = model or published.model or None
    layer = published.layer if layer is None else layer
    site = site or published.site or ("transcoder" if is_transcoder else None)
    if model is None or layer is None or site is None:
        options = {"--model": model, "--layer": layer, "--site": site}
        missing_flags = " and ".join(flag for flag, value in options.items() if value is None)
        raise InputError(f"the {published.format} files do not specify the dictionary's origin: pass {missing_flags}")
    if is_transcoder and site != "transcoder":
        raise InputError(f"the dictionary is a transcoder, so its site cannot be {site}")
    if site == "transcoder" and (published.weights.subtract_b_dec or published.weights.normalize != "none"):
        raise InputError("the dictionary is an autoencoder, so its site cannot be transcoder")
    return Origin(
        str(model),
        layer,
        site,
        context or published.context or Origin.context,
        published.prepend_bos if prepend_bos is None else prepend_bos,
        published.revision,
        published.model_fingerprint,
    )


def _require_matching_site(
    published: PublishedDictionary, model: LanguageModel, origin: Origin, is_site_explicit: bool
) -> None:
    """Raise `InputError` if the site has another size than the dictionary, or follows a norm that its hook precedes."""
    weights = published.weights
    if weights.d_in != model.hidden_size or weights.d_out != model.hidden_size:
        raise InputError(
            f"the dictionary maps size {weights.d_in} to {weights.d_out}, "
            f"but {describe_origin(origin)} has size {model.hidden_size}"
        )
    uses_sublayer_output = any(
        is_sublayer_output(hook) for hook in (published.input_hook, published.target_hook) if hook
    )
    if uses_sublayer_output and not is_site_explicit and has_post_sublayer_norm(model.blocks[origin.layer]):
        raise InputError(
            f"the dictionary was trained on {published.input_hook} before its norm, "
            f"but {describe_origin(origin)} comes after it"
        )


def _require_unused_directory(output_directory: Path) -> None:
    if not files.is_unused_directory(output_directory):
        raise InputError(f"{output_directory} already exists and is not an empty directory; choose another --out")
