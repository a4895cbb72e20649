"""Which runs of a suite's directory are opened, and in which order."""

import pytest

from sae import InputError, Scope, Suite
from sae.cli import main
from sae.runs.directory import RunDirectory
from sae.runs.record import RunRecord
from sae.runs.suite_directory import SuiteRecord, write_suite_record
from sae.runs.suite_layout import find_runs


def write_run(path, has_dictionary=True, finished=True, diverged_step=None):
    RunDirectory(path).write_record(RunRecord({}, "source", finished, diverged_step=diverged_step))
    if has_dictionary:
        (path / "cfg.json").write_text("{}")


def list_run_names(directory):
    return [path.name for path in find_runs(directory)]


def test_numbers_in_names_are_sorted_by_value(tmp_path, capsys):
    names = ["resid-2-l0-4", "resid-2-l0-4.5", "resid-2-l0-16", "resid-2-l0-128", "resid-10-l0-4"]
    write_suite_record(tmp_path, SuiteRecord({}, names))
    for name in names:
        write_run(tmp_path / name)
    assert list_run_names(tmp_path) == names
    assert capsys.readouterr().err == ""


def test_a_diverged_run_is_named_and_omitted_even_if_it_has_the_dictionary_of_a_checkpoint(tmp_path, capsys):
    write_suite_record(tmp_path, SuiteRecord({}, ["resid-0", "resid-1", "resid-2"]))
    write_run(tmp_path / "resid-0")
    write_run(tmp_path / "resid-1", finished=False, diverged_step=20)
    write_run(tmp_path / "resid-2", has_dictionary=False, finished=False, diverged_step=10)
    assert list_run_names(tmp_path) == ["resid-0"]
    assert capsys.readouterr().err == "runs that diverged are omitted: resid-1, resid-2\n"


def test_an_unfinished_suite_gives_its_resume_command(tmp_path, capsys):
    write_suite_record(tmp_path, SuiteRecord({}, ["resid-0", "resid-1", "resid-2"]))
    with pytest.raises(InputError, match=r"3 of 3 runs have not finished training; continue with: sae train --resume"):
        Suite.load(tmp_path)
    write_run(tmp_path / "resid-0")
    write_run(tmp_path / "resid-1", finished=False)
    assert list_run_names(tmp_path) == ["resid-0", "resid-1"]
    assert "2 of 3 runs have not finished training" in capsys.readouterr().err


def test_damaged_records_do_not_hide_a_dictionary(tmp_path):
    write_run(tmp_path / "resid-0")
    (tmp_path / "suite.json").write_text("{")
    (tmp_path / "resid-0" / "train.json").write_text("{")
    assert list_run_names(tmp_path) == ["resid-0"]


def test_an_operation_on_one_run_refuses_a_suite_and_writes_nothing_into_it(tmp_path, capsys):
    write_run(tmp_path / "resid-0")
    with pytest.raises(InputError, match="is a suite"):
        Scope.load(tmp_path)
    assert main(["steer", str(tmp_path), "--prompt", "The", "--clamp", "1=2", "--no-wandb"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"takes one run; name one, such as {tmp_path / 'resid-0'}")
    assert [path.name for path in tmp_path.iterdir()] == ["resid-0"]
