"""The format of EleutherAI's sparsify."""

import re
from pathlib import Path

from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import build_weights, rename_tensors
from sae.dictionary.formats.validation import (
    get_setting,
    read_config,
    read_optional_config,
    read_weights_file,
    require_known_names,
)
from sae.errors import InputError

WEIGHTS_FILE = "sae.safetensors"
_SETTINGS = (
    "d_in k num_latents expansion_factor activation normalize_decoder multi_topk transcode skip_connection signed"
)
_REQUIRED_VALUES = {"activation": "topk", "signed": False, "skip_connection": False}


def read_sparsify(weights_path: Path) -> PublishedDictionary:
    config_path = weights_path.with_name("cfg.json")
    if not config_path.is_file():
        raise InputError(f"{weights_path.parent} has no cfg.json, which specifies k")
    config = read_config(config_path)
    require_known_names(config_path, "setting", config, _SETTINGS.split())
    for key, required_value in _REQUIRED_VALUES.items():
        get_setting(config_path, config, key, (required_value,))

    # The layout is <run>/<module>/, with a further seed<N>/ if several seeds were trained.
    module_directory = weights_path.parent
    if re.fullmatch(r"seed\d+", module_directory.name):
        module_directory = module_directory.parent
    module_name = module_directory.name
    run_config_path = module_directory.with_name("config.json")
    run_config = read_optional_config(run_config_path)
    is_transcoder = get_setting(config_path, config, "transcode", bool, False)
    get_setting(run_config_path, run_config, "transcode", (is_transcoder,))

    tensors = rename_tensors(read_weights_file(weights_path)[0])
    published = PublishedDictionary(
        "sparsify",
        build_weights(weights_path, tensors, "topk", k=config.get("k"), subtract_b_dec=not is_transcoder),
        model=get_setting(run_config_path, run_config, "model", str),
        target_hook=module_name if is_transcoder else None,
        context=get_setting(run_config_path, run_config, "ctx_len", int),
    )
    # A renamed directory no longer identifies the module.
    if re.search(r"\.\d+(\.|$)|^(embed_\w+|wte)$", module_name):
        published.set_input_hook(f"{module_name}.input" if is_transcoder else module_name)
    return published
