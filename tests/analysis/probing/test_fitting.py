import dataclasses
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from sae import SAE, InputError, Scope
from sae.analysis.pooling import pool_texts
from sae.analysis.probe_result import (
    Carrier,
    TextClassifier,  # the path in the manual of 0.1.0
)
from sae.dictionary.origin import Origin

PROBE_FIXTURE = Path(__file__).parents[2] / "fixtures" / "probe-v1"
WORDS = {"animal": ["cat", "dog", "bird"], "place": ["bridge", "city", "garden"]}


def create_task(text_count, seed=0):
    rng = random.Random(seed)
    labels = list(WORDS) * (text_count // 2)
    return [" " + " ".join(rng.choices(WORDS[label], k=rng.randint(4, 9))) for label in labels], labels


def create_scope(run_directory, model, threshold=0.3):
    """The weights have the same bits on every machine, so they match the fingerprint in PROBE_FIXTURE."""
    weights = (torch.arange(64 * 32).view(64, 32) ** 2 % 67 - 33) / 256
    origin = Origin(str(model), 0, context=32)
    SAE(weights, torch.full((64,), -threshold), weights, torch.zeros(32), origin=origin).save(run_directory)
    return Scope.load(run_directory)


@pytest.fixture(scope="module")
def scope(tmp_path_factory, tiny_model):
    return create_scope(tmp_path_factory.mktemp("run"), tiny_model)


@pytest.fixture(scope="module")
def result(scope):
    return scope.probe(*create_task(60), *create_task(40, seed=1))


def test_both_classifiers_are_scored_on_both_inputs_at_every_k(result):
    keys = {(row["classifier"], row["input"], row["k"]) for row in result.results}
    assert keys == set(itertools.product(("lr", "gnb"), ("codes", "activations"), (1, 2, 5, 20, None)))
    for row in result.results:
        assert row["accuracy"] >= 0.9 if row["k"] is None else len(row["columns"]) == row["k"]
    assert result.majority["accuracy"] == 0.5
    assert len(result.table) == 22
    assert {row["model"] for row in result.curves.table} == {"naive Bayes", "logistic regression"}


def test_the_probe_classifies_new_texts(result):
    assert result.predict([" dog cat cat bird", " city bridge garden city"]) == ["animal", "place"]
    np.testing.assert_allclose(result.predict_proba(["", " cat"]).sum(1), 1)
    assert result.predict([]) == []
    with pytest.raises(InputError, match="list of strings"):
        result.predict("one text")


def test_the_first_carrier_has_the_highest_auroc_of_its_class(scope, result):
    texts, labels = create_task(60)
    codes = pool_texts(scope.language_model, [scope.sae], texts, "mean")[0][0].toarray()
    for label, (carrier, *_) in result.carriers.items():
        in_class = np.array(labels) == label
        aurocs = [roc_auc_score(in_class, column) for column in codes.T]
        assert (carrier.auroc, aurocs[carrier.id]) == pytest.approx([max(aurocs)] * 2, abs=1e-3)
        assert carrier.inside == (codes[in_class, carrier.id] > 0).mean()
        assert carrier.outside == (codes[~in_class, carrier.id] > 0).mean()
        assert any(carrier.top_tokens[0][0] in f" {word}" for word in WORDS[label])
        assert carrier.max_activation >= codes[in_class, carrier.id].max() - 1e-3


def test_clamping_the_carriers_changes_the_logits(scope, result):
    input_ids = torch.tensor([[0, *scope.tokenizer.encode(" the")]], device=scope.device)
    with scope.clamp(result.clamp("animal", 2)):
        steered_logits = scope.model(input_ids).logits
    assert not torch.allclose(steered_logits, scope.model(input_ids).logits)


def test_clamp_gives_as_many_latents_as_are_higher_in_the_class(result):
    for class_auroc, label in zip(result.auroc, result.classes, strict=True):
        latents = np.flatnonzero(class_auroc > 0.5).tolist()
        assert len(latents) > 7
        assert list(result.clamp(label, 7)) == sorted(latents, key=lambda latent: -class_auroc[latent])[:7]
        assert sorted(result.clamp(label, 64)) == latents
        assert min(result.clamp(label, 64).values()) > 0


def test_a_top_token_shows_as_whole_characters(scope):
    result = scope.probe(["猫狗鸟", "狗猫", "鸟猫猫", "жук", "уж", "кук"], list("aaabbb"), ["猫"], ["a"])
    tokens = {token for carriers in result.carriers.values() for carrier in carriers for token, _ in carrier.top_tokens}
    assert tokens and tokens <= set("猫狗鸟жук")


def test_an_encoder_is_probed(tmp_path, tiny_encoder):
    result = create_scope(tmp_path, tiny_encoder, threshold=0.0).probe(*create_task(40))
    assert all(row["accuracy"] >= 0.9 for row in result.results if row["k"] is None)


def test_the_callers_default_dtype_and_device_change_nothing(scope, result, use_tensor_defaults, tmp_path):
    with use_tensor_defaults(torch.float16):
        repeated = scope.probe(*create_task(60), *create_task(40, seed=1))
        repeated.save(tmp_path)
        probabilities = TextClassifier.load(tmp_path, scope).predict_proba([" cat"])
    assert repeated.to_dict() == result.to_dict()
    np.testing.assert_array_equal(probabilities, result.predict_proba([" cat"]))


def test_the_text_shows_every_score_and_leaves_tokens_literal(result):
    carrier = Carrier(7, 0.75, 0.5, 0.25, [("[bold]", 2.5), (":cat:\x1b", 1.0)])
    lines = repr(dataclasses.replace(result, carriers={"[/red]\n": [carrier]})).splitlines()
    for line, row in zip(lines[2:22], result.results, strict=True):
        assert line.split()[:4] == [row["input"], str(row["k"] or "all"), row["classifier"], f"{row['accuracy']:.3f}"]
    assert lines[-3] == "[/red]\\n"
    assert lines[-1].split() == ["7=2.5", "0.750", "50%", "25%", "'[bold]'", "':cat:\\x1b'"]


def test_the_plot_shows_each_accuracy_and_the_learning_curves(result):
    accuracy_axes, curve_axes = result.plot().axes
    accuracies = {line.get_label(): list(line.get_ydata()) for line in accuracy_axes.lines}
    rows = [row for row in result.results if (row["classifier"], row["input"]) == ("lr", "codes")]
    assert accuracies["logistic regression, codes"] == [row["accuracy"] for row in rows]
    assert [line.get_label() for line in curve_axes.lines] == list(result.curves.errors)


def test_shuffled_labels_score_at_chance_even_with_duplicate_texts(scope):
    texts = sorted(set(create_task(700)[0]))
    labels = np.random.default_rng(0).permutation(len(texts)) % 2
    result = scope.probe(texts * 2, np.tile(labels, 2))
    assert all(abs(row["accuracy"] - 0.5) < 0.15 for row in result.results)


def test_a_dictionary_with_no_active_latent_gives_a_readable_result(tmp_path, tiny_model):
    result = create_scope(tmp_path, tiny_model, threshold=1e4).probe(*create_task(20))
    assert all(row["accuracy"] == 0.5 for row in result.results if row["input"] == "codes")
    assert "no latent is higher" in str(result)
    assert result.clamp("animal") == {}


@pytest.mark.filterwarnings("error")
def test_one_text_per_class_is_enough_with_a_test_set(scope, tmp_path):
    result = scope.probe([" cat dog", " city garden"], [True, False], [" dog cat"], [True])
    result.save(tmp_path)
    assert result.curves is None
    assert result.results[0]["auroc"] is None
    assert "majority class" in str(result)


def test_an_unseen_test_label_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(InputError, match=r"row 1: the label 'fish' is not in the training data \('animal', 'place'\)"):
        Scope.load(tmp_path).probe(*create_task(10), ["a", "b"], ["animal", "fish"])


def test_a_saved_probe_predicts_the_same_and_is_never_overwritten(scope, result, tmp_path, tiny_run):
    probe_directory = tmp_path / "probe"
    result.save(probe_directory)
    texts, _ = create_task(6, seed=2)
    classifier = TextClassifier.load(probe_directory, scope)
    np.testing.assert_allclose(classifier.predict_proba(texts), result.predict_proba(texts))
    with pytest.raises(InputError, match="already holds a probe"):
        result.save(probe_directory)
    with pytest.raises(InputError, match="another dictionary"):
        TextClassifier.load(probe_directory, Scope.load(tiny_run))


@pytest.mark.parametrize(
    ("weight_name", "message"), [("b_enc", "another dictionary"), ("model", "other model weights")]
)
def test_a_saved_probe_is_refused_after_any_weight_changes(result, tmp_path, tiny_model, weight_name, message):
    result.save(tmp_path / "probe")
    scope = create_scope(tmp_path / "run", tiny_model)
    assert TextClassifier.load(tmp_path / "probe", scope).classes == result.classes
    weight = scope.sae.b_enc if weight_name == "b_enc" else scope.model.transformer.h[0].mlp.c_fc.weight[-1]
    weight[-1] += 0.5
    with pytest.raises(InputError, match=message):
        TextClassifier.load(tmp_path / "probe", scope)


def test_a_version_1_probe_opens(scope):
    classifier = TextClassifier.load(PROBE_FIXTURE, scope)
    assert (classifier.classes, classifier.pooling, classifier.model.coef_.shape) == (list(WORDS), "mean", (1, 64))


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"version": 1', '"version": 3', "version 3"), ('"classes"', '"other"', "damaged")]
)
def test_a_newer_or_damaged_probe_is_refused(scope, tmp_path, old, new, message):
    report_path = shutil.copytree(PROBE_FIXTURE, tmp_path / "probe") / "probe.json"
    report_path.write_text(report_path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        TextClassifier.load(report_path.parent, scope)
