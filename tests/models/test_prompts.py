"""The BOS convention, and the tokens of a prompt and of its continuation."""

import copy

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sae.dictionary.origin import Origin
from sae.models.language_model import LanguageModel
from sae.models.prompts import tokenize_continuation, tokenize_prompt
from sae.models.text_generation import sample_sequences


@pytest.fixture
def model_without_bos(create_model, tokenizer_without_bos):
    return LanguageModel.from_model(create_model("qwen2"), tokenizer_without_bos)


@pytest.mark.parametrize(("prepend_bos", "prefix"), [(None, [0]), (True, [0]), (False, [])])
def test_a_model_with_a_bos_gets_it_unless_the_origin_declines(model, prepend_bos, prefix):
    origin = model.resolve_origin(Origin("a", 0, context=8, prepend_bos=prepend_bos))
    token_ids = model.tokenizer("A dog").input_ids
    assert origin.prepend_bos is bool(prefix)
    assert model.get_window_length(origin) == 8 - len(prefix)
    assert model.add_special_tokens(token_ids, origin) == tokenize_prompt(model, "A dog", origin=origin)
    assert model.add_special_tokens(token_ids, origin) == prefix + token_ids


def test_a_model_without_a_bos_gets_its_eos_only_on_request_and_never_in_a_prompt(model_without_bos):
    model = model_without_bos
    token_ids = model.tokenizer("A dog").input_ids
    own_origin = model.resolve_origin(Origin("a", 0))
    version_1_origin = model.resolve_origin(Origin("a", 0, prepend_bos=True))
    assert own_origin.prepend_bos is False
    assert model.add_special_tokens(token_ids, own_origin) == token_ids
    assert model.add_special_tokens(token_ids, version_1_origin) == [model.tokenizer.eos_token_id, *token_ids]
    assert tokenize_prompt(model, "A dog") == tokenize_prompt(model, "A dog", origin=version_1_origin) == token_ids


def test_a_bos_that_only_opens_chat_turns_is_not_added_to_plain_text(create_model, tiny_tokenizer):
    tokenizer = copy.deepcopy(tiny_tokenizer)
    tokenizer.chat_template = "{% for message in messages %}<|endoftext|>{{ message.content }}{% endfor %}"
    model = LanguageModel.from_model(create_model("llama"), tokenizer)
    assert tokenize_prompt(model, "The cat") == tokenizer("The cat").input_ids
    assert model.resolve_origin(Origin("a", 0)).prepend_bos is False
    assert tokenize_prompt(model, "The cat", chat=True).count(tokenizer.bos_token_id) == 1


def test_text_without_a_prompt_starts_as_in_transformers(model_without_bos):
    model = model_without_bos
    expected = model.model.generate(max_new_tokens=1)[0, :1].tolist()
    assert tokenize_prompt(model, "") == expected != [model.tokenizer.eos_token_id]
    assert model.logit_transform is not None  # measured here, so that its pass is not recorded
    inputs = []
    with model.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(args[0].clone())):
        next(sample_sequences(model, 2, "a"))
    assert inputs[0].unique().tolist() == expected


@pytest.mark.parametrize(
    ("prompt", "continuation", "expected"),
    [("cat", "s", ["s"]), ("cat", ".", ["."]), ("cat", " s", ["▁s"]), ("a", "t", ["t"]), ("s ", "cat", ["cat"])],
)
def test_a_sentencepiece_continuation_gets_no_extra_space(create_model, prompt, continuation, expected):
    pieces = ["<s>", "<unk>", "▁", "▁cat", "▁cats", "▁s", "▁a", "cat", "s", "t", ".", "\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    model = LanguageModel.from_model(create_model("llama"), tokenizer)
    assert tokenizer.convert_ids_to_tokens(tokenize_continuation(model, prompt, continuation)) == expected
