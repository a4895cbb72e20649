import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae import InputError, Sweep
from sae.analysis.steering import sweep as sweep_module
from sae.analysis.steering.generation import Continuation
from sae.analysis.steering.generation_metrics import compute_keyword_rate, score_continuations

PROMPTS = ["The cat sees the bridge", "A dog"]
SMALL_SWEEP = {"samples": 4, "max_new_tokens": 6}
VERSION_1_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "sweep-v1"


def test_scores_equal_those_of_plain_transformers(scope, tiny_model):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    continuations = [
        Continuation([0, 50, 60], [70, 80, 70, 80, 70]),
        Continuation([0], [300, 0]),
        Continuation([0, 9, 8, 7, 6, 5], [0]),
    ]
    scope.sae.b_enc[3] = 2.0
    total_loss = 0.0
    total_peak_activation = 0.0
    for prompt_ids, new_ids in continuations:
        labels = torch.tensor([[-100] * len(prompt_ids) + new_ids])
        output = model(torch.tensor([prompt_ids + new_ids]), labels=labels, output_hidden_states=True)
        total_loss += output.loss.item() * len(new_ids)
        codes = (output.hidden_states[1][0] @ scope.sae.encoder[3] + 2.0).relu()
        total_peak_activation += (codes * (labels[0] > 0)).max().item()
    scores = score_continuations(scope.language_model, scope.sae, 3, continuations)
    assert scores["perplexity"] == pytest.approx(math.exp(total_loss / 8), rel=1e-4)
    assert scores["activation"] == pytest.approx(total_peak_activation / 3, rel=1e-4)
    assert scores["repetition"] == 2 / 5


def test_keywords_match_whole_words_in_any_case():
    assert compute_keyword_rate(["At WAR.", "two wars", "toward a warm day", "I like C++!"], ["war", "c++"]) == 0.75


