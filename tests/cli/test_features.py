import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sae import Scope
from sae.cli import main

VERSION_1_RUN = Path(__file__).parents[1] / "fixtures" / "features-v1"


@pytest.fixture
def run_command(tiny_run, capsys):
    """Run `sae features` on `tiny_run`, and return the captured output."""

    def run_features(*args, expected_exit_code=0):
        assert main(["features", str(tiny_run), *map(str, args)]) == expected_exit_code
        return capsys.readouterr()

    return run_features


def test_the_command_gives_the_results_of_the_python_api(run_command, tiny_run, corpus):
    result = json.loads(run_command("--data", corpus, "--tokens", 2000, "--no-wandb", "--json").out)
    scope = Scope.load(tiny_run)
    page_path = tiny_run / "dashboard" / "index.html"
    assert result == {"features": 128, "live": len(scope.features.live_ids), "tokens": 2000, "page": str(page_path)}
    feature = scope.search("the bridge")[0]
    assert json.loads(run_command("--search", "the bridge", "--json").out)["features"][0]["id"] == feature.id
    assert run_command("--search", "the bridge").out.splitlines()[1].split()[0] == str(feature.id)
    assert json.loads(run_command("--show", feature.id, "--json").out)["max_activation"] == feature.max_activation
    assert run_command("--show", feature.id).out == f"{feature}\n"
    assert json.loads(run_command("--inspect", "A dog", "--json").out)["tokens"][-1]["token"] == " dog"

    shutil.rmtree(page_path.parent)
    stdout, stderr = run_command()
    assert page_path.exists()
    assert str(page_path) in stdout
    assert f"feature {scope.features.suggested_ids[0]} " in stderr
    assert not (tiny_run / "wandb").exists()


def test_control_characters_in_the_corpus_are_escaped(run_command, tmp_path, monkeypatch):
    text = "\x1b]0;x\x07 [red]\x9b2J\u202e\r"
    data_path = tmp_path / "control_characters.jsonl"
    data_path.write_text(json.dumps({"body": text}))
    output = run_command("--data", data_path, "--column", "body", "--no-wandb").err
    monkeypatch.setenv("FORCE_COLOR", "1")
    output += "".join(run_command("--show", id).out for id in range(12))
    output += run_command("--inspect", text).out
    assert r"\x1b" in output
    assert "\x1b[" in output  # the command's own colours
    assert not any(sequence in output for sequence in ("\x1b]", "\x07", "\x9b", "\u202e", "\r"))


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ([], "has no feature index"),
        (["--show", 1], "has no feature index"),
        (["--search", "cat"], "has no feature index"),
        (["--show", 1, "--search", "cat"], "one of --show and --search"),
        (["--data", "self", "--inspect", "cat"], "one of --data and --inspect"),
        (["--tokens", 5], "needs --data"),
        (["--artifact", "--no-wandb"], "cannot be combined with --no-wandb"),
        (["--artifact", "--show", 1], "cannot be combined with --show"),
    ],
)
def test_invalid_options_give_a_one_line_error(run_command, args, expected_message):
    stdout, stderr = run_command(*args, expected_exit_code=1)
    assert not stdout
    assert expected_message in stderr
    assert len(stderr.splitlines()) == 1


def test_a_model_of_another_hidden_size_gives_a_one_line_error(run_command, save_model, corpus):
    stderr = run_command("--data", corpus, "--model", save_model("gpt2", hidden_size=16), expected_exit_code=1).err
    assert "size 16" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr


@pytest.mark.parametrize(("flags", "expected_prefix"), [(["--show", "1"], "feature 1"), ([], "features ")])
def test_showing_a_feature_or_rewriting_the_page_does_not_import_torch(tmp_path, flags, expected_prefix):
    args = ["features", str(shutil.copytree(VERSION_1_RUN, tmp_path / "run")), *flags]
    script = f"import sys, sae.cli; sae.cli.main({args}); print('torch' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.startswith(expected_prefix)
    assert process.stdout.splitlines()[-1] == "False"


@pytest.mark.parametrize(("id", "exit_code", "expected_prefix"), [("1", 0, "feature 1"), ("99999", 1, "sae: error")])
def test_the_process_flushes_its_output_and_sets_its_exit_code(id, exit_code, expected_prefix):
    command = [sys.executable, "-m", "sae", "features", VERSION_1_RUN, "--show", id]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == exit_code
    assert (process.stdout + process.stderr).startswith(expected_prefix)
