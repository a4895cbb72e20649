import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer, BertConfig

from sae import SAE, InputError, Scope
from sae.cli import main
from sae.dictionary.origin import Origin
from sae.harvest.rows import harvest_rows
from sae.importing import import_run
from sae.models.language_model import LanguageModel
from sae.models.windows import capture_in_windows

LLAMA_SETTINGS = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}


def harvest_activations(model, corpus, site="resid"):
    language_model = LanguageModel.load(model, "cpu")
    origin = language_model.resolve_origin(Origin(str(model), 1, site, 32))
    return torch.cat([rows.x for rows in harvest_rows(language_model, origin, corpus, 2048)])


def fit_tensors(x, targets=None):
    """SAELens's tensors for a ReLU dictionary whose decoder is the least-squares map from its codes to targets."""
    generator = torch.Generator().manual_seed(0)
    w_enc = torch.randn(32, 96, generator=generator)
    b_enc = -(x @ w_enc).quantile(0.85, dim=0)
    codes = torch.cat([(x @ w_enc + b_enc).relu(), torch.ones(len(x), 1)], 1)
    solution = (
        torch.linalg.lstsq(codes.double(), (x if targets is None else targets).double()).solution.float().contiguous()
    )
    return {"W_enc": w_enc, "b_enc": b_enc, "W_dec": solution[:-1].clone(), "b_dec": solution[-1].clone()}


def run_dense(tensors, x):
    codes = (x @ tensors["W_enc"] + tensors["b_enc"]).relu()
    return codes, codes @ tensors["W_dec"] + tensors["b_dec"]


def save_saelens_directory(directory, tensors, model, **settings):
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "sae_weights.safetensors")
    config = {"model_name": str(model), "hook_name": "blocks.1.hook_resid_post", "sae_lens_version": "6.1.0"}
    config |= {"context_size": 32}
    top_level_settings = {
        key: settings.pop(key) for key in ("architecture", "normalize_activations") if key in settings
    }
    (directory / "cfg.json").write_text(
        json.dumps({"apply_b_dec_to_input": False, "metadata": config | settings} | top_level_settings)
    )
    return directory


@pytest.fixture(scope="module")
def x(tiny_model, corpus):
    return harvest_activations(tiny_model, corpus)


@pytest.fixture
def source(tmp_path, tiny_model, x):
    return save_saelens_directory(tmp_path / "source", fit_tensors(x), tiny_model)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "run"


