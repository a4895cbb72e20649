import json
import random
from pathlib import Path
from unittest.mock import Mock

import pytest

from sae import Scope
from sae.cli import main
from sae.files import lock_directory

WORDS = {"NA": ["cat", "dog", "bird"], "007": ["bridge", "city", "garden"]}


def write_task(path, text_count, header="text,label"):
    rng = random.Random(text_count)
    rows = [f"The {' '.join(rng.choices(WORDS[label], k=6))},{label}" for label in list(WORDS) * (text_count // 2)]
    path.write_text("\n".join([header, *rows]))
    return str(path)


def test_the_required_arguments_print_save_and_log(tiny_run, tmp_path, capsys):
    (tiny_run / "probes" / "1").mkdir(parents=True)
    assert main(["probe", str(tiny_run), "--train", write_task(tmp_path / "a.csv", 40)]) == 0
    assert "majority class" in capsys.readouterr().out
    output_directory = tiny_run / "probes" / "2"
    assert (output_directory / "probe.png").is_file()
    tables = {path.name.split("_")[0] for path in output_directory.glob("wandb/*/files/media/table/*.json")}
    assert tables == {"results", "carriers", "learning"}

    assert (
        main(["probe", str(tiny_run), "--saved", str(output_directory), "--classify", "The dog cat bird cat \x1b"]) == 0
    )
    line = capsys.readouterr().out
    assert line.startswith("NA")
    assert line.endswith("\\x1b\n")


def test_the_json_report_equals_the_python_result(tiny_run, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    for name, text_count in {"train": 30, "dev": 10}.items():
        write_task(tmp_path / "data" / f"{name}.csv", text_count, "sentence,kind")
    data = str(tmp_path / "data")
    output_directory = tmp_path / "out"
    flags = "--text-column sentence --label-column kind --test-split dev --pooling max --seed 3 --no-wandb --json"
    args = ["probe", str(tiny_run), "--train", data, "--test", data, "--out", str(output_directory), *flags.split()]
    assert main([*args, "--classify", "The city bridge city garden"]) == 0
    report = json.loads(capsys.readouterr().out)
    train = write_task(tmp_path / "a.csv", 30)
    test = write_task(tmp_path / "b.csv", 10)
    assert report["results"] == Scope.load(tiny_run).probe(train, test=test, pooling="max", seed=3).results
    assert report["texts"] == {"train": 30, "test": 10}
    assert report["predictions"][0]["label"] == "007"
    assert not (output_directory / "wandb").exists()

    assert main(args) == 1
    assert "already holds a probe" in capsys.readouterr().err


def test_the_output_directory_is_locked_once(tiny_run, tmp_path, monkeypatch):
    lock_spy = Mock(wraps=lock_directory)
    monkeypatch.setattr("sae.analysis.result_directory.lock_directory", lock_spy)
    assert main(["probe", str(tiny_run), "--train", write_task(tmp_path / "a.csv", 10), "--no-wandb"]) == 0
    lock_spy.assert_called_once_with(tiny_run / "probes" / "1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give either --train"),
        ("--saved x", "--saved requires --classify"),
        ("--saved x --classify y", "holds no saved probe"),
        ("--train a.csv --test b.csv", "b.csv, row 3: the label '7' is not in the training data"),
        ("--train a.csv --label-column kind", "no column 'kind'"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_result(tiny_run, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path / "a.csv", 10)
    (tmp_path / "b.csv").write_text("text,label\na,007\nb,7\n")
    assert main(["probe", str(tiny_run), *flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not list(tiny_run.glob("probes/*"))


def test_the_run_remembers_no_wandb(tiny_run, tmp_path):
    args = ["probe", str(tiny_run), "--train", write_task(tmp_path / "a.csv", 10)]
    assert main([*args, "--no-wandb"]) == 0
    assert main([*args, "--out", str(tmp_path / "out")]) == 0
    assert not list(tmp_path.rglob("offline-*"))


@pytest.mark.parametrize("upload_text", [False, True])
def test_labels_and_tokens_go_online_only_when_asked_and_stay_text(tiny_run, tmp_path, online_tables, upload_text):
    path = Path(write_task(tmp_path / "a.csv", 20))
    path.write_text(path.read_text().replace(",NA", ",=SUM(A1)").replace(",007", ",a\x1bb"))
    assert main(["probe", str(tiny_run), "--train", str(path), *["--upload-text"] * upload_text]) == 0
    columns = online_tables["carriers"]
    assert columns["auroc"]
    assert ("top_tokens" in columns) == upload_text
    assert set(columns.get("class", [])) == ({"'=SUM(A1)", "a\\x1bb"} if upload_text else set())
