import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from sae import SAE, InputError, Scope

TEXTS = ["The cat sees the bridge in the morning.", "A dog likes three boats."]
GREEDY = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture
def scope(tiny_run):
    return Scope.load(tiny_run, device="cpu")


@pytest.fixture
def loaded_model(tiny_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model)


def replace_origin(run, **changes):
    sae = SAE.load(run)
    sae.origin = replace(sae.origin, **changes)
    sae.save(run)


def test_the_dictionary_opens_frozen_and_without_the_model(tiny_run):
    replace_origin(tiny_run, model=str(tiny_run / "missing"))
    scope = Scope.load(tiny_run)
    assert not any(parameter.requires_grad for parameter in scope.sae.parameters())
    assert repr(scope) == f"Scope({str(tiny_run)!r})"
    with pytest.raises(InputError, match="missing"):
        _ = scope.model


def test_a_model_in_memory_replaces_one_that_is_not_on_this_machine(scope, tiny_run, loaded_model, corpus):
    expected_text = scope.generate("A dog", {3: 6.0}, **GREEDY)
    expected_metrics = scope.evaluate(TEXTS)
    replace_origin(tiny_run, model=str(tiny_run / "missing"))
    in_memory = Scope.load(tiny_run, model=loaded_model)
    assert in_memory.model is loaded_model
    assert in_memory.generate("A dog", {3: 6.0}, **GREEDY) == expected_text
    assert in_memory.evaluate(TEXTS) == pytest.approx(expected_metrics, abs=1e-4)
    assert in_memory.index(corpus, tokens=1000) is in_memory.features
    assert in_memory.search("the bridge")
    assert all(parameter.requires_grad and parameter.grad is None for parameter in loaded_model.parameters())


def test_a_model_in_training_mode_generates_without_dropout_and_keeps_its_mode(scope, tiny_run, loaded_model):
    in_memory = Scope.load(tiny_run, model=loaded_model.train())
    assert in_memory.generate(TEXTS, **GREEDY) == scope.generate(TEXTS, **GREEDY)
    assert loaded_model.training


def test_a_model_without_a_name_needs_a_tokenizer(scope, tiny_run, tiny_model, tiny_tokenizer, loaded_model):
    loaded_model.name_or_path = ""
    with pytest.raises(InputError, match="tokenizer="):
        _ = Scope.load(tiny_run, model=loaded_model).model
    for tokenizer in (tiny_tokenizer, str(tiny_model)):
        in_memory = Scope.load(tiny_run, model=loaded_model, tokenizer=tokenizer)
        assert in_memory.generate("A dog", **GREEDY) == scope.generate("A dog", **GREEDY)


def test_a_moved_model_is_found_by_its_path(tiny_run, tiny_model, tmp_path):
    moved_model = shutil.copytree(tiny_model, tmp_path / "moved")
    assert Scope.load(tiny_run, model=moved_model).language_model.name == str(moved_model.resolve())


def test_threads_load_one_model(scope):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: scope.model, range(4)))) == 1


def test_conflicting_arguments_are_refused(tiny_run, tiny_tokenizer, loaded_model):
    for arguments, message in [
        ({"run": tiny_run / "missing"}, "no such directory"),
        ({"model": 5}, "got int"),
        ({"model": torch.nn.Linear(2, 2)}, "got Linear"),
        ({"tokenizer": tiny_tokenizer}, "requires model="),
        ({"model": loaded_model, "device": "cuda"}, "the model is on cpu"),
    ]:
        with pytest.raises(InputError, match=message):
            Scope.load(**{"run": tiny_run} | arguments)


def test_a_model_that_does_not_fit_the_dictionary_is_refused(tiny_run, save_model, loaded_model):
    with pytest.raises(InputError, match=r"size 16, but .* takes 32"):
        _ = Scope.load(tiny_run, model=save_model("gpt2", hidden_size=16)).model
    replace_origin(tiny_run, layer=7)
    with pytest.raises(InputError, match="layer 7"):
        _ = Scope.load(tiny_run, model=loaded_model).model


def test_evaluate_writes_its_metrics(scope):
    metrics = scope.evaluate(TEXTS)
    assert metrics.items() <= json.loads((scope.run / "eval.json").read_text()).items()


@pytest.mark.parametrize("open_block", [lambda scope: scope.clamp({3: 5.0}), Scope.splice_reconstruction])
def test_nothing_is_written_under_another_scopes_intervention(scope, tiny_run, corpus, open_block):
    with open_block(Scope.load(tiny_run, model=scope.model)):
        steered_metrics = scope.evaluate(TEXTS)
        with pytest.raises(InputError, match="unsteered"):
            scope.index(corpus, tokens=100)
        with pytest.raises(InputError, match="unsteered"):
            scope.sweep(3, "A dog")
    assert sorted(path.name for path in tiny_run.glob("[!.]*")) == ["cfg.json", "sae_weights.safetensors"]
    assert steered_metrics["ce_clean"] != scope.evaluate(TEXTS)["ce_clean"]


@pytest.mark.parametrize(("name", "value"), [("b_enc", torch.zeros(128)), ("threshold", torch.ones(128)), ("k", 4)])
def test_an_edited_dictionary_is_not_indexed(scope, corpus, name, value):
    setattr(scope.sae, name, value)
    with pytest.raises(InputError, match="no longer the one"):
        scope.index(corpus, tokens=100)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_used_scope_pickles_with_its_edited_dictionary(tiny_run, loaded_model, corpus, is_in_memory):
    scope = Scope.load(tiny_run, model=loaded_model if is_in_memory else None)
    scope.index(corpus, tokens=300)
    assert pickle.loads(pickle.dumps(scope)).features.token_count == 300
    scope.sae.W_dec[3] *= -1
    expected_text = scope.generate("A dog", {3: 9.0}, **GREEDY)
    assert pickle.loads(pickle.dumps(scope)).generate("A dog", {3: 9.0}, **GREEDY) == expected_text
    assert Scope.load(tiny_run).generate("A dog", {3: 9.0}, **GREEDY) != expected_text


def test_a_relative_run_and_model_survive_a_change_of_directory(tiny_run, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    scope = Scope.load("run", model="model")
    monkeypatch.chdir(tiny_model)
    assert scope.evaluate(TEXTS)["tokens"] == json.loads((tiny_run / "eval.json").read_text())["tokens"]


def test_a_dictionary_or_a_list_in_place_of_a_run_names_the_alternative(tiny_run):
    for run in (SAE.load(tiny_run), [tiny_run]):
        with pytest.raises(InputError, match=r"sae\.save.*Suite\.load"):
            Scope.load(run)
