import json
from dataclasses import astuple
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from sae import SAE, InputError, files
from sae.dictionary.origin import Origin

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
ARCHITECTURES = {"relu": "standard", "jumprelu": "jumprelu", "topk": "topk"}
WEIGHTS_FILE = "sae_weights.safetensors"
GPT2 = "openai-community/gpt2"


@pytest.fixture
def x():
    return 2 * torch.randn(40, 24) + 0.7


@torch.no_grad()
def run_saelens(reference, x):
    codes = reference.encode(x)
    return codes, reference.decode(codes)


@torch.no_grad()
def randomize_parameters(reference):
    for parameter in reference.parameters():
        parameter.copy_(0.3 * torch.randn_like(parameter))
    return reference


def edit_config(directory, change):
    config = json.loads((directory / "cfg.json").read_text())
    if callable(change):
        change(config)
    else:
        config.update(change)
    (directory / "cfg.json").write_text(json.dumps(config))


def save_legacy_directory(directory, tensors=(), **config):
    """A directory in the format of SAELens before version 6."""
    shapes = {"W_enc": (24, 60), "W_dec": (60, 24), "b_enc": (60,), "b_dec": (24,)}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: torch.randn(shape) / 3 for name, shape in shapes.items()} | dict(tensors), directory / WEIGHTS_FILE
    )
    trainer_settings = {
        "d_in": 24,
        "d_sae": 60,
        "dtype": "torch.float32",
        "device": "cuda",
        "lr": 4e-4,
        "wandb_project": "x",
    }
    origin_settings = {"model_name": "gpt2-small", "hook_point": "blocks.3.hook_resid_pre", "context_size": 64}
    (directory / "cfg.json").write_text(json.dumps(trainer_settings | origin_settings | config))
    return directory


@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("subtract_b_dec", [False, True])
@pytest.mark.parametrize("activation", ARCHITECTURES)
def test_saelens_opens_a_run_and_agrees(
    sae_lens, create_sae, assert_outputs, tmp_path, x, activation, subtract_b_dec, normalize
):
    sae = create_sae(activation, subtract_b_dec=subtract_b_dec, normalize=normalize, origin=Origin(GPT2, 5, "mlp", 64))
    sae.save(tmp_path)
    reference = sae_lens.SAE.load_from_disk(tmp_path)
    assert reference.cfg.architecture() == ARCHITECTURES[activation]
    assert (reference.cfg.metadata.model_name, reference.cfg.metadata.hook_name) == (GPT2, "blocks.5.hook_mlp_out")
    for batch in (x, x[:3]):
        assert_outputs(sae, batch, *run_saelens(reference, batch))


@pytest.mark.parametrize("d_out", [24, 10])
@pytest.mark.parametrize("activation", ARCHITECTURES)
def test_saelens_opens_a_transcoder_and_agrees(sae_lens, create_sae, assert_outputs, tmp_path, x, activation, d_out):
    sae = create_sae(activation, d_out=d_out, origin=Origin(GPT2, 5, "transcoder"))
    sae.save(tmp_path)
    reference = sae_lens.SAE.load_from_disk(tmp_path)
    assert (
        isinstance(reference, sae_lens.Transcoder) and reference.cfg.metadata.hook_name_out == "blocks.5.hook_mlp_out"
    )
    assert_outputs(SAE.load(tmp_path), x, *run_saelens(reference, x))


@pytest.mark.parametrize("subtract_b_dec", [False, True])
def test_a_centered_run_gives_saelens_its_codes_for_raw_activations(
    sae_lens, create_sae, assert_outputs, tmp_path, x, subtract_b_dec
):
    sae = create_sae(normalize="center", subtract_b_dec=subtract_b_dec)
    sae.save(tmp_path)
    codes, centered_output = run_saelens(sae_lens.SAE.load_from_disk(tmp_path), x)
    for dictionary in (sae, SAE.load(tmp_path)):
        assert_outputs(dictionary, x, codes, centered_output + x.mean(1, keepdim=True))


@pytest.mark.parametrize("origin", [None, Origin("gemma-2", -1), Origin("/a b/é", 2, "transcoder", 9)])
@pytest.mark.parametrize("activation", ARCHITECTURES)
def test_a_run_round_trips_exactly(create_sae, tmp_path, activation, origin):
    sae = create_sae(activation, origin=origin, metadata={"arch": "l1", "hook_name": ["é", None, 1.5]})
    sae.save(tmp_path)
    loaded = SAE.load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), sae.state_dict(), atol=0, rtol=0)
    for name in ("k", "subtract_b_dec", "normalize", "origin", "metadata"):
        assert getattr(loaded, name) == getattr(sae, name), name


