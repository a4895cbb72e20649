import json
import runpy
from pathlib import Path

import pytest

from sae import Scope
from sae.cli import main

SHORT_GENERATION = ["--max-new-tokens", "6", "--device", "cpu"]


@pytest.fixture
def run_steer(tiny_run, capsys):
    def run_steer(*flags):
        exit_code = main(["steer", str(tiny_run), "--prompt", "The cat", *flags])
        return exit_code, *capsys.readouterr()

    return run_steer


def test_the_command_matches_the_python_api(run_steer, tiny_run, corpus):
    scope = Scope.load(tiny_run, device="cpu")
    scope.index(corpus, tokens=1000)
    flags = ["--prompt", "A dog", "--clamp", "3=4x", "4=0", "--clamp", "5=8.5", "--add", "6=-2", "--seed", "7"]
    result = json.loads(run_steer(*flags, "--top-k", "5", "--json", *SHORT_GENERATION)[1])
    prompts = ["The cat", "A dog"]
    settings = {"seed": 7, "top_k": 5, "max_new_tokens": 6}
    clamp = {3: 4 * scope.features[3].max_activation, 4: 0, 5: 8.5}
    assert result["steered"] == scope.generate(prompts, clamp, {6: -2}, **settings)
    assert result["baseline"] == scope.generate(prompts, **settings) != result["steered"]


def test_the_texts_are_printed_side_by_side_and_escaped(run_steer):
    exit_code, stdout, _ = run_steer("--prompt", "[red]\x1b[2J", "--clamp", "3=8")
    assert exit_code == 0
    assert any(line.count("[red]\\x1b[2J") == 2 for line in stdout.splitlines())
    assert "\x1b" not in stdout


def test_a_sweep_is_saved_and_logged_to_wandb(run_steer, tmp_path):
    flags = ["--sweep", "3", "--strengths", "1", "5", "--examples", "A dog", "--keywords", "the"]
    result = json.loads(run_steer(*flags, "--out", str(tmp_path / "s"), "--json", *SHORT_GENERATION)[1])
    assert result["best"] == json.loads((tmp_path / "s" / "sweep.json").read_text())["best"]
    (table,) = (tmp_path / "s").glob("wandb/offline-*/files/media/table/sweep*.json")
    assert json.loads(table.read_text())["data"] == [list(row.values()) for row in result["table"]]
    assert len(result["table"]) == 7
    assert list((tmp_path / "s").glob("wandb/offline-*/files/media/images/*.png"))


def test_a_sweep_prints_its_table_and_runs_without_wandb(run_steer, tiny_run):
    assert (
        "strongest fluent value of feature 3"
        in run_steer("--sweep", "3", "--strengths", "1", "--no-wandb", *SHORT_GENERATION)[1]
    )
    assert sorted(path.name for path in (tiny_run / "sweeps" / "3-1").glob("[!.]*")) == ["sweep.json", "sweep.png"]


def test_the_run_remembers_no_wandb(run_steer, tmp_path):
    assert run_steer("--clamp", "3=1", "--no-wandb", *SHORT_GENERATION)[0] == 0
    assert run_steer("--sweep", "3", "--strengths", "1", "--out", str(tmp_path / "s"), *SHORT_GENERATION)[0] == 0
    assert not list(tmp_path.rglob("offline-*"))


@pytest.mark.parametrize("upload_text", [False, True])
def test_prompts_and_texts_go_online_only_when_asked(run_steer, online_tables, upload_text):
    run_steer("--sweep", "3", "--strengths", "1", *SHORT_GENERATION, *["--upload-text"] * upload_text)
    assert set(online_tables) == ({"sweep", "texts"} if upload_text else {"sweep"})


def test_attribution_lists_the_ranked_features(run_steer, tiny_run):
    attributions = Scope.load(tiny_run).attribute("The cat", ".", ",")
    flags = ["--attribute", ".", "--versus", ","]
    features = json.loads(run_steer(*flags, "--json")[1])["features"]
    assert [feature["id"] for feature in features] == [attribution.id for attribution in attributions]
    assert run_steer(*flags)[1].splitlines()[1].split()[0] == str(attributions[0].id)


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "give one of"), (["--clamp", "3"], "ID=VALUE"), (["--clamp"], "ID=VALUE"), (["--clamp", "a=1"], "ID=VALUE"),
     (["--clamp", "3=1", "3=2"], "twice"), (["--clamp", "128=1"], "0 to 127"), (["--clamp", "3=nan"], "finite"),
     (["--clamp", "3=4x"], "sae features"), (["--clamp", "3=1", "--sweep", "3"], "give one of"),
     (["--clamp", "3=1", "--keywords", "a"], "requires --sweep"), (["--clamp", "3=1", "--chat"], "chat template")],
)  # fmt: skip
def test_invalid_input_gets_one_line(run_steer, flags, message):
    exit_code, stdout, stderr = run_steer(*flags)
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert message in stderr


def test_the_script_runs_a_whole_experiment(tiny_run, corpus, capsys, monkeypatch):
    monkeypatch.setattr("sae.dashboards.steering.log_sweep", lambda _: None)
    monkeypatch.setattr("sae.analysis.steering.sweep.search_fluency_limit", lambda measure, strength: measure(strength))
    Scope.load(tiny_run).index(corpus, tokens=1000)
    runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "steer_concept.py"))["main"](tiny_run, "the bridge")
    stdout = capsys.readouterr().out
    assert "strongest fluent value" in stdout
    assert "Last week we" in stdout
