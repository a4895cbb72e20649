"""The metrics, against dense arithmetic and plain transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.progress import Progress
from sklearn.metrics import r2_score
from transformers import AutoModelForCausalLM

from sae import SAE, InputError, Scope
from sae.analysis import cross_entropy, token_sampling
from sae.analysis.metrics import evaluate_dictionaries, find_quality_problems, measure
from sae.cli import main
from sae.harvest.held_out import HeldOutData
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel

TEXTS = ["The cat sees the bridge near the sea.", "A dog likes a café<|endoftext|>My sister paints", "The", "A dog"]


@torch.no_grad()
def run_dense_dictionary(sae, x):
    codes = (x @ sae.encoder.T + sae.b_enc).relu()
    return codes, codes @ sae.decoder + sae.b_dec


def compute_expected_metrics(sae, inputs, targets, is_ordinary=slice(None)):
    codes, reconstruction = run_dense_dictionary(sae, inputs)
    ordinary = targets[is_ordinary], reconstruction[is_ordinary]
    return {
        "l0": float((codes > 0).sum() / len(inputs)),
        "explained_variance": r2_score(*ordinary, multioutput="variance_weighted"),
        "explained_variance_all": r2_score(targets, reconstruction, multioutput="variance_weighted"),
        "explained_variance_nondominant": r2_score(*ordinary, multioutput="variance_weighted"),
        "outlier_fraction": 1 - len(ordinary[0]) / len(inputs),
        "dead_fraction": float((codes == 0).all(0).float().mean()),
        "tokens": len(inputs),
    }


def create_projection(dimension_count):
    """A dictionary that reconstructs the first `dimension_count` of 32 dimensions exactly, and the others as 0."""
    directions = torch.cat([torch.eye(32)[:dimension_count], -torch.eye(32)[:dimension_count]])
    return SAE(directions, torch.zeros(len(directions)), directions, torch.zeros(32))


def evaluate_dictionary(model, sae, data, token_count):
    [evaluation] = evaluate_dictionaries(model, [sae], data, token_count)
    return evaluation


def create_rows(row_count):
    return torch.randn(row_count, 32, generator=torch.Generator().manual_seed(0))


def test_totals_are_divided_and_variance_is_about_the_mean_of_all_batches(tiny_run):
    sae = SAE.load(tiny_run)
    generator = torch.Generator().manual_seed(0)
    batches = [0.8 * torch.randn(5, 32, generator=generator) + 1, 0.3 * torch.randn(90, 32, generator=generator) - 1]
    rows = torch.cat(batches)
    expected = pytest.approx(compute_expected_metrics(sae, rows, rows), rel=1e-3)
    assert measure(sae, batches) == expected
    assert measure(sae, rows.view(5, 19, 32)) == expected
    assert measure(sae, rows.numpy()) == expected
    assert measure(sae, [rows[:0], rows]) == expected
    with pytest.raises(InputError, match="no activations"):
        measure(sae, [])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(batch_size=st.integers(7, 600), seed=st.integers(0, 99), is_sorted=st.booleans())
def test_outliers_are_reported_separately_in_any_batching_and_order(batch_size, seed, is_sorted):
    sae = create_projection(8)
    rows = create_rows(600)
    rows[:10, 0] = torch.linspace(25, 90, 10)
    expected = compute_expected_metrics(sae, rows, rows, slice(10, None))
    assert expected["explained_variance_all"] > 0.7 > 0.3 > expected["explained_variance"]
    if not is_sorted:
        rows = rows[torch.randperm(600, generator=torch.Generator().manual_seed(seed))]
    assert measure(sae, rows.split(batch_size)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("center", "deviation"), [(0, 0), (0, 1e-3), (1, 1e-3), (50, 1e-3)])
def test_a_majority_of_nearly_equal_rows_does_not_make_outliers_of_the_others(center, deviation):
    rows = create_rows(1000)
    rows[:600] = center + deviation * rows[:600]
    assert measure(create_projection(8), rows)["outlier_fraction"] == 0


def test_a_few_huge_dimensions_do_not_hide_the_others():
    rows = create_rows(1000)
    rows[:, :3] *= 1000
    metrics = measure(create_projection(3), rows)
    assert metrics["explained_variance"] > 0.9999
    assert metrics["explained_variance_nondominant"] == pytest.approx(0, abs=0.01)
    assert "a few dominant directions" in find_quality_problems(metrics, 3)[0]


@pytest.mark.parametrize("kind", ["3 directions", "10 directions", "shifted cluster"])
def test_dominant_directions_are_excluded_in_any_rotation_and_batching(kind):
    rows = create_rows(6000)
    dominant_count = {"3 directions": 3, "10 directions": 10, "shifted cluster": 1}[kind]
    if kind == "shifted cluster":
        rows[:1800, 0] += 200
    else:
        rows[:, :dominant_count] *= 32
    rotation = torch.linalg.qr(create_rows(32)).Q
    directions = torch.cat([rotation[:16], -rotation[:16]])
    sae = SAE(directions, torch.zeros(32), directions, torch.zeros(32))
    metrics = measure(sae, rows @ rotation)
    expected = (16 - dominant_count) / (32 - dominant_count)
    assert metrics["explained_variance"] > 0.99
    assert metrics["explained_variance_nondominant"] == pytest.approx(expected, abs=0.02)
    assert "a few dominant directions" in find_quality_problems(metrics, None)[0]
    assert measure(sae, (rows @ rotation).split(700)) == pytest.approx(metrics, abs=1e-5)


def test_constant_dimensions_do_not_make_the_others_dominant():
    rows = create_rows(300)
    rows[:, 8:] = 0.1
    expected = 1 - 24 * 0.1**2 / float(rows.var(0, correction=0).sum())
    assert measure(create_projection(8), rows)["explained_variance_nondominant"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"explained_variance": -3.0}, "unusable"),
        ({"explained_variance": float("nan")}, "unusable"),
        ({"l0": 20.0}, "L0 is 20.0, but the target is 32"),
        ({"tokens": 9}, "9 tokens"),
    ],
)
def test_each_quality_problem_is_one_line(changes, message):
    metrics = {"explained_variance": 0.8, "explained_variance_nondominant": 0.78, "l0": 33.0, "tokens": 5000}
    assert find_quality_problems(metrics, 32) == find_quality_problems(metrics | {"l0": 9.0}, None) == []
    (problem,) = find_quality_problems(metrics | changes, 32)
    assert message in problem


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1] + TEXTS[2:]], ids=["special tokens", "plain"])
@pytest.mark.parametrize(("layer", "site"), [(0, "resid"), (1, "resid"), (1, "mlp"), (0, "attn"), (1, "transcoder")])
def test_evaluation_equals_splicing_each_text_alone_into_plain_transformers(
    tiny_run, tiny_model, monkeypatch, layer, site, texts
):
    monkeypatch.setattr(cross_entropy, "LOGIT_CHUNK_POSITIONS", 5)
    model = LanguageModel.load(tiny_model, "cpu")
    sae = SAE.load(tiny_run)
    sae.origin = replace(sae.origin, layer=layer, site=site)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model).eval().requires_grad_(False)
    module = reference.transformer.h[layer].get_submodule({"resid": "", "attn": "attn.c_proj"}.get(site, "mlp"))
    losses = {"ce_clean": [], "ce_spliced": [], "ce_ablated": []}
    clean_rows = []

    def splice_output(_, args, output):
        inputs = (args[0] if site == "transcoder" else output)[content_mask]
        if name == "ce_clean":
            clean_rows.append((inputs, output[content_mask]))
        else:
            output[content_mask] = run_dense_dictionary(sae, inputs)[1] * (name == "ce_spliced")

    module.register_forward_hook(splice_output)
    for text in texts:
        token_ids = torch.tensor([[0, *model.tokenizer(text).input_ids]])
        content_mask = token_ids != 0
        for name in losses:
            logits = reference(token_ids).logits[0, :-1]
            token_losses = torch.nn.functional.cross_entropy(logits, token_ids[0, 1:], reduction="none")
            losses[name].append(token_losses[content_mask[0, :-1]])
    inputs, targets = map(torch.cat, zip(*clean_rows, strict=True))
    expected = compute_expected_metrics(sae, inputs, targets)
    expected |= {name: float(torch.cat(token_losses).mean()) for name, token_losses in losses.items()}
    clean, spliced, ablated = map(expected.get, losses)
    expected |= {"delta_ce": spliced - clean, "ce_recovered": (ablated - spliced) / (ablated - clean)}
    added_losses = {
        text.replace("<|endoftext|>", ""): spliced_losses - clean_losses
        for text, clean_losses, spliced_losses in zip(texts, losses["ce_clean"], losses["ce_spliced"], strict=True)
        if len(clean_losses)
    }
    means = {text: float(token_losses.mean()) for text, token_losses in added_losses.items()}
    expected["delta_ce_median"] = np.median(list(means.values()))

    evaluation = evaluate_dictionary(model, sae, texts, 1000)
    low = evaluation.metrics.pop("delta_ce_low")
    high = evaluation.metrics.pop("delta_ce_high")
    assert evaluation.metrics == pytest.approx(expected, rel=2e-3, abs=1e-5)
    assert min(means.values()) - 1e-4 <= low <= expected["delta_ce"] <= high <= max(means.values()) + 1e-4
    assert [(sequence["text"], sequence["delta_ce"]) for sequence in evaluation.worst_sequences] == [
        (text, pytest.approx(means[text], abs=1e-4))
        for text in sorted(means, key=lambda text: -added_losses[text].sum())
    ]


def test_a_model_without_a_bos_is_evaluated_on_the_tokens_after_the_first(tiny_run, tiny_model):
    model = LanguageModel.load(tiny_model, "cpu")
    sae = SAE.load(tiny_run)
    sae.origin = replace(sae.origin, prepend_bos=False)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model).eval().requires_grad_(False)
    token_ids = torch.tensor(model.tokenize_texts(TEXTS[:1]))
    metrics = evaluate_dictionary(model, sae, TEXTS[:1], 1000).metrics
    assert metrics["tokens"] == token_ids.shape[1] - 1
    assert metrics["delta_ce_low"] is None
    for name in ("ce_clean", "ce_ablated"):
        expected = torch.nn.functional.cross_entropy(reference(token_ids).logits[0, 1:-1], token_ids[0, 2:])
        assert metrics[name] == pytest.approx(float(expected), rel=1e-5)
        reference.transformer.h[0].register_forward_hook(lambda _, args, x: torch.cat([x[:, :1], 0 * x[:, 1:]], 1))


def test_held_out_rows_are_measured_without_a_model():
    sae = create_projection(8)
    rows = create_rows(500)
    evaluation = evaluate_dictionary(None, sae, HeldOutData(rows=rows), 1000)
    assert evaluation.metrics == measure(sae, rows)
    assert evaluate_dictionary(None, sae, HeldOutData(rows=rows), 100).metrics == measure(sae, rows[::5])
    with pytest.raises(InputError, match="needs the dictionary's model"):
        evaluate_dictionary(None, sae, TEXTS, 100)


@pytest.mark.parametrize("lookahead_count", [10**6, 50])
def test_a_progress_total_is_the_token_count_of_the_text_or_unknown(tiny_run, corpus, monkeypatch, lookahead_count):
    monkeypatch.setattr(token_sampling, "MAX_LOOKAHEAD_TOKENS", lookahead_count)
    totals = []
    add_task = Progress.add_task

    def record_total(self, description, total, **options):
        totals.append(total)
        return add_task(self, description, total=total, **options)

    monkeypatch.setattr(Progress, "add_task", record_total)
    scope = Scope.load(tiny_run)
    texts = corpus.read_text(encoding="utf-8").splitlines()[:30]
    token_count = sum(map(len, scope.tokenizer(texts).input_ids))
    assert scope.evaluate(texts)["tokens"] == scope.index(texts).token_count == token_count
    assert totals == [token_count if token_count < lookahead_count else None] * 2


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"intermediate_size": 48}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("mixtral", {"intermediate_size": 48, "num_key_value_heads": 2}),
        ("gemma2", {"intermediate_size": 48, "head_dim": 8, "final_logit_softcapping": 3.0}),
    ],
)
def test_one_shared_ablated_pass_equals_one_per_batch(tiny_run, save_model, corpus, monkeypatch, family, config):
    scope = Scope.load(tiny_run, str(save_model(family, **config)))
    shared = scope.evaluate(corpus, 300)
    monkeypatch.setattr(cross_entropy.CrossEntropyAccumulator, "_compute_shared_ablated_states", lambda *_: {})
    assert shared == pytest.approx(scope.evaluate(corpus, 300), rel=1e-4)


def test_soft_capped_logits_are_never_computed_for_a_whole_batch(tiny_run, save_model, corpus):
    directory = save_model("gemma2", intermediate_size=48, head_dim=8, final_logit_softcapping=3.0)
    model = LanguageModel.load(directory, "cpu")
    logit_row_counts = []

    class LogitRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (model.vocabulary_size,):
                logit_row_counts.append(result.shape[:-1].numel())
            return result

    with LogitRecorder():
        evaluate_dictionary(model, SAE.load(tiny_run), corpus, 2000)  # in batches of 1,024 positions
    assert max(logit_row_counts) <= 256


def test_text_that_a_clamped_model_generated_is_not_reused(tiny_run):
    scope = Scope.load(tiny_run)
    expected = Scope.load(tiny_run).evaluate("self", 100)
    with scope.clamp({3: 20.0}):
        steered = scope.evaluate("self", 100)
    assert scope.evaluate("self", 100) == expected != steered


@pytest.mark.parametrize("hook_point", [HookPoint(-1), HookPoint(0, "mlp"), HookPoint(0), HookPoint(1)])
def test_an_intervention_at_any_layer_applies_once_per_pass(tiny_run, tiny_model, hook_point):
    model = LanguageModel.load(tiny_model, "cpu")
    batch = model.create_batch([[0, *model.tokenize_texts(TEXTS[:1])[0]]])
    with model.register_intervention(hook_point, lambda call: call.outputs + torch.linspace(-1, 1, 32)):
        expected = torch.nn.functional.cross_entropy(model.compute_logits(batch)[0, 1:-1], batch.input_ids[0, 2:])
        metrics = evaluate_dictionary(model, SAE.load(tiny_run), TEXTS[:1], 1000).metrics
    assert metrics["ce_clean"] == pytest.approx(float(expected), rel=1e-5)


def test_a_perfect_dictionary_adds_no_loss_and_an_inactive_one_is_all_dead(tiny_run, tiny_model, corpus):
    model = LanguageModel.load(tiny_model, "cpu")
    directions = torch.cat([torch.eye(32), -torch.eye(32)])

    def evaluate_with_bias(bias, names):
        sae = SAE(directions, torch.full((64,), bias), directions, torch.zeros(32), origin=SAE.load(tiny_run).origin)
        metrics = evaluate_dictionary(model, sae, corpus, 500).metrics
        return [metrics[name] for name in names]

    perfect = evaluate_with_bias(0.0, ["explained_variance", "delta_ce", "ce_recovered"])
    inactive = evaluate_with_bias(-1e4, ["l0", "dead_fraction", "ce_recovered", "tokens"])
    assert perfect == pytest.approx([1, 0, 1], abs=0.01)
    assert inactive == pytest.approx([0, 1, 0, 500], abs=1e-5)


def test_rounding_reaches_the_codes_only_when_it_is_requested(tiny_run, corpus):
    scopes = {name: Scope.load(tiny_run, device="cpu", precision=name) for name in ("fp32", "auto", "bf16")}
    scopes["auto"].language_model.precision = "bf16"  # as it is for a wider model
    results = {name: scope.evaluate(corpus, 600) for name, scope in scopes.items()}
    for name in ("l0", "explained_variance", "dead_fraction"):
        assert results["auto"][name] == results["fp32"][name]
    assert results["bf16"]["explained_variance"] != results["fp32"]["explained_variance"]
    assert results["auto"]["ce_clean"] != results["fp32"]["ce_clean"]
    assert scopes["auto"].language_model.precision == "bf16"


def test_a_steered_model_is_measured_but_nothing_is_written(tiny_run, corpus):
    scope = Scope.load(tiny_run)
    with scope.clamp({3: 20.0}):
        steered = scope.evaluate(TEXTS)
        with pytest.raises(InputError, match="unsteered"):
            scope.index(corpus, 100)
    assert not list(tiny_run.glob("eval.json")) + list(tiny_run.glob("features.*"))
    assert steered["ce_clean"] != scope.evaluate(TEXTS)["ce_clean"]


def test_the_command_prints_what_it_writes(tiny_run, corpus, capsys):
    assert main(["eval", str(tiny_run), "--data", str(corpus), "--tokens", "900", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["tokens"] == 900
    del printed["problems"]
    assert printed.items() <= json.loads((tiny_run / "eval.json").read_text()).items()


@pytest.mark.parametrize(("text", "message"), [("\n\n", "is empty"), ("a", "two tokens"), (None, "no such file")])
def test_unusable_text_is_one_line_and_writes_nothing(tiny_run, tmp_path, capsys, text, message):
    if text:
        (tmp_path / "a.txt").write_text(text)
    assert main(["eval", str(tiny_run), "--data", str(tmp_path / "a.txt")]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tiny_run / "eval.json").exists()