@pytest.mark.parametrize("d", [1, 5])
def test_tied_weights_can_be_saved(tmp_path, d):
    weight = torch.randn(5, d)
    SAE(weight, weight[:, 0], weight, weight[0], copy=False).save(tmp_path)
    assert torch.equal(SAE.load(tmp_path).decoder, weight)


def test_a_tilde_is_the_home_directory(create_sae, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_sae().save("~/run")
    assert SAE.load("~/run").encoder.equal(SAE.load(tmp_path / "run").encoder)


def test_a_loaded_dictionary_can_be_saved_over_its_own_files(create_sae, tmp_path):
    create_sae().save(tmp_path)
    sae = SAE.load(tmp_path)
    decoder = sae.decoder.clone()
    create_sae().save(tmp_path)
    sae.save(tmp_path)
    assert torch.equal(SAE.load(tmp_path).decoder, decoder)


def test_a_run_that_saelens_saved_again_keeps_its_origin(sae_lens, create_sae, tmp_path):
    create_sae(origin=Origin(GPT2, 2, "attn"), metadata={"a": 1}).save(tmp_path)
    sae_lens.SAE.load_from_disk(tmp_path).save_model(tmp_path / "resaved")
    resaved = SAE.load(tmp_path / "resaved")
    assert (resaved.origin, resaved.metadata) == (Origin(GPT2, 2, "attn"), {"a": 1})


def test_a_version_1_run_opens():
    sae = SAE.load(Path(__file__).parents[2] / "fixtures" / "run-v1")
    assert (sae.origin, sae.metadata) == (Origin(GPT2, 5, "resid", 128), {"arch": "l1"})
    assert (sae.origin.prepend_bos, sae.origin.revision, sae.origin.model_fingerprint) == (True, None, None)
    codes = sae.encode(torch.tensor([[1.0, 2.0]]))
    assert codes.to_dense().tolist() == [[4.5, 0, 0]] and sae.decode(codes).tolist() == [[9.25, -2.75]]


@pytest.mark.parametrize("has_previous_save", [False, True])
@pytest.mark.parametrize("failing_function", ["write_tensors", "write_json"])
def test_an_interrupted_save_leaves_a_consistent_dictionary(
    create_sae, tmp_path, monkeypatch, failing_function, has_previous_save
):
    old = create_sae("relu", subtract_b_dec=True)
    new = create_sae("topk")
    if has_previous_save:
        old.save(tmp_path)
    monkeypatch.setattr(files, failing_function, Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        new.save(tmp_path)
    if failing_function == "write_tensors" and not has_previous_save:
        assert not list(tmp_path.iterdir())
        return
    loaded = SAE.load(tmp_path)
    expected = new if failing_function == "write_json" else old
    assert torch.equal(loaded.encoder, expected.encoder)
    assert (loaded.k, loaded.subtract_b_dec) == (expected.k, expected.subtract_b_dec)


def test_a_config_edited_with_a_bom_and_crlf_is_read(create_sae, tmp_path):
    create_sae(origin=Origin("/old/path", 1)).save(tmp_path)
    text = (tmp_path / "cfg.json").read_text().replace("/old/path", "/new")
    (tmp_path / "cfg.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert SAE.load(tmp_path).origin.model == "/new"


@pytest.mark.parametrize("rescale_by_norm", [False, True])
@pytest.mark.parametrize("name", ["Standard", "Gated", "JumpReLU", "TopK", "BatchTopK", "MatryoshkaBatchTopK"])
def test_saelens_exports_and_checkpoints_open(sae_lens, assert_outputs, tmp_path, x, name, rescale_by_norm):
    settings = {"k": 5, "rescale_acts_by_decoder_norm": rescale_by_norm} if "TopK" in name else {}
    settings |= {"matryoshka_widths": [20, 60]} if "Matryoshka" in name else {}
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(
        d_in=24, d_sae=60, apply_b_dec_to_input=rescale_by_norm, **settings
    )
    config.metadata.model_name = "gpt2"
    config.metadata.hook_name = "blocks.4.hook_resid_pre"
    reference = randomize_parameters(getattr(sae_lens, f"{name}TrainingSAE")(config))
    if "Batch" in name:
        reference.topk_threshold.fill_(1.3)
    reference.save_model(tmp_path / "checkpoint")
    reference.save_inference_model(tmp_path / "export")
    exported = sae_lens.SAE.load_from_disk(tmp_path / "export")
    expected = run_saelens(exported, x)
    expected_gradient = torch.autograd.grad(exported(x.requires_grad_()).square().sum(), x)
    for directory in ("export", "checkpoint"):
        sae = SAE.load(tmp_path / directory)
        assert sae.origin == Origin(GPT2, 3)
        assert_outputs(sae, x, *expected)
        gradient = torch.autograd.grad(sae(x).square().sum(), x)
        torch.testing.assert_close(gradient, expected_gradient, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"normalize_activations": False, "apply_b_dec_to_input": False},
        {"normalize_activations": None, "activation_fn": "relu", "sae_lens_version": "3.5.0"},
        {"architecture": "standard", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}},
        {"architecture": "topk", "activation_fn_kwargs": {"k": 4}},
        {"activation_fn": "topk", "activation_fn_kwargs": {"k": 4}, "normalize_activations": "layer_norm"},
    ],
)
def test_legacy_configs_give_the_same_outputs_as_in_saelens(sae_lens, assert_outputs, tmp_path, x, config):
    save_legacy_directory(tmp_path, {"scaling_factor": torch.ones(60)}, **config)
    assert_outputs(SAE.load(tmp_path), x, *run_saelens(sae_lens.SAE.load_from_disk(tmp_path), x))


