"""Several stores from one pass."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest

from sae import files
from sae.cli.harvest import main
from sae.errors import InputError
from sae.harvest.store import find_stores, harvest
from sae.models.language_model import LanguageModel


@pytest.fixture(autouse=True)
def small_shards_and_one_model(model, monkeypatch):
    monkeypatch.setattr("sae.harvest.sequences.CHUNK_ROWS", 500)
    monkeypatch.setattr(LanguageModel, "load", lambda *args, **kwargs: model)


@pytest.fixture
def origins(origin):
    return [origin, replace(origin, layer=0, site="mlp"), replace(origin, layer=0, site="transcoder")]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("s*.*")}


def test_stores_of_one_pass_equal_those_harvested_alone(model, origins, corpus, tmp_path):
    with patch.object(model, "capture_activations", wraps=model.capture_activations) as capture_activations:
        stores = harvest(origins, corpus, tmp_path / "all", 1800)
    assert sum(model.get_content_mask(call.args[0]).sum() for call in capture_activations.call_args_list) == 1800
    assert [store.path.name for store in stores] == ["resid-1", "mlp-0", "transcoder-0"]
    for origin, store in zip(origins, stores, strict=True):
        alone = harvest(origin, corpus, tmp_path / store.path.name, 1800)
        assert len(store.shards) == 4 and read_files(store.path) == read_files(alone.path)
    assert [path.name for path in find_stores(tmp_path / "all")] == ["mlp-0", "transcoder-0", "resid-1"]
    assert find_stores(stores[0].path) == find_stores(tmp_path / "missing") == find_stores(corpus) == []


@pytest.mark.parametrize("write_count", [0, 4])
def test_a_harvest_that_stops_between_two_stores_writes_only_the_missing_shards(origins, corpus, tmp_path, write_count):
    harvest(origins, corpus, tmp_path / "unbroken", 1800)
    write_tensors = files.write_tensors

    def write_until_interrupted(*args):
        if spy.call_count > write_count:
            raise KeyboardInterrupt
        write_tensors(*args)

    with patch.object(files, "write_tensors", wraps=write_until_interrupted) as spy, pytest.raises(KeyboardInterrupt):
        harvest(origins, corpus, tmp_path / "resumed", 1800)
    with patch.object(files, "write_tensors", wraps=write_tensors) as spy:
        harvest(origins, corpus, tmp_path / "resumed", 1800)
    assert spy.call_count == 12 - write_count
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "unbroken")


def test_a_hook_point_can_be_added_while_the_others_are_extended(origins, corpus, tmp_path):
    harvest(origins[:1], corpus, tmp_path / "added", 700)
    harvest(origins, corpus, tmp_path / "added", 1500)
    for token_count in (700, 1500):
        harvest(origins, corpus, tmp_path / "together", token_count)
    assert read_files(tmp_path / "added") == read_files(tmp_path / "together")


@pytest.mark.parametrize(
    ("context", "token_count", "message"), [(16, 300, "context 16, not 32"), (32, 400, "different token counts")]
)
def test_a_conflict_in_one_store_changes_none(origins, corpus, tmp_path, context, token_count, message):
    harvest(origins[:1], corpus, tmp_path, 300)
    harvest([replace(origins[1], context=context)], corpus, tmp_path, token_count)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        harvest(origins, corpus, tmp_path, 900)
    assert read_files(tmp_path) == before


def test_a_directory_with_other_content_is_refused(origins, corpus, tmp_path):
    (tmp_path / "notes.txt").touch()
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="not a directory of activation stores"):
            harvest(origins, corpus, out, 100)
    harvest(origins[0], corpus, tmp_path / "single", 100)
    with pytest.raises(InputError, match="single hook point"):
        harvest(origins, corpus, tmp_path / "single", 100)


def run_command(tiny_model, corpus, out, flags):
    main(["--model", str(tiny_model), "--data", str(corpus), "--out", str(out), "--tokens", "200", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--layer all", ["resid-0", "resid-1"]),
        ("--layer 1 --site mlp resid", ["mlp-1", "resid-1"]),
        ("--layer -1 1", ["resid--1", "resid-1"]),
    ],
)
def test_the_command_takes_lists(tiny_model, corpus, tmp_path, capsys, flags, names):
    run_command(tiny_model, corpus, tmp_path, f"{flags} --json")
    summaries = json.loads(capsys.readouterr().out)["stores"]
    assert [(item["store"], item["tokens"]) for item in summaries] == [(str(tmp_path / name), 200) for name in names]
    run_command(tiny_model, corpus, tmp_path, flags)
    assert ", ".join(names) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 1 1", "given twice"),
        ("--layer all 1", "integers or 'all'"),
        ("--layer", "layer"),
        ("--layer 0 --site resid head", "invalid choice 'head'"),
    ],
)
def test_an_invalid_list_is_named(tiny_model, corpus, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_command(tiny_model, corpus, tmp_path, flags)
