"""Each family gets the rows of plain transformers, or a refusal."""

from functools import partial

import pytest
import torch

from sae.errors import InputError
from sae.models.forward_pass import use_row_wise_rope
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
ADDITIVE_FAMILIES = [
    *("gpt2", "gpt_neo", "gpt_neox", "gpt_bigcode", "gptj", "gpt_oss", "bloom", "opt", "falcon", "mpt", "llama"),
    *("llama4_text", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "phi"),
    *("phi3", "olmo", "olmo2", "starcoder2", "glm4", "cohere", "granite", "granitemoe", "minicpm3", "modernbert"),
]
POST_NORM_ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "mpnet"]
ENCODERS = [*POST_NORM_ENCODERS, "modernbert", "convbert"]
TEXTS = ["A dog sees the city.", "The old king crosses the bridge near the sea, and then goes home."]


@pytest.fixture
def wrap_family(create_model, tiny_tokenizer, encoder_tokenizer):
    return lambda family, **settings: LanguageModel.from_model(
        create_model(family, **settings), encoder_tokenizer if family in ENCODERS else tiny_tokenizer
    )


def tokenize_texts(model):
    return [model.add_special_tokens(token_ids) for token_ids in model.tokenize_texts(TEXTS)]


def compute_hidden_states(model, sequence):
    """The input and the output of block 0, from transformers, for one unpadded sequence."""
    states = model.model(torch.tensor([sequence]), output_hidden_states=True).hidden_states
    return states[0][0], states[1][0]


def capture_first_sequence(model, sequences, hook_points, padding_side="right"):
    batch = model.create_batch(sequences, padding_side=padding_side)
    return [rows[0, batch.attention_mask[0]] for rows in model.capture_activations(batch, hook_points).values()]


@pytest.mark.parametrize("family", ADDITIVE_FAMILIES)
def test_padded_rows_equal_the_hidden_states_and_the_sublayers_sum_to_their_difference(wrap_family, family):
    model = wrap_family(family)
    sequences = tokenize_texts(model)
    block_input, block_output = compute_hidden_states(model, sequences[0])
    hook_points = [HookPoint(-1), HookPoint(0), HookPoint(0, "attn"), HookPoint(0, "mlp")]
    for padding_side in ("right", "left"):
        embedding, resid, attn, mlp = capture_first_sequence(model, sequences, hook_points, padding_side)
        assert_close(embedding, block_input)
        assert_close(resid, block_output)
        assert_close(attn + mlp, block_output - block_input)


@pytest.mark.parametrize("family", [*POST_NORM_ENCODERS, "gemma4_text"])
def test_sublayers_that_do_not_sum_are_refused_and_the_stream_is_right(wrap_family, family):
    model = wrap_family(family)
    sequences = tokenize_texts(model)
    (resid,) = capture_first_sequence(model, sequences, [HookPoint(0)])
    assert_close(resid, compute_hidden_states(model, sequences[0])[1])
    for site in ("attn", "mlp", "transcoder"):
        with pytest.raises(InputError, match=r"(do not sum|has no).*use 'resid'$"):
            model.require_hook_point(HookPoint(0, site))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_gives_its_hidden_states_with_left_padding(wrap_family, family):
    model = wrap_family(family)
    sequences = tokenize_texts(model)
    assert model.tokenizer.decode(sequences[0]) == f"[CLS]{TEXTS[0]}[SEP]"
    (resid,) = capture_first_sequence(model, sequences, [HookPoint(0)], "left")
    assert_close(resid, compute_hidden_states(model, sequences[0])[1])


@pytest.mark.parametrize(
    ("family", "message"),
    [("gemma3n_text", r"expected one stream .* got \[4, 2, 12, 32\]"), ("convbert", "depend on padding")],
)
def test_a_family_without_a_usable_stream_is_refused_when_it_loads(wrap_family, family, message):
    with pytest.raises(InputError, match=message):
        wrap_family(family)


def test_left_padding_is_refused_where_the_model_ignores_the_mask(wrap_family):
    model = wrap_family("rwkv")
    with pytest.raises(InputError, match="with left padding"):
        capture_first_sequence(model, tokenize_texts(model), [HookPoint(0)], "left")