def test_legacy_log_thresholds_and_scaling_factors_are_folded(assert_outputs, tmp_path, x):
    extra_tensors = {"log_threshold": torch.randn(60), "scaling_factor": torch.rand(60) + 0.5}
    tensors = load_file(save_legacy_directory(tmp_path, extra_tensors, architecture="jumprelu") / WEIGHTS_FILE)
    pre_activations = (x - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"]
    codes = pre_activations * (pre_activations > tensors["log_threshold"].exp())
    assert_outputs(
        SAE.load(tmp_path), x, codes, codes * tensors["scaling_factor"] @ tensors["W_dec"] + tensors["b_dec"]
    )


def test_a_legacy_directory_has_an_origin_only_once_its_centering_is_known(tmp_path):
    assert SAE.load(save_legacy_directory(tmp_path / "unspecified")).origin is None
    specified = save_legacy_directory(
        tmp_path / "specified", model_from_pretrained_kwargs={"center_writing_weights": False}
    )
    known_release = save_legacy_directory(tmp_path / "GPT2-Small-SAEs-Reformatted" / "blocks.3.hook_resid_pre")
    for directory, normalize in [(specified, "none"), (known_release, "center")]:
        assert (SAE.load(directory).origin, SAE.load(directory).normalize) == (Origin(GPT2, 2, "resid", 64), normalize)


@pytest.mark.parametrize("value", [True, "expected_average_only_in"])
def test_scaling_from_the_scaler_file_is_folded_and_required(sae_lens, assert_outputs, tmp_path, x, value):
    save_legacy_directory(tmp_path, normalize_activations=value)
    with pytest.raises(InputError, match="--scale"):
        SAE.load(tmp_path)
    sae_lens.training.activation_scaler.ActivationScaler(0.37).save(str(tmp_path / "activation_scaler.json"))
    codes, output = run_saelens(sae_lens.SAE.load_from_disk(tmp_path), 0.37 * x)
    assert_outputs(SAE.load(tmp_path), x, codes, output / 0.37)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "matching_pursuit"}, "architecture is 'matching_pursuit'"),
        ({"architecture": ["standard"]}, "architecture is"),
        ({"architecture": "jumprelu"}, "lacks the tensor threshold"),
        ({"architecture": "topk"}, "integer k from 1 to its width 150, got None"),
        ({"architecture": "topk", "k": 151}, "got 151"),
        ({"architecture": "transcoder", "apply_b_dec_to_input": True}, "apply_b_dec_to_input is True"),
        ({"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ({"apply_b_dec_to_input": "false"}, "apply_b_dec_to_input is 'false'"),
        ({"unknown_option": True}, "setting 'unknown_option'"),
        ({"d_sae": 151}, "d_sae is 151, but in the weights it is 150"),
        ({"metadata": []}, "metadata is"),
        ({"metadata": {}, "activation_fn": "tanh-relu"}, "tanh-relu"),
        ({"metadata": {}, "activation_fn": "topk", "activation_fn_kwargs": {"k": 3, "signed": True}}, "signed"),
        (lambda config: config["metadata"]["sparsescope"].update(version=3), "format version 3"),
        (lambda config: config["metadata"]["sparsescope"]["origin"].update(site="head"), "site is 'head'"),
        (lambda config: config["metadata"]["sparsescope"]["origin"].pop("layer"), "no layer"),
    ],
)
def test_unknown_or_impossible_settings_are_refused(create_sae, tmp_path, change, message):
    create_sae(origin=Origin(GPT2, 1)).save(tmp_path)
    edit_config(tmp_path, change)
    with pytest.raises(InputError, match=message):
        SAE.load(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"W_skip": torch.ones(24, 24)}, "tensor 'W_skip'"),
        ({"W_dec": torch.ones(24, 60)}, r"W_dec has shape \[24, 60\]"),
        ({"W_enc": torch.ones(24)}, "expected a nonempty matrix"),
        ({"b_enc": torch.full((60,), torch.nan)}, "b_enc contains NaN"),
        ({"scaling_factor": torch.full((60,), torch.nan)}, "scaling_factor.*W_dec contains NaN"),
    ],
)
def test_invalid_tensors_are_refused(tmp_path, tensors, message):
    with pytest.raises(InputError, match=message):
        SAE.load(save_legacy_directory(tmp_path, tensors))


