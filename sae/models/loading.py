"""Loading a transformers model and its tokenizer from a directory or the hub, without running any of its code."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sae.devices import require_memory
from sae.errors import InputError
from sae.models.architecture import is_causal_model, require_single_stack
from sae.models.hook_points import HookPoint, require_layer_in_range
from sae.models.precision import DTYPES, UNFUSED_TANH_GELU_NAMES, list_fast_precisions
from sae.progress import log_message

CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
TORCH_IMPORT_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # torch sets it to its default when transformers imports dynamo
LARGE_PARAMETER_COUNT = 1e9  # a larger model that was saved in 16 bits is not converted to fp32
MIN_VOCABULARY_SIZE = 8  # without tokenizer files, transformers builds a tokenizer of only special tokens


@contextmanager
def _use_loading_environment() -> Iterator[None]:
    """Keep transformers from asking the hub to convert a .bin checkpoint, and leave the environment as it was."""
    unset_names = [name for name in (CONVERSION_VARIABLE, TORCH_IMPORT_VARIABLE) if name not in os.environ]
    os.environ.setdefault(CONVERSION_VARIABLE, "1")
    try:
        yield
    finally:
        for name in unset_names:
            os.environ.pop(name, None)


def resolve_model_name(name: str | Path) -> str:
    """A hub id as it is, or a directory's absolute path, so that a run finds its model from any working directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or path.is_absolute() or str(name).startswith("."):
        raise InputError(f"model {name} is not a directory")
    return str(name)


@_use_loading_environment()
def load_model_and_tokenizer(
    name: str, device: torch.device, precision: str, hook_points: list[HookPoint], revision: str | None = None
) -> tuple[Any, Any, str | None]:
    """A frozen model in evaluation mode, its tokenizer, and its commit on the hub (None for a directory).

    If `revision` cannot be loaded, the default one is: the caller compares fingerprints.
    """
    if Path(name).is_dir():
        revision = None
    if revision is not None:
        with suppress(InputError):
            return _load_revision(name, device, precision, hook_points, revision)
    model, tokenizer, commit = _load_revision(name, device, precision, hook_points, None)
    if revision is not None:
        log_message(f"revision {revision} of {name} is not available; loaded the default revision")
    return model, tokenizer, commit


def resolve_tokenizer_and_name(model: Any, tokenizer: Any) -> tuple[Any, str]:
    """Validate a model in memory. `tokenizer` is a tokenizer, its hub id or directory, or None for the model's own."""
    if not hasattr(model, "get_output_embeddings"):
        raise InputError(f"expected a transformers model, got {type(model).__name__}")
    require_single_stack(model.config, type(model).__name__)
    if is_causal_model(model.config) and model.get_output_embeddings() is None:
        raise InputError(f"expected a transformers model with a language modeling head, got {type(model).__name__}")
    name = str(model.name_or_path or "")
    if tokenizer is None and not name:
        raise InputError(f"this {type(model).__name__} has no name_or_path to load a tokenizer from; pass tokenizer=")
    if name and Path(name).is_dir():
        name = resolve_model_name(name)
    if tokenizer is None:
        tokenizer = load_tokenizer(name, model.config)
    elif isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(resolve_model_name(tokenizer))
    return tokenizer, name or type(model).__name__


def load_tokenizer(name: str, config: Any = None, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    with report_loading_errors(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=False)
        if len(tokenizer) < MIN_VOCABULARY_SIZE or not tokenizer("A test.", add_special_tokens=False).input_ids:
            raise InputError(f"model {name} has no tokenizer files")
    tokenizer.clean_up_tokenization_spaces = False  # it would remove spaces from decoded text, or log a warning
    return tokenizer


def _load_revision(
    name: str, device: torch.device, precision: str, hook_points: list[HookPoint], revision: str | None
) -> tuple[Any, Any, str | None]:
    """All cheap checks come before the weights are read."""
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    with report_loading_errors(f"model {name}"), torch.random.fork_rng(devices=[]):
        commit = _resolve_commit(name, revision)
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)
        require_single_stack(config, name)
        text_config = config.get_text_config()
        for hook_point in hook_points:
            require_layer_in_range(hook_point, text_config.num_hidden_layers, name)
        # A config may name a kernel on the hub, which transformers would download and run.
        config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
        config._experts_implementation = None
        tokenizer = load_tokenizer(name, config, commit)
        model_class = AutoModelForCausalLM if is_causal_model(config) else AutoModel
        parameter_count = _count_parameters(model_class, config)
        dtype = _select_weight_dtype(config, parameter_count, device, precision)
        if not getattr(config, "quantization_config", None):
            require_memory(device, f"{name}, in {dtype},", parameter_count * dtype.itemsize)
        model, loading_info = model_class.from_pretrained(
            name,
            config=config,
            revision=commit,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # newer releases download and run kernels from the hub by default
            output_loading_info=True,
        )
        # transformers initializes missing weights randomly. No hook point depends on an encoder's pooler.
        if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
            raise InputError(f"model {name} lacks weights, such as {min(missing_keys)}")
        _replace_unfused_gelus(model)
        return model.to(device).eval().requires_grad_(False), tokenizer, commit


def _resolve_commit(name: str, revision: str | None) -> str | None:
    """The commit that `revision` names, so that all files come from one. None for a directory."""
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return None
    config_path = cached_file(name, "config.json", revision=revision)
    return Path(str(config_path)).parent.name  # the hub's cache has one snapshot directory per commit


def _count_parameters(model_class: Any, config: Any) -> int:
    """Builds the model without storage, so that experts and a vision tower count too."""
    with torch.device("meta"):
        return model_class.from_config(copy.deepcopy(config), trust_remote_code=False).num_parameters()


def _select_weight_dtype(config: Any, parameter_count: int, device: torch.device, precision: str) -> torch.dtype:
    """fp32, unless the model is large and 16 bits are requested or lose nothing."""
    if parameter_count < LARGE_PARAMETER_COUNT:
        return torch.float32
    if precision != "auto":
        return DTYPES[precision]
    fast_dtypes = [DTYPES[name] for name in list_fast_precisions(device)]
    saved_dtype = config.dtype or config.get_text_config().dtype  # a composite config has it at the top level
    return saved_dtype if saved_dtype in fast_dtypes else torch.float32


def _replace_unfused_gelus(model: nn.Module) -> None:
    """Torch computes the same function in one pass over the tensor instead of eight."""
    for parent in model.modules():
        for name, child in parent.named_children():
            if type(child).__name__ in UNFUSED_TANH_GELU_NAMES:
                setattr(parent, name, nn.GELU("tanh"))


@contextmanager
def report_loading_errors(subject: str) -> Iterator[None]:
    """Silence transformers, and convert its many exception types to a one-line `InputError`."""
    from huggingface_hub import utils as hub_utils
    from transformers.utils import logging

    level = logging.get_logger().level
    had_hub_progress_bars = not hub_utils.are_progress_bars_disabled()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {subject}: {first_line}") from error
    finally:
        logging.set_verbosity(level)
        if had_progress_bar:
            logging.enable_progress_bar()
        # transformers' switch sets the hub's as well.
        (hub_utils.enable_progress_bars if had_hub_progress_bars else hub_utils.disable_progress_bars)()