def test_a_stream_that_changes_between_blocks_is_refused(create_model, tiny_tokenizer):
    class ScaledBlocks(torch.nn.ModuleList):
        def __iter__(self):
            first_block, second_block = super().__iter__()
            return iter([first_block, lambda states, *args, **kwargs: second_block(2 * states, *args, **kwargs)])

    model = create_model("gpt2")
    wrapper = LanguageModel.from_model(model, tiny_tokenizer, hook_points=[HookPoint(-1)])
    model.transformer.h = ScaledBlocks(model.transformer.h)
    with pytest.raises(InputError, match="the next block does not receive"):
        wrapper.require_hook_point(HookPoint(0))


def test_the_mlp_of_a_hybrid_block_is_usable(wrap_family):
    model = wrap_family("lfm2")
    sequence = tokenize_texts(model)[0]
    (mlp,) = capture_first_sequence(model, [sequence], [HookPoint(0, "mlp")])
    outputs = []
    with model.blocks[0].feed_forward.register_forward_hook(lambda _, args, output: outputs.append(output[0])):
        model.model(torch.tensor([sequence]))
    assert_close(mlp, outputs[0])


def test_an_intervention_on_a_scaled_sublayer_adds_what_it_says(wrap_family):
    model = wrap_family("granite")
    sequences = tokenize_texts(model)
    with model.register_intervention(HookPoint(0, "mlp"), lambda call: call.outputs + 3):
        (resid,) = capture_first_sequence(model, sequences, [HookPoint(0)])
    assert_close(resid, compute_hidden_states(model, sequences[0])[1] + 3)


def test_longrope_gives_a_short_and_a_long_text_their_own_frequencies(wrap_family):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = wrap_family("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    short = list(range(1, 17))
    long = list(range(1, 18))
    for sequences in ([short, long], [long, short]):
        for padding_side in ("right", "left"):
            (resid,) = capture_first_sequence(model, sequences, [HookPoint(0)], padding_side)
            assert_close(resid, compute_hidden_states(model, sequences[0])[1])
    expected = model.model(torch.tensor([short])).logits[0]
    assert not torch.allclose(model.model(torch.tensor([long])).logits[0, :16], expected, atol=1e-2)

    batch = model.create_batch([short, long], padding_side="left")
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    with use_row_wise_rope(model.model):
        output = model.model.generate(batch.input_ids, attention_mask=batch.attention_mask.long(), **settings)
    assert_close(output.logits[0][0], expected[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_check_gives_the_same_results_in_16_bits(create_model, tiny_tokenizer, dtype):
    for family in ("gpt_neox", "granite", "mixtral"):
        hook_points = [HookPoint(1), HookPoint(1, "attn"), HookPoint(1, "transcoder")]
        model = LanguageModel.from_model(create_model(family).to(dtype), tiny_tokenizer, hook_points=hook_points)
        assert model.model.dtype == dtype
    with pytest.raises(InputError, match="do not sum"):
        LanguageModel.from_model(create_model("gemma4_text").to(dtype), tiny_tokenizer, hook_points=hook_points)


def test_the_check_runs_no_later_block_and_no_intervention(create_model, tiny_tokenizer):
    transformers_model = create_model("gpt2", num_hidden_layers=3)
    calls = []
    transformers_model.transformer.h[2].ln_1.register_forward_pre_hook(lambda *_: calls.append("block 2"))
    model = LanguageModel.from_model(transformers_model, tiny_tokenizer, hook_points=[HookPoint(0)])
    with model.register_intervention(HookPoint(0), lambda call: calls.append("intervention")):
        model.require_hook_point(HookPoint(1, "mlp"))
    assert calls == []


def test_hooks_of_the_user_do_not_fail_the_check(create_model, tiny_tokenizer):
    transformers_model = create_model("llama")
    first_block, second_block = transformers_model.model.layers
    first_block.register_forward_hook(lambda _, args, output: output + 5)
    first_block.mlp.register_forward_hook(lambda _, args, output: output * 2)
    second_block.register_forward_pre_hook(lambda _, args: (args[0] - 1,))
    hook_points = [HookPoint(layer, site) for layer in (0, 1) for site in ("resid", "mlp")]
    model = LanguageModel.from_model(transformers_model, tiny_tokenizer, hook_points=hook_points)
    assert list(model.capture_activations(model.create_batch([[0, 5]]), hook_points)) == hook_points