@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.99])
@pytest.mark.parametrize("name", ["cfg.json", WEIGHTS_FILE])
def test_a_truncated_file_is_named_in_one_line(create_sae, tmp_path, name, kept_fraction):
    create_sae().save(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(InputError, match=rf"^[^\n]*{name} is damaged[^\n]*(download it again|delete it)[^\n]*$"):
        SAE.load(tmp_path)
    if name == "cfg.json":
        (tmp_path / name).unlink()
        assert SAE.load(tmp_path).width == 150


def test_missing_files_are_named(tmp_path):
    with pytest.raises(InputError, match="missing is not a directory"):
        SAE.load(tmp_path / "missing")
    with pytest.raises(InputError, match=f"has no {WEIGHTS_FILE}"):
        SAE.load(tmp_path)
    (save_legacy_directory(tmp_path) / "cfg.json").unlink()
    with pytest.raises(InputError, match=r"has no cfg\.json"):
        SAE.load(tmp_path)


def test_settings_that_saelens_lacks_cannot_be_saved(create_sae, tmp_path):
    for sae in (create_sae("jumprelu", k=3), create_sae(d_out=5, normalize="layer_norm")):
        with pytest.raises(InputError, match="cannot be saved"):
            sae.save(tmp_path)


@pytest.mark.parametrize("prepend_bos", [True, False])
def test_the_bos_convention_and_the_model_identity_are_saved(sae_lens, create_sae, tmp_path, prepend_bos):
    origin = Origin(GPT2, 5, "resid", 64, prepend_bos, "0123abc", "fingerprint")
    create_sae(origin=origin).save(tmp_path)
    assert astuple(SAE.load(tmp_path).origin) == astuple(origin)
    assert sae_lens.SAE.load_from_disk(tmp_path).cfg.metadata.prepend_bos is prepend_bos


@pytest.mark.parametrize("config", [{}, {"prepend_bos": True}, {"prepend_bos": False}])
def test_a_legacy_config_has_the_bos_convention_that_saelens_reads(sae_lens, tmp_path, config):
    save_legacy_directory(tmp_path, model_from_pretrained_kwargs={"center_writing_weights": False}, **config)
    assert SAE.load(tmp_path).origin.prepend_bos is sae_lens.SAE.load_from_disk(tmp_path).cfg.metadata.prepend_bos


@pytest.mark.parametrize("rescale_by_norm", [False, True])
@pytest.mark.parametrize("name", ["W_enc", "W_dec"])
def test_a_row_whose_norm_overflows_is_refused(create_sae, tmp_path, name, rescale_by_norm):
    create_sae("topk").save(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / WEIGHTS_FILE).items()}
    tensors[name][3] *= 1e20 / tensors[name][3].norm()
    save_file(tensors, tmp_path / WEIGHTS_FILE)
    edit_config(tmp_path, {"rescale_acts_by_decoder_norm": rescale_by_norm})
    with pytest.raises(InputError, match=f"{WEIGHTS_FILE}: {name} .* norm overflows"):
        SAE.load(tmp_path)


def test_finite_tensors_whose_conversion_overflows_are_refused(tmp_path):
    gated = save_legacy_directory(tmp_path / "gated", architecture="gated")
    tensors = {name: tensor.clone() for name, tensor in load_file(gated / WEIGHTS_FILE).items() if name != "b_enc"}
    tensors |= {"b_gate": torch.ones(60), "b_mag": torch.ones(60), "r_mag": torch.full((60,), 100.0)}
    save_file(tensors, gated / WEIGHTS_FILE)
    scaled = save_legacy_directory(tmp_path / "scaled", normalize_activations=True)
    (scaled / "activation_scaler.json").write_text(json.dumps({"scaling_factor": 1e-40}))
    for directory, message in [(gated, "after folding.*W_enc contains NaN"), (scaled, "scale 1e-40: W_dec contains")]:
        with pytest.raises(InputError, match=message):
            SAE.load(directory)


def test_non_finite_weights_do_not_replace_a_saved_dictionary(create_sae, tmp_path):
    sae = create_sae()
    sae.save(tmp_path)
    fingerprint = sae.fingerprint
    sae.W_dec.data[3, 4] = torch.nan
    with pytest.raises(InputError, match="cannot be saved: W_dec contains NaN"):
        sae.save(tmp_path)
    assert SAE.load(tmp_path).fingerprint == fingerprint
