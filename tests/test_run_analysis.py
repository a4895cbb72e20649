"""An evaluation or an index replaces the run's own only if it is at least as good, and of the same weights."""

import json
import shutil

import numpy as np
import pytest
import torch

from sae import SAE, InputError, Origin, Scope, measure, train
from sae.cli import main
from sae.dashboards.publish import publish
from sae.harvest.store import harvest
from sae.runs.directory import RunDirectory

TEXTS = ["The cat sees the bridge in the morning.", "A dog likes three boats."]


@pytest.fixture(scope="module")
def trained_run(tiny_model, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    train(out=run, model=tiny_model, layer=0, data=corpus, l0=4, width=48, batch_size=64, tokens=3840, wandb=False)
    return run


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture
def changed_model(tiny_model, tmp_path):
    """A copy of the model, in which one value far into one matrix differs."""
    from transformers import AutoModelForCausalLM

    directory = shutil.copytree(tiny_model, tmp_path / "changed")
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        model.transformer.h[0].mlp.c_fc.weight[-1, -1] += 0.5
    model.save_pretrained(directory)
    return directory


def read_evaluation_file(run):
    return json.loads((run / "eval.json").read_text())


def test_a_smaller_evaluation_is_returned_but_written_only_on_request(run, capsys):
    own_evaluation = read_evaluation_file(run)
    scope = Scope.load(run)
    result = scope.evaluate(TEXTS)
    assert result["tokens"] < 30 and not result["held_out"] and result.worst_sequences[0]["text"] in TEXTS
    assert read_evaluation_file(run) == own_evaluation and capsys.readouterr().err.count("--overwrite") == 1
    assert scope.evaluate(TEXTS, overwrite=True).items() <= read_evaluation_file(run).items()
    assert read_evaluation_file(run)["held_out_evaluation"].items() <= own_evaluation.items()


def test_a_larger_evaluation_of_other_text_is_written_beside_the_held_out_figures(run, corpus, tmp_path):
    own_evaluation = read_evaluation_file(run)
    other_text = tmp_path / "other.txt"
    other_text.write_text(corpus.read_text(encoding="utf-8") + "One more line.\n", encoding="utf-8")
    assert main(["eval", str(run), f"--data={other_text}", "--tokens=6000"]) == 0
    assert read_evaluation_file(run).items() >= {"tokens": 6000, "held_out": False}.items()
    headline = RunDirectory(run).read_evaluation()
    assert headline["held_out"] and headline["delta_ce"] == own_evaluation["delta_ce"]
    page_text = publish(Scope.load(run)).read_text(encoding="utf-8")
    assert "other.txt" in page_text and str(tmp_path) not in page_text
    assert read_evaluation_file(run)["held_out_evaluation"].items() <= own_evaluation.items()
    assert train(out=run, resume=True).metadata["evaluation"]["delta_ce"] == own_evaluation["delta_ce"]


def test_an_evaluation_that_outlasts_its_weights_is_not_written(run, capsys):
    scope = Scope.load(run)
    newer = SAE.load(run).requires_grad_(False)
    newer.b_enc += 0.1
    assert scope.sae.width == 48
    newer.save(run)
    current_result = Scope.load(run).evaluate()
    assert scope.evaluate(overwrite=True)["l0"] != current_result["l0"] == read_evaluation_file(run)["l0"]
    assert "no longer the one" in capsys.readouterr().err


def test_an_evaluation_of_a_dictionary_edited_in_memory_is_not_written(run):
    own_evaluation = read_evaluation_file(run)
    scope = Scope.load(run)
    scope.sae.W_dec.mul_(0)
    assert scope.evaluate()["explained_variance"] <= 0 and read_evaluation_file(run) == own_evaluation


def test_saving_other_weights_into_a_run_withdraws_its_page_index_and_evaluation(run):
    page_path = run / "dashboard" / "index.html"
    sae = SAE.load(run).requires_grad_(False)
    earlier_scope = Scope.load(run)
    assert earlier_scope.features.token_count == 10_000
    sae.save(run)
    assert page_path.exists() and RunDirectory(run).read_evaluation()
    sae.W_dec[5, 9] += 1
    sae.save(run)
    assert not page_path.exists() and not RunDirectory(run).read_evaluation()
    with pytest.raises(InputError, match="another dictionary"):
        _ = Scope.load(run).features
    with pytest.raises(InputError, match="another dictionary"):
        publish(earlier_scope)
    assert Scope.load(run).index(TEXTS).token_count < 30


@pytest.mark.parametrize("flags", [[], ["--tokens=4"]])
def test_a_smaller_index_replaces_the_runs_only_on_request(run, tmp_path, capsys, flags):
    (tmp_path / "line.txt").write_text("The cat sees the city.\n")
    command = ["features", str(run), f"--data={tmp_path / 'line.txt'}", *flags]
    assert main(command) == 0
    assert Scope.load(run).features.token_count == 10_000 and capsys.readouterr().err.count("--overwrite") == 1
    assert main([*command, "--overwrite"]) == 0
    assert Scope.load(run).features.token_count < 10


def test_changed_weights_in_the_recorded_directory_are_refused_by_every_command(run, changed_model, corpus, capsys):
    config = json.loads((run / "cfg.json").read_text())
    config["metadata"]["sparsescope"]["origin"]["model"] = str(changed_model)
    (run / "cfg.json").write_text(json.dumps(config))
    labelled_path = run.parent / "labelled.csv"
    labelled_path.write_text("text,label\n" + "".join(f"The cat sees {number},{number % 2}\n" for number in range(40)))
    for name, *flags in [
        ["eval"],
        ["features", f"--data={corpus}"],
        ["features", "--search=bridge"],
        ["features", "--inspect=The cat"],
        ["steer", "--clamp=3=5", "--prompt=The cat"],
        ["probe", f"--train={labelled_path}"],
    ]:
        assert main([name, str(run), *flags]) == 1
        assert "other weights" in capsys.readouterr().err.splitlines()[-1]


def test_a_named_model_with_other_weights_is_used_but_replaces_nothing_unasked(run, changed_model, corpus, capsys):
    own_evaluation = read_evaluation_file(run)
    scope = Scope.load(run, model=changed_model)
    assert scope.evaluate()["ce_clean"] != own_evaluation["ce_clean"]
    assert scope.index(corpus, 11_000).token_count == 10_000 and read_evaluation_file(run) == own_evaluation
    assert capsys.readouterr().err.count("has other weights") == 1
    assert scope.evaluate(overwrite=True)["ce_clean"] == read_evaluation_file(run)["ce_clean"]
    assert scope.index(corpus, 2000, overwrite=True).token_count == 2000
    assert Scope.load(run).index(corpus, 1000).token_count == 1000  # the other model's index is not the run's own


def test_an_array_is_recognized_by_its_content_and_any_other_is_measured(tmp_path):
    path = tmp_path / "rows.npy"
    training_rows, other_rows = np.random.default_rng(0).normal(size=(2, 400, 16)).astype(np.float32)
    np.save(path, training_rows)
    sae = train(path, tmp_path / "run", l0=4, width=48, batch_size=64, tokens=640, wandb=False)
    scope = Scope.load(tmp_path / "run")
    assert scope.evaluate(shutil.copy(path, tmp_path / "copy.npy")).items() <= sae.metadata["evaluation"].items()
    np.save(path, other_rows)
    result = scope.evaluate(path)
    assert not result.pop("held_out") and result == pytest.approx(measure(sae, other_rows), abs=1e-5)


def test_a_store_is_measured_without_the_model_if_it_is_of_the_same_layer(run, tiny_model, corpus, tmp_path):
    scope = Scope.load(run)
    store = harvest(Origin(str(tiny_model), 0, context=32), corpus, tmp_path / "store", 300)
    result = scope.evaluate(store.path)
    expected = measure(scope.sae, [shard.x for shard in store.read()])
    assert not result.pop("held_out") and result == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="layer 1, resid, but the dictionary expects layer 0"):
        scope.evaluate(harvest(Origin(str(tiny_model), 1, context=32), corpus, tmp_path / "other", 300))


@pytest.mark.parametrize("has_held_out_data", [True, False])
def test_a_resume_is_suggested_only_if_it_rebuilds_the_held_out_data(run, has_held_out_data):
    (run / "held_out.safetensors").unlink()
    record = json.loads((run / "train.json").read_text())
    (run / "train.json").write_text(json.dumps(record | {"held_out": has_held_out_data}))
    with pytest.raises(InputError, match="give --data") as error:
        Scope.load(run).evaluate()
    assert ("--resume" in str(error.value)) == has_held_out_data
