from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from sae import InputError


def test_inspect_gives_the_codes_of_each_token_without_an_index(scope, tiny_model):
    text = "The cat sees the bridge."
    token_ids = scope.tokenizer(text).input_ids
    with torch.no_grad():
        output = AutoModelForCausalLM.from_pretrained(tiny_model)(
            torch.tensor([[0, *token_ids]]), output_hidden_states=True
        )
    dense_codes = (output.hidden_states[1][0, 1:] @ scope.sae.encoder.T + scope.sae.b_enc).relu()

    inspection = scope.inspect(text)
    assert [token for token, _ in inspection] == [scope.tokenizer.decode([token_id]) for token_id in token_ids]
    for (_, features), values in zip(inspection, dense_codes, strict=True):
        expected = values.topk(int((values > 0).sum()))
        assert [id for id, _ in features] == expected.indices.tolist()
        assert [value for _, value in features] == pytest.approx(expected.values.tolist(), abs=1e-5)


def test_inspect_merges_split_characters_and_skips_special_tokens(scope, corpus):
    scope.index(corpus, 500)
    inspection = scope.inspect("猫🙂<|endoftext|><\x1b")
    assert [token for token, _ in inspection] == ["猫", "🙂", "<|endoftext|>", "<", "\x1b"]
    assert inspection[0].features
    assert not inspection[2].features
    assert "猫" in str(inspection)
    assert "\x1b" not in str(inspection)
    assert "&lt;|endoftext|&gt;" in inspection._repr_html_()


def test_a_long_text_is_read_in_windows_of_the_context(scope):
    inspection = scope.inspect("~" * 600)  # the model has 256 positions, and the dictionary a context of 32
    assert len(inspection) == 600
    assert dict(inspection[-1].features) == pytest.approx(dict(scope.inspect("~" * 31)[-1].features), abs=1e-5)
    with scope.clamp({37: 5.0}, positions=[3]), pytest.raises(InputError, match="read in windows"):
        scope.inspect("~" * 600)


def test_without_a_bos_the_first_token_is_listed_with_no_features(scope, tiny_model):
    scope.sae.origin = replace(scope.sae.origin, prepend_bos=False)
    token_ids = torch.tensor([scope.tokenizer("The cat sees").input_ids])
    x = AutoModelForCausalLM.from_pretrained(tiny_model)(token_ids, output_hidden_states=True).hidden_states[1][0, -1]
    expected = (x @ scope.sae.encoder.T + scope.sae.b_enc).detach().relu()
    inspection = scope.inspect("The cat sees")
    assert inspection[0] == ("The", [])
    assert dict(inspection[-1].features) == pytest.approx(
        {id: value for id, value in enumerate(expected.tolist()) if value}, abs=1e-5
    )


@pytest.mark.parametrize("value", [5.0, 0.0])
def test_a_clamped_feature_is_shown_with_its_clamped_value(scope, value):
    clean = scope.inspect("The cat sees")
    id, clean_value = clean[1].features[0]
    with scope.clamp({id: value}, positions=[2]):
        inspection = scope.inspect("The cat sees")
    assert clean_value != value
    assert dict(inspection[1].features).get(id, 0) == value
    assert inspection[0] == clean[0]
    for rendered in (str(inspection), inspection._repr_html_()):
        assert rendered.count("(clamped)") == 1
        assert f" {value:g} (clamped)" in rendered
