"""`sae train` with lists and `train_suite`, from end to end."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from sae import InputError, Origin, Scope, Suite, devices, train, train_suite
from sae.cli import main
from sae.harvest.store import harvest
from sae.models.language_model import LanguageModel
from sae.runs.directory import RunDirectory
from sae.training import listeners
from sae.training.memory import RUNTIME_BYTES
from sae.training.trainer import Trainer

SMALL_SETTINGS = {"width": 48, "batch_size": 64, "tokens": 64 * 40, "wandb": False}
SMALL_FLAGS = ["--width=48", "--batch-size=64", "--tokens=2560", "--no-wandb"]
RUN_NAMES = ["resid-0", "transcoder-0", "resid-1", "transcoder-1"]


@pytest.fixture(scope="module")
def command(tiny_model, corpus):
    """Trains `RUN_NAMES`."""
    source_flags = [f"--model={tiny_model}", f"--data={corpus}", "--context=32"]
    return ["train", *source_flags, "--layer", "all", "--site", "resid", "transcoder", "--l0=4", *SMALL_FLAGS]


@pytest.fixture(scope="module")
def uninterrupted_suite(command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert main([*command, f"--out={directory}"]) == 0
    return directory


@pytest.fixture(scope="module")
def stores(tiny_model, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    harvest([Origin(str(tiny_model), layer, context=32) for layer in (0, 1)], corpus, directory, 3000)
    return directory


def read_weights(suite):
    return {path.parent.name: path.read_bytes() for path in Path(suite).glob("*/sae_weights.safetensors")}


def read_logs(suite):
    logs = {path.parent.name: RunDirectory(path.parent).read_metrics_log() for path in suite.glob("*/metrics.jsonl")}
    return {name: [entry | {"tokens_per_second": 0} for entry in entries] for name, entries in logs.items()}


def run_after_each_batch(monkeypatch, action):
    train_batch = Trainer.train_batch

    def train_batch_and_act(self, batch):
        train_batch(self, batch)
        action(self)

    monkeypatch.setattr(Trainer, "train_batch", train_batch_and_act)


def test_each_run_of_a_suite_is_an_ordinary_evaluated_and_indexed_run(uninterrupted_suite, capsys):
    assert json.loads((uninterrupted_suite / "suite.json").read_text())["runs"] == RUN_NAMES
    assert main(["train", "--resume", f"--out={uninterrupted_suite}", "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)["runs"]
    for name, report in zip(RUN_NAMES, reports, strict=True):
        scope = Scope.load(uninterrupted_suite / name)
        assert f"{scope.origin.site}-{scope.origin.layer}" == name
        assert scope.features.token_count == 10_000 and Path(report["page"]).exists()
        assert report["held_out"] and report["explained_variance"] > 0.1 and "delta_ce" in report
        assert main(["train", "--resume", f"--out={scope.run}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == report
        assert main(["eval", str(scope.run), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["delta_ce"] == pytest.approx(report["delta_ce"], abs=1e-5)


def test_the_table_has_one_line_per_run(uninterrupted_suite, capsys):
    assert main(["train", "--resume", f"--out={uninterrupted_suite}"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["run", *RUN_NAMES]


def test_train_suite_gives_the_weights_of_separate_runs_from_one_pass(tiny_model, corpus, tmp_path, monkeypatch):
    settings = SMALL_SETTINGS | {"model": tiny_model, "data": corpus, "context": 32, "precision": "fp32"}
    capture_activations = LanguageModel.capture_activations
    passes = []

    def count_pass(self, *args, **kwargs):
        passes.append(None)
        return capture_activations(self, *args, **kwargs)

    monkeypatch.setattr(LanguageModel, "capture_activations", count_pass)
    pass_counts = []
    run_after_each_batch(monkeypatch, lambda trainer: pass_counts.append(len(passes)))
    suite = train_suite(out=tmp_path / "suite", layer=[1, 0], l0=[4, 6.5], **settings)
    assert isinstance(suite, Suite)
    assert list(suite) == ["resid-1-l0-4", "resid-1-l0-6.5", "resid-0-l0-4", "resid-0-l0-6.5"]
    suite_pass_count = pass_counts[-1]
    for layer, l0 in ((0, 6.5), (1, 4)):
        passes.clear()
        expected = train(layer=layer, l0=l0, **settings)
        assert torch.equal(suite[f"resid-{layer}-l0-{l0}"].sae.decoder.cpu(), expected.decoder)
        assert suite_pass_count == pass_counts[-1] > 0


def test_the_example_of_the_manual_trains_on_texts_in_memory(tiny_model, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[1] / "docs" / "suites.md").read_text(encoding="utf-8")
    code = manual.partition("```python\n")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(code.replace("openai-community/gpt2", tiny_model.as_posix()), {})
    assert capsys.readouterr().out.splitlines() == ["['resid-0', 'resid-1']", "256"]


def test_a_directory_of_stores_or_one_store_with_several_l0s_gives_a_suite(stores, tmp_path):
    assert main(["train", f"--activations={stores}", "--l0=4", *SMALL_FLAGS, f"--out={tmp_path / 'layers'}"]) == 0
    suite = train_suite(stores / "resid-1", tmp_path / "sweep", l0=[4, 8], **SMALL_SETTINGS)
    assert list(suite) == ["resid-1-l0-4", "resid-1-l0-8"]
    assert sorted(read_weights(tmp_path / "layers")) == ["resid-0", "resid-1"]
    expected = train(stores / "resid-1", l0=4, **SMALL_SETTINGS).decoder
    assert torch.equal(suite["resid-1-l0-4"].sae.decoder.cpu(), expected)
    assert torch.equal(Scope.load(tmp_path / "layers" / "resid-1").sae.decoder.cpu(), expected)


def test_after_ctrl_c_one_run_resumes_alone_and_the_suite_resumes_the_others(
    command, uninterrupted_suite, tmp_path, monkeypatch, capsys
):
    batch_numbers = count(1)
    run_after_each_batch(monkeypatch, lambda _: next(batch_numbers) == 66 and signal.raise_signal(signal.SIGTERM))
    assert main([*command, f"--out={tmp_path}"]) == 130
    assert capsys.readouterr().err.splitlines()[-1].endswith(f"sae train --resume --out {tmp_path}")
    assert main(["train", "--resume", f"--out={tmp_path / 'transcoder-0'}"]) == 0
    assert len(RunDirectory(tmp_path / "transcoder-0").read_optional_record().extent["hook_points"]) == 4
    (tmp_path / "resid-1" / "checkpoint.safetensors").unlink()
    assert main(["train", "--resume", f"--out={tmp_path}"]) == 0
    assert read_weights(tmp_path) == read_weights(uninterrupted_suite)
    assert read_logs(tmp_path) == read_logs(uninterrupted_suite)
    assert not list(tmp_path.glob("*/checkpoint.safetensors"))


def test_a_diverged_run_is_named_and_the_others_finish(command, uninterrupted_suite, tmp_path, monkeypatch, capsys):
    trained_steps = []

    def corrupt_first_transcoder(trainer):
        trained_steps.append(trainer.step)
        if len(trained_steps) == 4 * 14 + 2:
            trainer.state.b_dec.fill_(torch.nan)

    run_after_each_batch(monkeypatch, corrupt_first_transcoder)
    for arguments in (command, ["train", "--resume"]):
        assert main([*arguments, f"--out={tmp_path}", "--json"]) == 1
        output = capsys.readouterr()
        reports = json.loads(output.out)["runs"]
        assert reports.pop(1) == {"run": str(tmp_path / "transcoder-0"), "diverged_step": 20}
        assert all("delta_ce" in report for report in reports)
        assert "1 of 4 runs diverged: transcoder-0 (by step 20)" in output.err.splitlines()[-1]
        assert len(trained_steps) == 3 * 40 + 19  # its step 20 raises
    expected = read_weights(uninterrupted_suite)
    del expected["transcoder-0"]
    assert read_weights(tmp_path) == expected
    with pytest.raises(InputError, match="transcoder-0"):
        train_suite(out=tmp_path, resume=True)
    assert sorted(Suite.load(tmp_path)) == sorted(expected)
    train(out=tmp_path / "transcoder-0", resume=True)
    assert main(["train", "--resume", f"--out={tmp_path}"]) == 0
    assert read_weights(tmp_path) == read_weights(uninterrupted_suite)


def test_each_run_logs_to_its_own_wandb_run_in_the_group_of_the_suite(stores, tmp_path, monkeypatch):
    start_run = MagicMock()
    monkeypatch.setattr("sae.dashboards.tracking.start_run", start_run)
    train_suite(stores, tmp_path / "grid", l0=4, **SMALL_SETTINGS | {"wandb": True})
    assert sorted(call.args[0].name for call in start_run.call_args_list) == ["resid-0", "resid-1"]
    assert all("grid" in [*call.args, *call.kwargs.values()] for call in start_run.call_args_list)


def test_a_suite_is_refused_where_one_of_its_runs_would_fit(command, tmp_path, monkeypatch, capsys):
    wide_command = [*command, "--width=20000", "--device=cpu", f"--out={tmp_path}"]
    monkeypatch.setattr(listeners.MetricsLogger, "__call__", MagicMock(side_effect=InputError("training started")))
    matrix_bytes = 4 * 20_000 * 32
    with monkeypatch.context() as patch:
        patch.setattr(devices, "get_host_memory_limit", lambda: RUNTIME_BYTES + 22 * matrix_bytes)
        assert main(wide_command) == 1
        line = capsys.readouterr().err.splitlines()[-1]
        assert all(part in line for part in ("4 dictionaries", "shuffle buffer", "model", "GB of memory", "--width"))
        assert main([*wide_command, "--layer=0", "--site=resid", f"--out={tmp_path / '.one'}"]) == 1
        assert "training started" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=29 * matrix_bytes))
    assert main(wide_command) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert "needs 76.8 MB of disk" in line and "several suites" in line
    assert [path.name for path in tmp_path.iterdir()] == [".one"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--layer", "0", "0"], "distinct"),
        (["--layer", "0", "7"], "layer 7 is out of range"),
        (["--l0", "4", "48"], "below the width"),
        (["--l0", "4", "many"], "many"),
        (["--l0", "4", "8", "--l1=0.1"], "the same dictionary"),
        (["--activations=x.npy"], "--layer applies"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, capsys, flags, cause):
    assert main([*command, *flags, f"--out={tmp_path / 'suite'}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "suite").exists()


def test_an_existing_suite_is_never_changed(command, uninterrupted_suite, capsys):
    record = (uninterrupted_suite / "suite.json").read_bytes()
    causes = {
        "already holds a suite": command,
        "started with --width 48, not 64": ["train", "--resume", "--width=64"],
        "started with --l0 4.0, not 5.0": ["train", "--resume", "--l0=5"],
        "started with the runs resid-0, ": ["train", "--resume", "--site=mlp"],
    }
    for cause, arguments in causes.items():
        assert main([*arguments, f"--out={uninterrupted_suite}"]) == 1
        assert cause in capsys.readouterr().err
    assert main([*command, f"--out={uninterrupted_suite / 'resid-0'}", "--resume"]) == 1
    assert "holds no suite" in capsys.readouterr().err
    assert (uninterrupted_suite / "suite.json").read_bytes() == record


@pytest.mark.parametrize(("text", "cause"), [("{", "is damaged"), ('{"version": 2}', "format version 2")])
def test_an_unreadable_suite_record_is_named(tmp_path, text, cause):
    (tmp_path / "suite.json").write_text(text)
    with pytest.raises(InputError, match=f"suite.json.*{cause}"):
        train_suite(out=tmp_path, resume=True)


def test_train_points_to_train_suite(stores, uninterrupted_suite):
    for settings in ({"layer": "all"}, {"l0": [4, 8]}, {"activations": stores}, {"out": uninterrupted_suite}):
        with pytest.raises(InputError, match="use train_suite"):
            train(**settings)


def test_train_suite_needs_an_output_directory_and_a_model(stores, tmp_path):
    with pytest.raises(InputError, match="out is required"):
        train_suite(stores)
    with pytest.raises(InputError, match="an array names no model"):
        train_suite(np.ones((100, 4)), tmp_path, l0=[1, 2])
    with pytest.raises(InputError, match="give --model"):
        train_suite(out=tmp_path, layer="all")
