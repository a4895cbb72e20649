"""SAELens's directory format, which a run also uses: cfg.json and sae_weights.safetensors."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from sae import files
from sae.dictionary.formats.names import format_hook_names, resolve_model_alias
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import build_weights
from sae.dictionary.formats.validation import (
    DAMAGED_FILE_REMEDY,
    get_setting,
    read_config,
    read_optional_config,
    read_weights_file,
    require_known_names,
)
from sae.dictionary.origin import Origin, Site
from sae.dictionary.stored_identity import CONFIG_FILE, WEIGHTS_FILE, read_weights_header, remove_page_if_changed
from sae.dictionary.weights import DictionaryWeights
from sae.errors import InputError, require_positive
from sae.fingerprint import compute_fingerprint

FORMAT_VERSION = (
    2  # in version 1 every sequence started with a BOS, and the origin did not identify the model's weights
)
SCALER_FILE = "activation_scaler.json"
_EXTENSION_KEY = "sparsescope"  # our own block in the config's metadata
_REQUIRED_ORIGIN_FIELDS: dict[str, Any] = {"model": str, "layer": int, "site": get_args(Site), "context": int}
_OPTIONAL_ORIGIN_FIELDS: dict[str, Any] = {"prepend_bos": bool, "revision": str, "model_fingerprint": str}

_TRANSCODER_NAMES = {"standard": "transcoder", "topk": "topk_transcoder", "jumprelu": "jumprelu_transcoder"}
# Only training checkpoints have these names. They store the threshold that inference uses.
_BATCH_ARCHITECTURES = ("batchtopk", "matryoshka_batchtopk")
_INFERENCE_ARCHITECTURES = (
    {name: name for name in (*_TRANSCODER_NAMES, "gated")}
    | {transcoder_name: name for name, transcoder_name in _TRANSCODER_NAMES.items()}
    | dict.fromkeys(_BATCH_ARCHITECTURES, "jumprelu")
)
_PER_TOKEN_NORMALIZATIONS = ("layer_norm", "constant_norm_rescale")
_GLOBAL_SCALING = "expected_average_only_in"
_INFERENCE_SETTINGS = """architecture d_in d_sae d_out dtype device apply_b_dec_to_input normalize_activations
    reshape_activations metadata k rescale_acts_by_decoder_norm model_from_pretrained_kwargs"""
_TRAINING_SETTINGS = """decoder_init_norm l1_coefficient lp_norm l1_warm_up_steps use_sparse_activations
    aux_loss_coefficient topk_threshold_lr matryoshka_widths use_matryoshka_aux_loss l0_coefficient l0_warm_up_steps
    target_l0 pre_act_loss_coefficient jumprelu_init_threshold jumprelu_bandwidth jumprelu_sparsity_loss_mode
    jumprelu_tanh_scale jumprelu_ste_to_input"""

_CENTERED_MODEL = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
# Settings that some well-known releases omit from their cfg.json, by repository name.
_RELEASE_OVERRIDES: dict[str, dict[str, Any]] = {
    "GPT2-Small-SAEs-Reformatted": _CENTERED_MODEL,
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8": _CENTERED_MODEL,
    "gpt2-small-mlp-out-saes": _CENTERED_MODEL,
    "Mistral-7B-Residual-Stream-SAEs": {"normalize_activations": "constant_norm_rescale"},
}


def save_weights(weights: DictionaryWeights, directory: Path) -> None:
    """Save so that SAELens gives the same codes for raw activations. Other files in `directory` are kept."""
    directory = directory.expanduser()
    weights.require_finite("the dictionary cannot be saved")
    config = _create_config(weights)
    # Two files cannot be replaced atomically, so the weights embed their config, and a stamp detects a stale cfg.json.
    config["metadata"][_EXTENSION_KEY]["stamp"] = compute_fingerprint([json.dumps(config, default=str)])
    header = {CONFIG_FILE: json.dumps(config, default=str)}
    with remove_page_if_changed(directory):
        files.write_tensors(directory / WEIGHTS_FILE, _create_tensors(weights), header)
        files.write_json(directory / CONFIG_FILE, config)


def load_weights(directory: Path) -> DictionaryWeights:
    """Read a run or a SAELens directory. The result has an origin only if the files determine one."""
    published = read_saelens(directory.expanduser())
    if not published.model or published.layer is None or published.site is None or published.center is None:
        return published.convert_to_raw_units(None)
    origin = Origin(
        published.model,
        published.layer,
        published.site,
        published.context or Origin.context,
        published.prepend_bos,
        published.revision,
        published.model_fingerprint,
    )
    return published.convert_to_raw_units(origin)


def read_saelens(directory: Path) -> PublishedDictionary:
    path = directory / CONFIG_FILE
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory: pass a run, or create one with `sae train` or `sae import`")
    read_weights_header(directory)  # its errors name the remedy for a run
    tensors, header = read_weights_file(directory / WEIGHTS_FILE)
    config = _read_current_config(path, header)
    metadata = get_setting(path, config, "metadata", dict, {})
    if _EXTENSION_KEY not in metadata:
        absolute_path = str(directory.absolute())
        config |= next((overrides for name, overrides in _RELEASE_OVERRIDES.items() if name in absolute_path), {})
    # Before SAELens 6 the config was flat, and had every option of the trainer.
    flat_config = config | metadata
    extension = get_setting(path, flat_config, _EXTENSION_KEY, dict)
    if extension is not None:
        files.require_version(path, extension.get("version"), FORMAT_VERSION)
    major_version = get_setting(path, flat_config, "sae_lens_version", str, "0").split(".")[0]
    is_legacy = not major_version.isdecimal() or int(major_version) < 6
    if not is_legacy:
        require_known_names(path, "setting", config, [*_INFERENCE_SETTINGS.split(), *_TRAINING_SETTINGS.split()])

    architecture = get_setting(path, config, "architecture", tuple(_INFERENCE_ARCHITECTURES), "standard")
    published = PublishedDictionary("SAELens", _convert_tensors(path, config, architecture, tensors))
    if "transcoder" in architecture:
        published.target_hook = get_setting(path, flat_config, "hook_name_out", str, "")
    if config.get("normalize_activations") in (_GLOBAL_SCALING, True):
        published.scale = _read_scaling_factor(directory / SCALER_FILE)
    if extension is not None:
        return _apply_extension(published, path, extension)
    return _apply_metadata(published, path, flat_config, is_legacy)


def _create_tensors(weights: DictionaryWeights) -> dict[str, Tensor]:
    encoder = weights.encoder
    b_enc = weights.b_enc
    if weights.normalize == "center":
        # SAELens cannot center a token, but encoder rows that sum to 0 are invariant to its mean.
        row_means = encoder.mean(1, keepdim=True)
        encoder = encoder - row_means
        b_enc = b_enc - row_means[:, 0] * weights.b_dec.sum() * weights.subtract_b_dec
    # Cloned, since safetensors rejects tensors that share memory, as tied weights do.
    tensors = {
        "W_enc": encoder.T.clone(memory_format=torch.contiguous_format),
        "b_enc": b_enc.clone(),
        "W_dec": weights.decoder,
        "b_dec": weights.b_dec.clone(),
    }
    if weights.threshold is not None:
        tensors["threshold"] = weights.threshold.clone()
    return tensors


def _create_config(weights: DictionaryWeights) -> dict[str, Any]:
    origin = weights.origin
    is_transcoder = weights.d_in != weights.d_out or (origin is not None and origin.site == "transcoder")
    is_centered = weights.normalize == "center"
    if weights.k is not None and weights.threshold is not None:
        raise InputError("a dictionary with both k and a threshold cannot be saved: SAELens has no such architecture")
    if is_transcoder and (weights.subtract_b_dec or weights.normalize != "none"):
        raise InputError("a transcoder with subtract_b_dec or normalize cannot be saved: SAELens supports neither")

    extension = {
        "version": FORMAT_VERSION,
        "origin": origin and asdict(origin),
        "center": is_centered,
        "metadata": weights.metadata,
    }
    # SAELens treats a file with a version below 6 as a legacy one, and drops its metadata.
    metadata: dict[str, Any] = {
        "sae_lens_version": "6.0.0",
        "sae_lens_training_version": None,
        _EXTENSION_KEY: extension,
    }
    if origin is not None:
        metadata |= {"model_name": origin.model, **format_hook_names(origin), "context_size": origin.context}
        metadata |= {"prepend_bos": origin.prepend_bos is not False, "exclude_special_tokens": True}
    if is_centered:
        metadata |= _CENTERED_MODEL

    architecture = "topk" if weights.k is not None else "standard" if weights.threshold is None else "jumprelu"
    config: dict[str, Any] = {"architecture": architecture, "d_in": weights.d_in, "d_sae": weights.width}
    if is_transcoder:
        config |= {"architecture": _TRANSCODER_NAMES[architecture], "d_out": weights.d_out}
    if weights.k is not None:
        config |= {"k": min(int(weights.k), weights.width), "rescale_acts_by_decoder_norm": False}
    return config | {
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": weights.subtract_b_dec,
        "normalize_activations": "none" if is_centered else weights.normalize,
        "reshape_activations": "none",
        "metadata": metadata,
    }


def _read_current_config(path: Path, header: dict[str, str]) -> dict[str, Any]:
    """cfg.json, or the copy in the weights' header if a save was interrupted between the two files."""

    def get_stamp(config: dict[str, Any]) -> str | None:
        metadata = get_setting(path, config, "metadata", dict, {})
        return get_setting(path, metadata, _EXTENSION_KEY, dict, {}).get("stamp")

    if CONFIG_FILE not in header and not path.is_file():
        raise InputError(f"{path.parent} has no {CONFIG_FILE}")
    try:
        embedded_config = json.loads(header.get(CONFIG_FILE, "{}"))
    except ValueError as error:
        raise InputError(f"{path.with_name(WEIGHTS_FILE)} is damaged: {error}; {DAMAGED_FILE_REMEDY}") from None
    remedy = f"correct it, or delete it to use the copy in {WEIGHTS_FILE}" if embedded_config else DAMAGED_FILE_REMEDY
    config = read_config(path, remedy) if path.is_file() else embedded_config
    is_stale = embedded_config and get_stamp(config) not in (None, get_stamp(embedded_config))
    return embedded_config if is_stale else config


