"""Wrapping a model, tokenization, origins and logits."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.text_generation import sample_sequences

LAST = HookPoint(1)


def describe_state(model):
    modules = [(name, module, module.training) for name, module in model.named_modules()]
    return modules, [(parameter.requires_grad, parameter.tolist()) for parameter in model.parameters()]


def test_a_wrapped_model_is_unchanged_and_runs_in_evaluation_mode(model, tiny_model, sequences, list_modified_modules):
    user_model = AutoModelForCausalLM.from_pretrained(tiny_model).train()
    user_model.transformer.h[1].attn.eval()
    user_model.transformer.wpe.requires_grad_(False)
    state = describe_state(user_model)
    wrapper = LanguageModel.from_model(user_model)
    batch = wrapper.create_batch(sequences)
    assert (wrapper.name, wrapper.fingerprint) == (model.name, model.fingerprint)

    activations = wrapper.capture_activations(batch, [LAST], exact=True)
    assert not activations[LAST].requires_grad
    torch.testing.assert_close(activations[LAST], model.capture_activations(batch, [LAST])[LAST])
    torch.testing.assert_close(wrapper.compute_logits(batch), model.compute_logits(batch))
    assert next(sample_sequences(wrapper, 6, "a")) == next(sample_sequences(model, 6, "a"))
    assert describe_state(user_model) == state
    assert list_modified_modules(user_model) == []


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_a_wrapped_16_bit_model_gives_fp32_activations_near_the_exact_ones(
    model, tiny_model, sequences, dtype, precision
):
    user_model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=dtype)
    wrapper = LanguageModel.from_model(user_model)
    batch = model.create_batch(sequences)
    expected = model.capture_activations(batch, [LAST])[LAST]
    actual = wrapper.capture_activations(batch, [LAST], exact=True)[LAST]
    assert (wrapper.precision, actual.dtype, user_model.dtype) == (precision, torch.float32, dtype)
    assert (actual - expected).norm() < 0.03 * expected.norm()
    assert len(next(sample_sequences(wrapper, 6, "a"))) == 6
    with pytest.raises(InputError, match=f"precision is fp32, but the weights of .* are {precision}"):
        LanguageModel.from_model(user_model, precision="fp32")


def test_a_model_without_a_name_needs_a_tokenizer(tiny_model, tiny_tokenizer):
    config = AutoConfig.for_model("gpt2", n_embd=8, n_layer=1, n_head=1, vocab_size=400)
    unnamed = AutoModelForCausalLM.from_config(config)
    with pytest.raises(InputError, match="pass tokenizer="):
        LanguageModel.from_model(unnamed)
    for tokenizer in (tiny_tokenizer, tiny_model, str(tiny_model)):
        wrapper = LanguageModel.from_model(unnamed, tokenizer)
        assert wrapper.tokenize_texts(["A dog"]) == [tiny_tokenizer("A dog").input_ids]
    with pytest.raises(InputError, match="language modeling head, got GPT2Model"):
        LanguageModel.from_model(AutoModel.from_config(config), tiny_tokenizer)


def test_a_discarded_model_is_freed(tiny_model):
    model = LanguageModel.load(tiny_model, "cpu", "bf16")
    next(sample_sequences(model, 2, "a"))
    reference = weakref.ref(model.model)
    del model
    gc.collect()
    assert reference() is None


def test_there_is_one_bos_and_no_special_token_is_content(model):
    texts = ["<|endoftext|>A dog", "A dog", "A<|endoftext|> dog", "", "bad \ud83d"]
    batch = model.create_batch([[0, *token_ids] for token_ids in model.tokenize_texts(texts)])
    assert torch.equal(batch.input_ids[0], batch.input_ids[1])
    assert batch.input_ids[0, 1] != 0
    assert torch.equal(model.get_content_mask(batch), batch.input_ids != 0)
    assert batch.lengths[3] == 1


def test_a_resolved_origin_names_this_model_and_fits_its_context(model):
    origin = model.resolve_origin(Origin("elsewhere", np.int64(1), "mlp", np.int64(1000)))
    assert origin == Origin(model.name, 1, "mlp", 256)
    assert type(origin.layer) is type(origin.context) is int
    assert HookPoint.from_origin(origin).name == "mlp-1"


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        (Origin("a", 2), "layers 0 to 1"),
        (Origin("a", -1, "mlp"), "out of range"),
        (Origin("a", 0.5), "must be an integer"),
        (Origin("a", 0, "head"), "site must be"),
        (Origin("a", 0, context=1), "at least 2"),
        (None, "names no language model"),
    ],
)
def test_an_invalid_origin_is_named(model, origin, message):
    with pytest.raises(InputError, match=message):
        model.resolve_origin(origin)


def test_a_site_that_the_family_lacks_is_refused(load_family):
    with pytest.raises(InputError, match="has no 'attn' site"):
        load_family("mamba").require_hook_point(HookPoint(0, "attn"))


def test_a_pickled_model_gives_the_same_activations(model, sequences):
    copy = pickle.loads(pickle.dumps(model))
    batch = model.create_batch(sequences)
    assert (copy.name, copy.fingerprint, copy.precision) == (model.name, model.fingerprint, model.precision)
    assert torch.equal(copy.capture_activations(batch, [LAST])[LAST], model.capture_activations(batch, [LAST])[LAST])
    with model.register_intervention(LAST, lambda call: call.outputs), pytest.raises(InputError, match="close them"):
        pickle.dumps(model)


def test_the_device_follows_the_model(model):
    model.model.to("meta")
    assert model.create_batch([[0, 5]]).input_ids.is_meta
