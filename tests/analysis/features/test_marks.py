import pytest
import torch
from transformers import AutoModelForCausalLM

from sae import SAE, Origin, Scope
from sae.dashboards.terminal import print_sample_features


@pytest.fixture
def marked_scope(tiny_model, tiny_tokenizer, corpus, tmp_path):
    """On the embeddings, latent 0 detects the outlier ' apple', 1 detects position 1, and 2 detects ' bridge'.

    All three fire on ' apple', and latent 0 fires weakly on ' bridge' too.
    """
    model = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    (apple_id,), (bridge_id,) = tiny_tokenizer([" apple", " bridge"]).input_ids
    embeddings = model.transformer.wte.weight
    embeddings[:, :3] = 0
    embeddings[apple_id, :3] = torch.tensor([30, 0.01, 0.01])
    embeddings[bridge_id, :3] = torch.tensor([0.1, 0, 1])
    model.transformer.wpe.weight[:, :3] = 0
    model.transformer.wpe.weight[1, 1] = 1
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer.save_pretrained(tmp_path / "model")
    directions = torch.eye(32)[:3]
    origin = Origin(str(tmp_path / "model"), -1, context=32)
    SAE(directions, torch.zeros(3), directions, torch.zeros(32), origin=origin).save(tmp_path / "run")
    scope = Scope.load(tmp_path / "run", device="cpu")
    scope.index(corpus, 5000)
    return scope


def test_outlier_and_positional_features_are_marked_and_shown_as_such(marked_scope):
    index = marked_scope.features
    assert [feature.is_outlier for feature in index] == [True, False, False]
    assert [feature.is_positional for feature in index] == [False, True, False]
    for render in (str, lambda result: result._repr_html_()):
        assert "mostly on outlier tokens" in render(index[0])
        assert "mostly at position 1" in render(index[1])
        assert "mostly" not in render(index[2])
        for result in (marked_scope.search("apple"), marked_scope.inspect("a red apple")):
            assert "[outlier]" in render(result)
            assert "[position 1]" in render(result)


def test_marked_features_never_lead(marked_scope, capsys):
    assert [feature.id for feature in marked_scope.search("apple")] == [2, 0, 1]
    assert marked_scope.search("apple", limit=1)[0].id == 2
    assert 1 not in [feature.id for feature in marked_scope.search("bridge")]  # the query is never at position 1
    assert marked_scope.features.suggested_ids[0] == 2
    capsys.readouterr()
    print_sample_features(marked_scope.features)
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("feature")] == ["2"]
