"""What reaches a mock of wandb with a login, and what a run remembers."""

import json
import shutil

import pytest

from sae import SAE
from sae.cli import main
from sae.dashboards.publish import log_features
from sae.dashboards.tracking import tracked


@pytest.fixture
def online_wandb(wandb):
    wandb.login.return_value = True
    return wandb


def is_text_uploaded(wandb, directory, **choices):
    wandb.Table.reset_mock()
    with tracked(directory, **choices) as tracker:
        tracker.log_table("texts", ["text"], [["corpus text"]])
    return wandb.Table.called


def test_online_the_feature_table_has_no_corpus_text_until_it_is_requested(online_wandb, indexed_scope, capsys):
    with tracked(indexed_scope.run) as tracker:
        log_features(indexed_scope.features, tracker)
    assert not {"top_tokens", "top_example", "typical_example"} & set(online_wandb.Table.call_args.kwargs["columns"])
    assert not online_wandb.Html.called
    assert capsys.readouterr().err.count("--upload-text") == 1

    assert main(["features", str(indexed_scope.run), "--upload-text"]) == 0
    assert "top_example" in online_wandb.Table.call_args.kwargs["columns"]
    assert online_wandb.Html.called


def test_online_the_config_has_no_path_or_label(online_wandb, tiny_run):
    config = {"l0": 32, "arch": "l1", "model": "/home/me/llm", "data": "notes.txt", "classes": ["a", "b"]}
    with tracked(tiny_run, config=config):
        pass
    assert online_wandb.init.call_args.kwargs["config"] == {"l0": 32, "arch": "l1", "model": "llm"}


def test_online_an_artifact_is_the_dictionary_without_paths(online_wandb, indexed_scope, tiny_model, tmp_path):
    uploaded = tmp_path / "uploaded"
    uploaded.mkdir()
    online_wandb.Artifact().add_file.side_effect = lambda path, name, **options: shutil.copy(path, uploaded / name)
    with tracked(indexed_scope.run) as tracker:
        tracker.log_directory()
    assert {path.name for path in uploaded.iterdir()} == {"cfg.json", "sae_weights.safetensors"}
    assert not any(str(tiny_model.parent).encode() in path.read_bytes() for path in uploaded.iterdir())
    assert SAE.load(uploaded).W_dec.equal(indexed_scope.sae.W_dec)


def test_a_run_remembers_the_permission_for_its_results_and_after_a_move_but_not_in_a_copy(online_wandb, tiny_run):
    assert not is_text_uploaded(online_wandb, tiny_run)
    assert is_text_uploaded(online_wandb, tiny_run, upload_text=True)
    original_id = online_wandb.init.call_args.kwargs["id"]
    assert is_text_uploaded(online_wandb, tiny_run / "probes" / "1", run=tiny_run)

    moved = tiny_run.rename(tiny_run.with_name("moved"))
    assert is_text_uploaded(online_wandb, moved)
    assert online_wandb.init.call_args.kwargs["id"] == original_id
    assert not is_text_uploaded(online_wandb, shutil.copytree(moved, moved.with_name("copied")))
    assert online_wandb.init.call_args.kwargs["id"] != original_id

    assert not is_text_uploaded(online_wandb, moved, upload_text=False)
    assert not is_text_uploaded(online_wandb, moved)


def test_no_wandb_is_remembered_until_wandb_is_requested(online_wandb, indexed_scope):
    assert main(["features", str(indexed_scope.run), "--no-wandb"]) == 0
    assert main(["features", str(indexed_scope.run), "--artifact"]) == 0
    assert not online_wandb.init.called
    assert main(["features", str(indexed_scope.run), "--wandb"]) == 0
    assert online_wandb.init.called


def test_a_version_1_run_trained_with_no_wandb_stays_unlogged(online_wandb, tiny_run):
    (tiny_run / "train.json").write_text(json.dumps({"version": 1, "settings": {"wandb": False}}))
    with tracked(tiny_run):
        pass
    assert not online_wandb.init.called


def test_table_cells_stay_text(wandb, tmp_path):
    with tracked(tmp_path) as tracker:
        tracker.log_table("cells", list("abcde"), [["=1+1", " @SUM(A1)", "\x1b[2J", "-", -1.5]])
    assert wandb.Table.call_args.kwargs["data"] == [["'=1+1", "' @SUM(A1)", "\\x1b[2J", "-", -1.5]]
