"""Suites and analyses that read a directory of stores, which may hold more than they need."""

import shutil

import pytest

from sae import InputError, Origin, Scope, train_suite
from sae.harvest.store import find_stores, harvest
from sae.models.language_model import LanguageModel

SMALL_SETTINGS = {"width": 48, "batch_size": 64, "tokens": 640, "wandb": False}


@pytest.fixture
def stores(tiny_model, corpus, tmp_path):
    harvest([Origin(str(tiny_model), layer, context=32) for layer in (0, 1)], corpus, tmp_path / "stores", 1500)
    return tmp_path / "stores"


@pytest.mark.parametrize("l0", [4, [4, 8]])
def test_a_suite_resumes_after_another_store_is_harvested(stores, tiny_model, corpus, tmp_path, capsys, l0):
    suite = train_suite(stores, tmp_path / "suite", l0=l0, **SMALL_SETTINGS)
    expected = {name: scope.sae.fingerprint for name, scope in suite.items()}
    last_name = list(suite)[-1]
    del suite
    shutil.rmtree(tmp_path / "suite" / last_name)
    harvest([Origin(str(tiny_model), 0, "mlp", context=32)], corpus, stores, 1500)
    resumed = train_suite(out=tmp_path / "suite", resume=True)
    assert {name: scope.sae.fingerprint for name, scope in resumed.items()} == expected
    assert "started without the stores mlp-0" in capsys.readouterr().err
    with pytest.raises(InputError, match="started with the runs"):
        train_suite(out=tmp_path / "suite", resume=True, l0=[4, 8, 12])


def test_the_runs_of_one_harvest_share_an_evaluation_pass_and_name_their_own_stores(stores, tmp_path, capsys):
    suite = train_suite(stores, tmp_path / "suite", l0=4, **SMALL_SETTINGS)
    assert capsys.readouterr().err.count("evaluate ") == 1  # one progress bar
    for name, scope in suite.items():
        stored = scope.run_directory.read_evaluation()
        assert stored["data"] == str(stores / name)
        assert stored["delta_ce"] == pytest.approx(scope.evaluate()["delta_ce"], abs=1e-6)
    suite.evaluate(tokens=20)
    messages = capsys.readouterr().err
    assert all(f"{name}/eval.json keeps its evaluation" in messages for name in suite)


def test_an_unavailable_model_is_tried_and_reported_once(stores, tmp_path, monkeypatch, capsys):
    attempts = []

    def fail_to_load(name, *args, **kwargs):
        attempts.append(name)
        raise InputError("no connection")

    monkeypatch.setattr(LanguageModel, "load", fail_to_load)
    assert len(train_suite(stores, tmp_path / "suite", l0=4, **SMALL_SETTINGS)) == 2
    assert len(attempts) == 1
    assert capsys.readouterr().err.count("model is unavailable") == 1


def test_a_run_opens_only_the_store_of_its_hook_point_and_refuses_two(stores, tiny_run):
    scope = Scope.load(tiny_run)
    own_store = stores / f"resid-{scope.origin.layer}"
    for shard in (stores / f"resid-{1 - scope.origin.layer}").glob("*.safetensors"):
        shard.write_bytes(b"damaged")
    assert scope.evaluate(stores)["tokens"] == 1500
    shutil.copytree(own_store, stores / "copy")
    with pytest.raises(InputError, match=f"has 2 stores of {own_store.name}"):
        scope.evaluate(stores)


def test_a_corpus_may_hold_a_file_with_the_name_of_a_manifest(corpus, tiny_run, tmp_path):
    directory = tmp_path / "texts"
    (directory / "shop").mkdir(parents=True)
    shutil.copy(corpus, directory)
    (directory / "shop" / "store.json").write_text('[{"text": "The shop opens at nine."}]')
    assert Scope.load(tiny_run).index(directory, 300, overwrite=True).token_count == 300


def test_a_store_with_a_damaged_manifest_is_reported(stores):
    (stores / "resid-1" / "store.json").write_text("{")
    with pytest.raises(InputError, match=r"store\.json is damaged"):
        find_stores(stores)