def test_the_command_reports_the_true_fit_and_writes_a_run_that_scope_opens(
    source, output_directory, corpus, x, capsys
):
    assert main(["import", str(source), "--out", str(output_directory), "--data", str(corpus), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    codes, output = run_dense(fit_tensors(x), x)
    explained_variance = 1 - (output - x).square().sum() / (x - x.mean(0)).square().sum()
    assert (report["format"], report["layer"], report["site"], report["tokens"]) == ("SAELens", 1, "resid", 2048)
    assert report["explained_variance"] == pytest.approx(explained_variance.item(), abs=1e-3)
    assert report["l0"] == pytest.approx(codes.count_nonzero().item() / len(x), abs=0.05)
    assert Scope.load(output_directory).evaluate(corpus, tokens=2048)["l0"] == pytest.approx(report["l0"], abs=0.05)


def test_the_required_arguments_suffice(source, output_directory, tiny_model):
    assert main(["import", str(source), "--out", str(output_directory)]) == 0
    assert SAE.load(output_directory).origin == Origin(str(tiny_model), 1, "resid", 32)


def test_settings_missing_from_the_files_are_required_and_used(tmp_path, output_directory, tiny_model, corpus, x):
    torch.save(fit_tensors(x) | {"threshold": torch.full((96,), 0.01)}, tmp_path / "ae.pt")
    with pytest.raises(InputError, match="pass --model and --site"):
        import_run(tmp_path / "ae.pt", output_directory, layer=1)
    sae = import_run(
        tmp_path / "ae.pt", output_directory, model=str(tiny_model), layer=1, site="resid", context=20, data=corpus
    )
    assert sae.origin == SAE.load(output_directory).origin == Origin(str(tiny_model), 1, "resid", 20)


def test_a_poor_fit_is_refused_with_nothing_written_unless_forced(source, output_directory, corpus):
    with pytest.raises(InputError, match="does not fit the attn site of block 0"):
        import_run(source, output_directory, layer=0, site="attn", data=corpus)
    assert not output_directory.exists()
    sae = import_run(source, output_directory, layer=0, site="attn", data=corpus, force=True)
    assert sae.metadata["import"]["explained_variance"] < 0.3 and SAE.load(output_directory).origin.site == "attn"


def test_an_explicit_layer_that_is_off_by_one_is_refused(source, output_directory, corpus, monkeypatch):
    monkeypatch.setattr(
        "sae.analysis.import_check.MIN_EXPLAINED_VARIANCE", -100
    )  # a random model's layers are dissimilar
    expected = import_run(source, output_directory.with_name("correct"), data=corpus).metadata["import"][
        "explained_variance"
    ]
    with pytest.raises(InputError, match=rf"fits layer 1 \(explained variance {expected:.4f}.* better than layer 0"):
        import_run(source, output_directory, layer=0, data=corpus)


def test_unspecified_centering_is_required(tmp_path, output_directory, tiny_model, corpus, x, capsys):
    mean = x.mean(1, keepdim=True)
    tensors = fit_tensors(x - mean)
    source = save_saelens_directory(tmp_path / "source", tensors, tiny_model, sae_lens_version="2.1.0")
    command = ["import", str(source), "--out", str(output_directory), "--data", str(corpus)]
    assert main(command) == 1 and "--center yes (explained variance 0." in capsys.readouterr().err
    assert main([*command, "--center", "yes"]) == 0
    sae = SAE.load(output_directory)
    codes, output = run_dense(tensors, x - mean)
    torch.testing.assert_close((sae.encode(x).to_dense(), sae(x)), (codes, output + mean), atol=1e-3, rtol=1e-3)


def test_a_model_without_layer_norm_is_never_centered(tmp_path, output_directory, save_model, corpus):
    model = save_model("llama", **LLAMA_SETTINGS)
    source = save_saelens_directory(
        tmp_path / "source", fit_tensors(harvest_activations(model, corpus)), model, sae_lens_version=None
    )
    assert import_run(source, output_directory, data=corpus).normalize == "none"


def test_a_missing_scale_is_required_and_folded(tmp_path, output_directory, tiny_model, corpus, x):
    tensors = fit_tensors(0.2 * x)
    source = save_saelens_directory(
        tmp_path / "source", tensors, tiny_model, normalize_activations="expected_average_only_in"
    )
    with pytest.raises(InputError, match="--scale"):
        import_run(source, output_directory, data=corpus)
    sae = import_run(source, output_directory, scale=0.2, data=corpus)
    torch.testing.assert_close(sae.decode(sae.encode(x)), run_dense(tensors, 0.2 * x)[1] / 0.2, atol=1e-3, rtol=1e-3)


def test_a_transcoder_is_checked_against_the_mlp_output(tmp_path, output_directory, tiny_model, corpus):
    hooks = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
    tensors = fit_tensors(*harvest_activations(tiny_model, corpus, "transcoder").chunk(2, 1))
    source = save_saelens_directory(tmp_path / "source", tensors, tiny_model, architecture="transcoder", **hooks)
    with pytest.raises(InputError, match="is a transcoder"):
        import_run(source, output_directory, site="mlp")
    assert import_run(source, output_directory, data=corpus).origin.site == "transcoder"


def test_an_mlp_output_before_its_norm_is_refused(tmp_path, output_directory, save_model, x):
    source = save_saelens_directory(
        tmp_path / "source", fit_tensors(x), save_model("gemma2", **LLAMA_SETTINGS), hook_name="model.layers.1.mlp"
    )
    with pytest.raises(InputError, match="before its norm"):
        import_run(source, output_directory)


def test_a_run_can_be_imported_for_a_moved_model(source, output_directory, tmp_path, corpus, save_model):
    first = import_run(source, output_directory, data=corpus)
    moved_model = str(save_model("gpt2"))
    second = import_run(output_directory, tmp_path / "second", model=moved_model, data=corpus)
    assert second.origin == Origin(moved_model, 1, "resid", 32) and torch.equal(second.encoder, first.encoder)


def test_a_hook_at_an_unsupported_site_is_refused(tmp_path, output_directory, tiny_model, x):
    source = save_saelens_directory(
        tmp_path / "source", fit_tensors(x), tiny_model, hook_name="blocks.1.hook_resid_mid"
    )
    with pytest.raises(InputError, match="hook_resid_mid, which is not a site"):
        import_run(source, output_directory)


def test_control_characters_in_a_config_are_escaped_in_the_error(tmp_path, output_directory, tiny_model, x, capsys):
    source = save_saelens_directory(tmp_path / "source", fit_tensors(x), tiny_model, hook_name="\x1b[2Jhook")
    assert main(["import", str(source), "--out", str(output_directory)]) == 1
    assert "reads \\x1b[2Jhook" in capsys.readouterr().err


def test_a_model_of_another_size_is_refused(source, output_directory, save_model):
    with pytest.raises(InputError, match=r"size 32 to 32, but .* has size 16"):
        import_run(source, output_directory, model=str(save_model("gpt2", hidden_size=16)))


def test_existing_files_are_never_overwritten(source):
    original_content = (source / "cfg.json").read_bytes()
    for output_directory in (source, source / "cfg.json"):
        with pytest.raises(InputError, match="already exists"):
            import_run(source, output_directory, force=True)
    assert (source / "cfg.json").read_bytes() == original_content


@pytest.mark.parametrize(("prepend_bos", "flags"), [(False, []), (True, []), (True, ["--prepend-bos", "no"])])
def test_the_codes_equal_those_of_saelens_under_its_bos_setting(
    tmp_path, output_directory, tiny_model, tiny_tokenizer, x, prepend_bos, flags
):
    sae_lens = pytest.importorskip("sae_lens")
    config = sae_lens.StandardSAEConfig(d_in=32, d_sae=96, apply_b_dec_to_input=False)
    config.metadata.model_name = str(tiny_model)
    config.metadata.hook_name = "blocks.0.hook_resid_post"
    config.metadata.prepend_bos = prepend_bos
    reference = sae_lens.StandardSAE(config)
    reference.load_state_dict(fit_tensors(x))
    reference.save_model(tmp_path / "source")
    text = "The old king crosses the bridge in the morning."
    (tmp_path / "text.txt").write_text(text)
    options = ["--out", str(output_directory), "--data", str(tmp_path / "text.txt"), "--force", *flags]
    assert main(["import", str(tmp_path / "source"), *options]) == 0

    has_bos = prepend_bos and not flags
    token_ids = [tiny_tokenizer.bos_token_id] * has_bos + tiny_tokenizer.encode(text)
    with torch.no_grad():
        outputs = AutoModel.from_pretrained(tiny_model)(torch.tensor([token_ids]), output_hidden_states=True)
        expected = reference.encode(outputs.hidden_states[1][0, 1:])
    scope = Scope.load(output_directory)
    assert scope.origin.prepend_bos is has_bos and expected.any()
    assert scope.sae.metadata["import"]["tokens"] == len(expected)
    assert scope.sae.metadata["import"]["l0"] == pytest.approx(expected.count_nonzero().item() / len(expected))
    rows, is_valid = capture_in_windows(scope.language_model, scope.origin, tiny_tokenizer.encode(text))
    torch.testing.assert_close(scope.sae.encode(rows[is_valid]).to_dense(), expected, atol=1e-3, rtol=1e-3)


def test_an_import_records_its_model_and_refuses_changed_weights_unless_the_model_is_named(
    source, output_directory, tmp_path, tiny_model, corpus
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    import_run(source, output_directory, model=str(model), data=corpus)
    fingerprint = SAE.load(output_directory).origin.model_fingerprint
    assert fingerprint == LanguageModel.load(model, "cpu").fingerprint
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["transformer.h.0.mlp.c_fc.weight"][3, 5] += 0.1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="has other weights"):
        import_run(output_directory, tmp_path / "second", data=corpus)
    second = import_run(output_directory, tmp_path / "second", model=str(model), data=corpus)
    assert second.origin.model_fingerprint == LanguageModel.load(model, "cpu").fingerprint != fingerprint


def test_an_import_records_the_commit_of_a_hub_model(
    source, output_directory, tmp_path, tiny_model, corpus, monkeypatch
):
    commit = "a1" * 20
    repository = tmp_path / "hub" / "models--lab--tiny"
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    import_run(source, output_directory, model="lab/tiny", data=corpus)
    assert SAE.load(output_directory).origin.revision == commit


def test_a_dictionary_of_an_encoder_is_imported_with_data(tmp_path, output_directory, tiny_model, corpus):
    model = tmp_path / "bert"
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    tokenizer.save_pretrained(model)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModel.from_config(BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(model)
    x = harvest_activations(model, corpus)
    source = save_saelens_directory(tmp_path / "source", fit_tensors(x), model)
    with pytest.raises(InputError, match=r"is an encoder.*--data"):
        import_run(source, output_directory)
    fit = import_run(source, output_directory, data=corpus).metadata["import"]
    assert fit["l0"] == pytest.approx(run_dense(fit_tensors(x), x)[0].count_nonzero().item() / len(x), abs=0.05)


def test_the_default_dtype_does_not_change_an_import(source, output_directory, tmp_path, corpus):
    expected = import_run(source, output_directory, data=corpus)
    torch.set_default_dtype(torch.float16)
    try:
        actual = import_run(source, tmp_path / "second", data=corpus)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (actual.fingerprint, actual.metadata) == (expected.fingerprint, expected.metadata)
