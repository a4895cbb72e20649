"""Every kind of source reports the saved dictionary's figures on data that training did not see."""

import json
import shutil
from itertools import count
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from sae import SAE, Origin, Scope, open_activations, train
from sae.cli import main
from sae.harvest.store import harvest
from sae.runs.directory import RunDirectory
from sae.training.trainer import Trainer

SETTINGS = {"l0": 4, "width": 48, "batch_size": 64, "tokens": 3840, "wandb": False}
FLAGS = ["--l0=4", "--width=48", "--batch-size=64", "--tokens=3840", "--no-wandb"]
NOISE = torch.randn(400, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def store(tiny_model, corpus, tmp_path_factory):
    return harvest(Origin(str(tiny_model), 0, context=32), corpus, tmp_path_factory.mktemp("store"), 6000).path


def run_command(capsys, *args):
    capsys.readouterr()
    assert main([*map(str, args), "--json"]) == 0
    output = capsys.readouterr()
    return json.loads(output.out), output.err


def compute_explained_variance(sae, rows):
    with torch.no_grad():
        return float(1 - (sae(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum())


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_dictionary_that_memorizes_its_rows_reports_its_figures_on_unseen_ones(tmp_path, monkeypatch, is_iterable):
    trained_rows = set()
    train_batch = Trainer.train_batch

    def record_and_train_batch(self, batch):
        trained_rows.update(map(tuple, batch.inputs.tolist()))
        train_batch(self, batch)

    monkeypatch.setattr(Trainer, "train_batch", record_and_train_batch)
    source = NOISE.split(50) if is_iterable else NOISE
    settings = SETTINGS | {"width": 512, "tokens": 64 * 300}
    figures = train(source, tmp_path / "run", **settings).metadata["evaluation"]
    saved = SAE.load(tmp_path / "run")
    unseen_rows = torch.stack([row for row in NOISE if tuple(row.tolist()) not in trained_rows])
    assert figures["held_out"] and figures["tokens"] == len(unseen_rows) and figures["dictionary"] == saved.fingerprint
    assert figures["explained_variance"] == pytest.approx(compute_explained_variance(saved, unseen_rows), abs=1e-4)
    assert figures["explained_variance"] < compute_explained_variance(saved, NOISE) - 0.2
    assert train(source, **settings).metadata["evaluation"] == figures


@pytest.mark.parametrize("kind", ["live", "store", "array"])
def test_the_output_the_file_and_a_repeated_evaluation_agree(tiny_model, corpus, store, tmp_path, capsys, kind):
    np.save(tmp_path / "x.npy", NOISE.numpy())
    source_flags = {
        "live": [f"--model={tiny_model}", "--layer=0", f"--data={corpus}"],
        "store": [f"--activations={store}"],
        "array": [f"--activations={tmp_path / 'x.npy'}"],
    }[kind]
    run = tmp_path / "run"
    report, _ = run_command(capsys, "train", *source_flags, *FLAGS, "--out", run)
    stored = json.loads((run / "eval.json").read_text())
    (run / "eval.json").unlink()
    repeated, _ = run_command(capsys, "eval", run)
    for name in ("l0", "explained_variance", "dead_fraction", "tokens", "held_out"):
        assert report[name] == stored[name] == repeated[name]
    assert report["held_out"] and report["training_tokens"] == 3840 and report["step"] == 60
    assert ("delta_ce" in report) == ("page" in report) == bool(repeated["worst_sequences"]) == (kind != "array")
    assert run_command(capsys, "eval", run, "--data", source_flags[-1].partition("=")[2])[0] == repeated
    if kind != "array":
        assert Scope.load(run).search("the bridge")
        on_source, message = run_command(capsys, "eval", run, "--data", shutil.copy(corpus, tmp_path / "copy.txt"))
        assert on_source == repeated and "only its held-out part" in message


def test_a_long_iterable_is_evaluated_on_all_that_was_read_and_says_what_was_not(tmp_path, monkeypatch, capsys):
    def generate_batches():
        generator = torch.Generator().manual_seed(0)
        for batch_index in count():
            yield torch.randn(64, 32, generator=generator) + 100 * (batch_index >= 30)

    monkeypatch.setattr("sae.harvest.batches.MAX_IN_MEMORY_VALUES", 20 * 64 * 32)
    monkeypatch.setattr("sae.training.config.DEFAULT_TOKEN_COUNT", 3840)
    figures = train(generate_batches(), tmp_path / "run", **SETTINGS | {"tokens": None}).metadata["evaluation"]
    assert "only the first 3,840 rows" in capsys.readouterr().err
    held_out_rows = RunDirectory(tmp_path / "run").read_held_out_split().data.rows
    assert 0.3 < (held_out_rows.mean(1) > 50).float().mean() < 0.7
    assert Scope.load(tmp_path / "run").evaluate().items() <= figures.items()


def test_a_run_from_a_model_without_a_directory_has_cross_entropy_figures(tiny_model, corpus):
    figures = train(model=tiny_model, layer=0, data=corpus, **SETTINGS).metadata["evaluation"]
    assert figures["held_out"] and figures["delta_ce"] == pytest.approx(figures["ce_spliced"] - figures["ce_clean"])


def test_a_store_whose_model_is_unavailable_gives_row_figures_until_it_returns(tiny_model, corpus, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    store = harvest(Origin(str(model), 0, context=32), corpus, tmp_path / "store", 4000).path
    model.rename(tmp_path / "moved")
    run = tmp_path / "run"
    report, messages = run_command(capsys, "train", f"--activations={store}", *FLAGS, "--out", run)
    assert messages.count("unavailable") == 1 and "delta_ce" not in report and "page" not in report
    repeated, messages = run_command(capsys, "eval", run)
    assert messages.count("unavailable") == 1 and repeated["explained_variance"] == report["explained_variance"]
    assert main(["eval", str(run), f"--model={tmp_path / 'mistyped'}"]) == 1
    (tmp_path / "moved").rename(model)
    completed, _ = run_command(capsys, "train", "--resume", "--out", run)
    assert completed["explained_variance"] == pytest.approx(report["explained_variance"], abs=1e-3)
    assert "delta_ce" in RunDirectory(run).read_evaluation() and "page" in completed


def test_training_leaves_the_callers_stream_whole(store):
    stream = open_activations(store)
    expected_batch = next(stream.batches(500))
    assert torch.equal(train(stream, **SETTINGS).decoder, train(stream, **SETTINGS).decoder)
    assert stream.rows == 6000 and torch.equal(next(stream.batches(500)), expected_batch)


def test_the_held_out_figures_of_an_array_go_to_wandb(tmp_path, monkeypatch):
    tracker = MagicMock()
    monkeypatch.setattr("sae.dashboards.tracking.Tracker", lambda *args: tracker)
    figures = train(NOISE, tmp_path / "run", **SETTINGS | {"wandb": True}).metadata["evaluation"]
    logged = tracker.log.call_args.args[0]
    assert logged["held_out/explained_variance"] == figures["explained_variance"]
    assert logged["held_out/tokens"] == figures["tokens"]


def test_a_run_on_three_short_strings_says_that_it_is_unusable(tiny_model, capsys):
    sae = train(model=tiny_model, layer=0, data=["The cat", "42 stones", "in Paris!"], **SETTINGS)
    problems = sae.metadata["evaluation"]["problems"]
    assert "unusable" in problems[0] and problems[0] in capsys.readouterr().err


@pytest.mark.parametrize(("settings", "has_target"), [({"l0": 40, "tokens": 64}, True), ({"l1": 30.0}, False)])
def test_a_missed_l0_is_reported_unless_the_coefficient_is_fixed(settings, has_target):
    figures = train(NOISE, **SETTINGS | settings).metadata["evaluation"]
    assert abs(figures["l0"] / (SETTINGS | settings)["l0"] - 1) > 0.25
    assert any("the target is" in problem for problem in figures["problems"]) == has_target


def test_an_encoder_trains_and_is_evaluated_and_indexed(corpus, tmp_path):
    from tokenizers.implementations import BertWordPieceTokenizer
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    wordpiece = BertWordPieceTokenizer()
    wordpiece.train([str(corpus)], vocab_size=200, show_progress=False)
    wordpiece.save_model(str(tmp_path))
    BertWordPieceTokenizer(str(tmp_path / "vocab.txt")).save(str(tmp_path / "tokenizer.json"))
    special_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "unk", "mask")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), **special_tokens)
    tokenizer.save_pretrained(tmp_path / "bert")
    config = BertConfig(
        vocab_size=200, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(config).save_pretrained(tmp_path / "bert")

    sae = train(out=tmp_path / "run", model=tmp_path / "bert", layer=1, data=corpus, **SETTINGS)
    scope = Scope.load(tmp_path / "run")
    assert sae.metadata["evaluation"]["explained_variance"] > 0.1
    assert scope.evaluate().items() <= sae.metadata["evaluation"].items() and "delta_ce" not in scope.evaluate()
    assert scope.search("bridge") and (scope.run / "dashboard" / "index.html").exists()