def _convert_tensors(
    path: Path, config: dict[str, Any], architecture: str, tensors: dict[str, Tensor]
) -> DictionaryWeights:
    """The weights that `tensors` define under `config`, which was read from `path`."""
    weights_path = path.with_name(WEIGHTS_FILE)
    inference_architecture = _INFERENCE_ARCHITECTURES[architecture]
    for key in ("activation_fn", "activation_fn_str"):
        if get_setting(path, config, key, ("relu", "topk")) == "topk":
            inference_architecture = "topk"
    activation_options = get_setting(path, config, "activation_fn_kwargs", dict, {})
    get_setting(path, activation_options, "signed", (False,))
    get_setting(path, config, "reshape_activations", ("none", "hook_z"))
    is_transcoder = "transcoder" in architecture
    per_token_options = () if is_transcoder else _PER_TOKEN_NORMALIZATIONS
    normalize_options = ("none", *per_token_options, _GLOBAL_SCALING, False, True)
    normalize = get_setting(path, config, "normalize_activations", normalize_options)
    subtract_options = (False,) if is_transcoder else bool
    rescale_by_norm = get_setting(path, config, "rescale_acts_by_decoder_norm", bool, False)

    if "log_threshold" in tensors:
        tensors["threshold"] = tensors.pop("log_threshold").float().exp()
    if "topk_threshold" in tensors:
        tensors["threshold"] = tensors.pop("topk_threshold")
    code_scales = tensors.pop("scaling_factor", None)
    weights = build_weights(
        weights_path,
        tensors,
        inference_architecture,
        fold_decoder_norms=rescale_by_norm
        and (inference_architecture == "topk" or architecture in _BATCH_ARCHITECTURES),
        k=activation_options.get("k", config.get("k")),
        subtract_b_dec=get_setting(path, config, "apply_b_dec_to_input", subtract_options, not is_transcoder),
        normalize=normalize if normalize in per_token_options else "none",
    )
    if code_scales is not None:  # legacy fine-tuning scaled each code before decoding
        if code_scales.shape != (weights.width,):
            raise InputError(
                f"{weights_path}: scaling_factor has shape {list(code_scales.shape)}, expected [{weights.width}]"
            )
        weights = replace(weights, decoder=weights.decoder * code_scales.float()[:, None])
        weights.require_finite(f"{weights_path}, after folding scaling_factor into the weights")
    for key, size in {"d_in": weights.d_in, "d_sae": weights.width, "d_out": weights.d_out}.items():
        if get_setting(path, config, key, int, size) != size:
            raise InputError(f"{path}: {key} is {config[key]}, but in the weights it is {size}")
    return weights


