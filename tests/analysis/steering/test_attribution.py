from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sae import InputError, Scope

PROMPT = "The cat sees the bridge, and then goes home. A dog likes three boats in the morning. My sister"


@pytest.fixture
def input_ids(tiny_tokenizer):
    return torch.tensor([[0, *tiny_tokenizer(PROMPT).input_ids]])


@pytest.mark.parametrize(("site", "normalize"), [("resid", "none"), ("transcoder", "none"), ("mlp", "layer_norm")])
def test_effects_predict_real_ablations(scope, input_ids, site, normalize):
    scope.sae.origin = replace(scope.sae.origin, site=site)
    scope.sae.normalize = normalize
    scope.sae.decoder *= 0.02  # so small that the model is nearly linear over an ablation
    attributions = scope.attribute(PROMPT, 270)

    def compute_centred_logit():
        logits = scope.model(input_ids).logits[0, -1]
        return logits[270] - logits.mean()

    unsteered_logit = compute_centred_logit()
    expected_effects = []
    for attribution in attributions:
        with scope.clamp({attribution.id: 0.0}):
            expected_effects.append(unsteered_logit - compute_centred_logit())
    effects = torch.tensor([attribution.effect for attribution in attributions])
    assert len(attributions) > 10
    assert (effects.diff() <= 0).all()
    assert (torch.stack(expected_effects) - effects).norm() < 0.03 * effects.norm()


def test_every_active_feature_is_listed_with_a_position_where_it_fires(scope, reference, input_ids):
    codes, _ = reference.encode(scope.sae, scope.model(input_ids, output_hidden_states=True).hidden_states[1][0])
    scope.model.requires_grad_()
    with torch.inference_mode():
        attributions = scope.attribute(PROMPT, ".")
    assert sorted(attribution.id for attribution in attributions) == codes[1:].any(0).nonzero()[:, 0].tolist()
    for attribution in attributions:
        assert attribution.activation == pytest.approx(float(codes[attribution.position, attribution.id]), abs=1e-4)
        assert attribution.token == scope.tokenizer.decode(input_ids[0, attribution.position])
    assert all(parameter.grad is None for parameter in scope.model.parameters())


def test_versus_subtracts_the_other_tokens_effects(scope):
    def compute_effects(*tokens):
        return {attribution.id: attribution.effect for attribution in scope.attribute(PROMPT, *tokens)}

    target_effects = compute_effects(5)
    versus_effects = compute_effects(6)
    expected = {feature: target_effects[feature] - versus_effects[feature] for feature in target_effects}
    assert compute_effects(5, 6) == pytest.approx(expected, abs=1e-5)


def test_no_active_feature_gives_an_empty_list(scope):
    assert scope.attribute("", ".") == []
    scope.sae.b_enc -= 100
    assert scope.attribute(PROMPT, ".") == scope.attribute("A", ".") == []


@pytest.mark.parametrize(("token", "message"), [("zqzq", "4 tokens, not one"), ("", "0 tokens"), (400, "0 to 399")])
def test_a_target_must_be_one_token(scope, token, message):
    with pytest.raises(InputError, match=message):
        scope.attribute(PROMPT, token)


def test_a_shift_of_every_logit_has_no_effect(scope):
    expected = {attribution.id: attribution.effect for attribution in scope.attribute(PROMPT, 270)}
    scope.model.lm_head.weight = torch.nn.Parameter(scope.model.lm_head.weight + torch.linspace(-3, 3, 32))
    effects = {attribution.id: attribution.effect for attribution in scope.attribute(PROMPT, 270)}
    assert effects == pytest.approx(expected, abs=1e-4)


def test_a_sentencepiece_target_is_the_token_that_follows_the_prompt(scope, tiny_run):
    tokens = ["<s>", "▁", "c", "a", "t", "s", ".", "▁c", "▁ca", "▁cat", "▁s"]
    merges = [("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁", "s")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    scope = Scope.load(tiny_run, model=scope.model, tokenizer=tokenizer)
    for text, token in {"s": "s", ".": ".", " s": "▁s"}.items():
        assert scope.attribute("cat", text) == scope.attribute("cat", tokens.index(token)) != []


def test_a_token_shows_as_the_whole_character_that_it_is_part_of(scope):
    assert {attribution.token for attribution in scope.attribute("猫ж", 5)} == {"猫", "ж"}


def test_special_tokens_are_not_attributed(scope):
    scope.sae.b_enc += 100  # every feature fires on every token
    assert {attribution.position for attribution in scope.attribute("~<|endoftext|>", 5)} == {1}


def test_a_prompt_past_the_dictionarys_context_is_refused(scope):
    assert scope.attribute("~" * 31, 5)
    with pytest.raises(InputError, match=r"33 tokens.*context of 32; shorten"):
        scope.attribute("~" * 32, 5)
