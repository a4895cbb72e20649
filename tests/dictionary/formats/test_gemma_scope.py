import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sae.dictionary.formats.detection import read_published_dictionary


def save_random_weights(path, prefix):
    """`prefix` is the first letter of the matrices' names, whose case differs between releases."""
    shapes = {f"{prefix}_enc": (12, 48), f"{prefix}_dec": (48, 12), "b_enc": 48, "b_dec": 12}
    tensors = {name: torch.randn(shape) / 2 for name, shape in shapes.items()} | {"threshold": torch.rand(48)}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **{name: tensor.numpy() for name, tensor in tensors.items()})
    else:
        save_file(tensors, path)
    return tensors


@pytest.mark.parametrize(
    ("release", "prefix", "model", "site"),
    [("2b-pt-res", "W", "google/gemma-2-2b", "resid"), ("9b-it-mlp", "w", "google/gemma-2-9b-it", "mlp")],
)
def test_outputs_equal_the_saelens_loader(
    sae_lens, assert_published_outputs, get_origin_fields, tmp_path, monkeypatch, x, release, prefix, model, site
):
    loaders = sae_lens.loading.pretrained_sae_loaders
    repository = f"gemma-scope-{release}"
    subdirectory = "layer_12/width_16k/average_l0_82"
    path = tmp_path / repository / subdirectory / "params.npz"
    save_random_weights(path, prefix)
    monkeypatch.setattr(loaders, "hf_hub_download", lambda **_: path)
    sizes = {"d_in": 12, "d_sae": 48}
    config, state, _ = loaders.gemma_2_sae_huggingface_loader(repository, subdirectory, cfg_overrides=sizes)
    reference = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config)).requires_grad_(False)
    reference.load_state_dict(state)
    published = read_published_dictionary(path)
    assert get_origin_fields(published) == (model, 12, site, 1024) and published.input_hook == config["hook_name"]
    assert_published_outputs(published, x, reference.encode(x), reference(x))


@pytest.mark.parametrize("suffix", ["att/layer_3", "res/embedding", "transcoders/layer_3"])
def test_releases_for_unsupported_sites_have_no_site(tmp_path, suffix):
    path = tmp_path / f"gemma-scope-2b-pt-{suffix}" / "params.npz"
    save_random_weights(path, "W")
    published = read_published_dictionary(path)
    assert published.input_hook and published.site is None


@pytest.mark.parametrize(
    ("input_module", "target_module", "site"),
    [("", "", "resid"), ("pre_feedforward_layernorm.", "post_feedforward_layernorm.", "transcoder")],
)
def test_version_2_follows_its_config(
    assert_published_outputs, get_origin_fields, tmp_path, x, input_module, target_module, site
):
    tensors = save_random_weights(tmp_path / "params.safetensors", "w")
    config = {"model_name": "gemma-v3-270m-pt", "architecture": "jump_relu", "affine_connection": False, "l0": 9}
    config["hf_hook_point_in"] = f"model.layers.7.{input_module}output"
    config["hf_hook_point_out"] = f"model.layers.7.{target_module}output"
    (tmp_path / "config.json").write_text(json.dumps(config))
    published = read_published_dictionary(tmp_path / "params.safetensors")
    assert get_origin_fields(published) == ("google/gemma-3-270m", 7, site, 1024)
    pre_activations = x @ tensors["w_enc"] + tensors["b_enc"]
    codes = pre_activations * (pre_activations > tensors["threshold"])
    assert_published_outputs(published, x, codes, codes @ tensors["w_dec"] + tensors["b_dec"])


@pytest.mark.parametrize(
    ("site_label", "site"),
    [("resid_post_all", "resid"), ("mlp_out", "mlp"), ("attn_out", None), ("transcoder", "transcoder")],
)
def test_version_2_without_a_config_infers_the_same_hooks_as_saelens(sae_lens, tmp_path, site_label, site):
    repository = "google/gemma-scope-2-1b-it"
    subdirectory = f"{site_label}/layer_13_width_16k_l0_small"
    path = tmp_path / repository / subdirectory / "params.safetensors"
    save_random_weights(path, "w")
    published = read_published_dictionary(path)
    expected = sae_lens.loading.pretrained_sae_loaders._infer_gemma_3_raw_cfg_dict(repository, subdirectory)
    assert (published.model, published.site) == (expected["model_name"], site)
    assert published.input_hook == expected["hf_hook_point_in"]
    assert published.target_hook == expected.get("hf_hook_point_out")