def _apply_extension(published: PublishedDictionary, path: Path, extension: dict[str, Any]) -> PublishedDictionary:
    """Add the origin, centering and metadata from the block that sparsescope writes."""
    weights = replace(published.weights, metadata=get_setting(path, extension, "metadata", dict, {}))
    published = replace(published, weights=weights, center=get_setting(path, extension, "center", bool, False))
    origin_fields = get_setting(path, extension, "origin", dict)
    if origin_fields is None:
        return published
    if extension["version"] == 1:
        origin_fields = origin_fields | {"prepend_bos": True}
    field_types = _REQUIRED_ORIGIN_FIELDS | _OPTIONAL_ORIGIN_FIELDS
    require_known_names(path, "origin setting", origin_fields, field_types)
    for key, allowed in field_types.items():
        if get_setting(path, origin_fields, key, allowed) is None and key in _REQUIRED_ORIGIN_FIELDS:
            raise InputError(f"{path} is damaged: its origin has no {key}")
    return replace(published, **origin_fields)


def _apply_metadata(
    published: PublishedDictionary, path: Path, flat_config: dict[str, Any], is_legacy: bool
) -> PublishedDictionary:
    """Add the origin and centering from SAELens's own settings."""
    model = get_setting(path, flat_config, "model_name", str)
    hook = get_setting(path, flat_config, "hook_name", str) or get_setting(path, flat_config, "hook_point", str)
    model_options = get_setting(path, flat_config, "model_from_pretrained_kwargs", dict, {})
    # Early releases centered TransformerLens models by default, and later ones did not. layer_norm always centers.
    is_transformer_lens = not hook or hook.startswith("blocks.")
    is_ambiguous = is_legacy and is_transformer_lens and published.weights.normalize != "layer_norm"
    published = replace(
        published,
        model=model and resolve_model_alias(model),
        context=get_setting(path, flat_config, "context_size", int),
        prepend_bos=get_setting(path, flat_config, "prepend_bos", bool, True if is_legacy else None),
        center=get_setting(path, model_options, "center_writing_weights", bool, None if is_ambiguous else False),
    )
    published.set_input_hook(hook)
    return published


def _read_scaling_factor(path: Path) -> float | None:
    scaling_factor = get_setting(path, read_optional_config(path), "scaling_factor", float)
    require_positive(scaling_factor=scaling_factor)
    return scaling_factor