def test_a_sweep_has_each_method_at_each_strength_and_saves_it(scope):
    sweep = scope.sweep(3, PROMPTS, [9.0, 2.0], examples=["The river"], keywords=["the"], **SMALL_SWEEP)
    methods = ["feature", "random", "mean difference"]
    assert [(row["method"], row["strength"]) for row in sweep.table] == [
        ("none", 0.0), *((method, strength) for method in methods for strength in (2.0, 9.0))
    ]  # fmt: skip
    assert sweep.rows[0]["texts"] == scope.generate(PROMPTS * 2, seed=0, max_new_tokens=6)
    assert sweep.rows[2]["texts"] == scope.generate(PROMPTS * 2, {3: 9.0}, seed=0, max_new_tokens=6)
    assert Sweep.load(sweep.directory) == sweep
    assert sweep.dictionary == scope.sae.fingerprint
    assert scope.language_model.matches_fingerprint(sweep.model_fingerprint)
    assert (sweep.directory / "sweep.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="already holds"):
        scope.sweep(3, PROMPTS, out=sweep.directory)
    second_sweep = scope.sweep(3, PROMPTS, controls=False, **SMALL_SWEEP)
    assert second_sweep.directory != sweep.directory
    assert {row["method"] for row in second_sweep.table} == {"none", "feature"}


def test_the_controls_have_the_features_norm_and_the_examples_direction(scope, monkeypatch):
    clamps = []
    generate_continuations = sweep_module.generate_continuations

    def record_clamp(model, sae, prompt_ids, clamp, *arguments):
        clamps.append(clamp)
        return generate_continuations(model, sae, prompt_ids, clamp, *arguments)

    def compute_mean_output(input_ids):
        return scope.model(input_ids, output_hidden_states=True).hidden_states[1][0, 1:].mean(0)

    def tokenize_text(text):
        return torch.tensor([[0, *scope.tokenizer(text).input_ids]])

    monkeypatch.setattr(sweep_module, "generate_continuations", record_clamp)
    scope.sae.decoder *= 3
    scope.sweep(3, "A dog", [2.0], examples=["The river"], samples=1, max_new_tokens=1, temperature=0)
    baseline_ids = scope.model.generate(tokenize_text("A dog"), max_new_tokens=1)
    difference = compute_mean_output(tokenize_text("The river")) - compute_mean_output(baseline_ids)
    *_, random_clamp, difference_clamp = clamps
    assert float(random_clamp.shift.norm()) == pytest.approx(6.0)
    torch.testing.assert_close(difference_clamp.shift, 6 * difference / difference.norm())


@pytest.mark.parametrize(("perplexity", "repetition", "best"), [(11, 0.05, 2.0), (25, 0.0, None), (2, 0.6, None)])
def test_neither_noise_nor_a_loop_is_fluent(scope, monkeypatch, perplexity, repetition, best):
    scores = iter([{"perplexity": 10, "repetition": 0.0}, {"perplexity": perplexity, "repetition": repetition}])
    monkeypatch.setattr(sweep_module, "score_continuations", lambda *args: score_continuations(*args) | next(scores))
    monkeypatch.setattr(Sweep, "save", lambda _: None)
    assert scope.sweep(3, PROMPTS, [2.0], controls=False, **SMALL_SWEEP).best == best


@settings(deadline=None, derandomize=True)
@given(st.floats(0.02, 100))
def test_the_search_ends_within_a_quarter_of_the_limit(limit):
    strengths = []

    def measure_strength(strength):
        strengths.append(strength)
        return strength < limit

    sweep_module.search_fluency_limit(measure_strength, 1.0)
    assert len(strengths) == len(set(strengths)) <= 10
    assert max(strength for strength in strengths if strength < limit) >= limit / 1.27


def test_best_stops_at_the_first_disfluent_strength():
    rows = [
        {"method": "feature", "strength": 1, "fluent": True},
        {"method": "feature", "strength": 2, "fluent": False},
        {"method": "feature", "strength": 3, "fluent": True},
        {"method": "random", "strength": 1.5, "fluent": True},
    ]
    assert Sweep(0, [], {}, rows).best == 1


def test_a_sweep_prints_plots_and_saves_a_copy(tmp_path):
    sweep = Sweep.load(VERSION_1_DIRECTORY)
    header, *lines, summary = repr(sweep).splitlines()
    assert header.split() == list(sweep.table[0])
    assert [line.split("  ")[0] for line in lines] == [row["method"] for row in sweep.rows]
    assert all(f"{row['perplexity']:.2f}" in line for row, line in zip(sweep.rows, lines, strict=True))
    assert summary.startswith(f"strongest fluent value of feature {sweep.feature}")
    assert len(sweep.plot().axes) == len(sweep.metric_names)
    sweep.save(tmp_path / "copy")
    assert Sweep.load(tmp_path / "copy").rows == sweep.rows


def test_a_version_1_sweep_opens(tmp_path):
    sweep = Sweep.load(VERSION_1_DIRECTORY)
    stored = json.loads((VERSION_1_DIRECTORY / "sweep.json").read_text())
    assert sweep.best == stored["best"]
    assert "random" in str(sweep)
    assert (sweep.rows, sweep.dictionary) == (stored["rows"], None)
    (tmp_path / "sweep.json").write_text(json.dumps(stored | {"version": 99}))
    with pytest.raises(InputError, match="version 99"):
        Sweep.load(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [{"feature": 128}, {"prompts": []}, {"strengths": []}, {"strengths": [math.nan]}, {"examples": [""]},
     {"keywords": [" "]}, {"samples": 0}, {"max_new_tokens": 999}, {"top_p": math.nan}],
)  # fmt: skip
def test_invalid_arguments_are_refused_before_anything_is_written(scope, arguments):
    with pytest.raises(InputError):
        scope.sweep(**{"feature": 3, "prompts": PROMPTS} | arguments)
    assert not (scope.run / "sweeps").exists()


def test_a_sweep_refuses_to_score_on_a_steered_model(scope):
    with scope.clamp({1: 2.0}), pytest.raises(InputError, match="unsteered"):
        scope.sweep(3, PROMPTS)
