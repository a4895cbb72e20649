import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sae import SAE, InputError, distributed
from sae.analysis.result_directory import lock_result_directory
from sae.files import PARTIAL_PREFIX
from sae.runs.directory import RunDirectory
from sae.runs.evaluation import EvaluationRecord
from sae.runs.record import RunRecord

EVALUATION = EvaluationRecord({"l0": 3.5, "ce_recovered": None, "tokens": 9}, data="a", precision="bf16")


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path)


def test_concurrent_jobs_get_a_result_directory_each_and_empty_ones_are_removed(directory):
    with (
        directory.create_result_directory("sweeps", "7-") as first,
        directory.create_result_directory("sweeps", "7-") as second,
    ):
        assert (first.name, second.name) == ("7-1", "7-2")
        (second / "sweep.json").touch()
    assert list((directory.path / "sweeps").iterdir()) == [second]


def test_an_interrupt_leaves_no_partial_result(directory):
    with (
        pytest.raises(KeyboardInterrupt),
        directory.create_result_directory("sweeps") as result_directory,
        lock_result_directory(result_directory, ("sweep.json", "sweep.png")),
    ):
        (result_directory / "sweep.png").touch()
        raise KeyboardInterrupt
    assert not list((directory.path / "sweeps").iterdir())


def test_a_result_directory_that_cannot_be_created_suggests_the_out_flag(directory):
    (directory.path / "probes").touch()
    with pytest.raises(InputError, match="give --out"), directory.create_result_directory("probes"):
        pass


def test_an_evaluation_names_its_weights_and_its_numbers_are_read_back(tiny_run):
    directory = RunDirectory(tiny_run)
    assert directory.read_evaluation() == {}
    directory.write_evaluation(EVALUATION, SAE.load(tiny_run))
    expected = {"version": 2, "dictionary": directory.get_dictionary_fingerprint(), "data": "a", "precision": "bf16"}
    assert json.loads((tiny_run / "eval.json").read_text()).items() >= (expected | EVALUATION.metrics).items()
    assert directory.read_evaluation() == {"l0": 3.5, "tokens": 9, "held_out": False, "data": "a"}


def test_a_truncated_evaluation_is_named_once_with_its_remedy_and_is_replaced(tiny_run, capsys):
    directory = RunDirectory(tiny_run)
    (tiny_run / "eval.json").write_text('{"l0": 3')
    assert directory.read_evaluation() == directory.read_evaluation() == {}
    (line,) = capsys.readouterr().err.splitlines()
    assert "eval.json is damaged" in line and "sae eval" in line
    directory.write_evaluation(EVALUATION, SAE.load(tiny_run))
    assert directory.read_evaluation()["l0"] == 3.5


def test_an_evaluation_is_stale_after_one_weight_changes_but_not_after_a_note(tiny_run):
    directory = RunDirectory(tiny_run)
    sae = SAE.load(tiny_run).requires_grad_(False)
    directory.write_evaluation(EVALUATION, sae)
    sae.metadata = {"note": "reviewed"}
    sae.origin = replace(sae.origin, model="moved")
    sae.save(tiny_run)
    assert directory.read_evaluation()["l0"] == 3.5
    sae.W_dec[77, 13] += 0.01
    sae.save(tiny_run)
    assert directory.read_evaluation() == {}


def test_an_evaluation_of_version_1_opens_until_its_dictionary_is_replaced(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", tmp_path / "run")
    content = {"version": 1, "l0": 2.5, "ce_recovered": None, "tokens": 300, "data": "the text", "precision": "fp32"}
    (run / "eval.json").write_text(json.dumps(content))
    assert RunDirectory(run).read_evaluation() == {"l0": 2.5, "tokens": 300, "held_out": False, "data": "the text"}
    sae = SAE.load(run).requires_grad_(False)
    sae.b_dec += 1
    sae.save(run)
    assert RunDirectory(run).read_evaluation() == {}


def test_the_explained_variance_of_version_1_is_read_as_that_of_all_tokens(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", tmp_path / "run")
    (run / "eval.json").write_text(json.dumps({"version": 1, "explained_variance": 0.92, "tokens": 300}))
    evaluation = RunDirectory(run).read_evaluation()
    assert evaluation["explained_variance_all"] == 0.92 and "explained_variance" not in evaluation


def test_an_evaluation_that_cannot_be_written_only_gives_a_message(tiny_run, capsys):
    (tiny_run / "eval.json").mkdir()
    RunDirectory(tiny_run).write_evaluation(EVALUATION, SAE.load(tiny_run))
    assert "eval.json was not written" in capsys.readouterr().err


def test_a_new_dictionary_removes_the_previous_evaluation(tiny_run):
    directory = RunDirectory(tiny_run)
    directory.write_evaluation(EVALUATION, SAE.load(tiny_run))
    directory.write_dictionary(SAE.load(tiny_run))
    assert not (tiny_run / "eval.json").exists()


def test_an_incomplete_last_log_line_is_skipped_with_a_message(directory, capsys):
    assert directory.read_metrics_log() == []
    directory.append_metrics({"step": 10})
    directory.append_metrics({"step": 20})
    with (directory.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    assert directory.read_metrics_log() == [{"step": 10}, {"step": 20}]
    assert capsys.readouterr().err.count("metrics.jsonl is truncated") == 1


def test_a_failed_write_keeps_the_previous_file(directory):
    with directory.write_file("dashboard/index.html") as temporary_path:
        temporary_path.write_text("first")
    with pytest.raises(OSError, match="disk full"), directory.write_file("dashboard/index.html") as temporary_path:
        temporary_path.write_text("second")
        raise OSError("disk full")
    assert [path.read_text() for path in (directory.path / "dashboard").iterdir()] == ["first"]


def test_locking_removes_the_temporary_files_of_killed_writers(directory):
    for parent in (".", "dashboard", "dashboard/data-1-0123"):
        (directory.path / parent / f"{PARTIAL_PREFIX}x").mkdir(parents=True)
    with directory.lock():
        assert not list(directory.path.rglob(f"{PARTIAL_PREFIX}*"))


def test_only_rank_0_writes(tiny_run, monkeypatch):
    sae = SAE.load(tiny_run)
    directory = RunDirectory(tiny_run / "other")
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    with directory.lock(), directory.write_file("wandb/run.json") as temporary_path:
        temporary_path.write_text("{}")
        directory.write_record(RunRecord({}, "fingerprint", finished=False))
        directory.append_metrics({"step": 10})
        directory.write_dictionary(sae)
        directory.write_evaluation(EVALUATION, sae)
    assert not directory.path.exists()


def test_writing_a_file_and_reading_the_fingerprint_do_not_import_torch(tiny_run):
    code = (
        "import sys\n"
        "from sae.runs.directory import RunDirectory\n"
        "directory = RunDirectory(sys.argv[1])\n"
        "with directory.lock(), directory.write_file('page.html') as path:\n"
        "    path.write_text(directory.get_dictionary_fingerprint())\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tiny_run], check=True)
    assert (tiny_run / "page.html").read_text() == RunDirectory(tiny_run).get_dictionary_fingerprint()
