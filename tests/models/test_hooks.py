"""Interventions: their order, their lifetime, the positions that they see, and threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
import torch

from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.sites import has_post_sublayer_norm

RESID = HookPoint(0)


def capture_at(model, batch, hook_point=RESID):
    return model.capture_activations(batch, [hook_point])[hook_point]


def record_positions(model, records):
    def record_call(call):
        records.append((call.offset, call.positions.tolist()))
        return call.outputs

    return model.register_intervention(RESID, record_call)


@pytest.mark.parametrize("closing_order", list(permutations(range(3))))
@pytest.mark.parametrize(
    "hook_points",
    [[RESID] * 3, [HookPoint(-1)] * 3, [HookPoint(1, "mlp"), HookPoint(1, "transcoder"), HookPoint(1, "mlp")]],
)
def test_interventions_apply_in_registration_order_and_close_in_any_order(
    model, sequences, list_modified_modules, hook_points, closing_order
):
    batch = model.create_batch(sequences)
    clean = capture_at(model, batch, hook_points[0])
    functions = [lambda x: x + 1, lambda x: 2 * x, torch.sin]
    handles = {
        index: model.register_intervention(hook_point, lambda call, function=function: function(call.outputs))
        for index, (hook_point, function) in enumerate(zip(hook_points, functions, strict=True))
    }
    for closed_index in closing_order:
        expected = clean
        for index in handles:
            expected = functions[index](expected)
        assert model.has_interventions
        torch.testing.assert_close(capture_at(model, batch, hook_points[0]), expected)
        handle = handles.pop(closed_index)
        handle.close()
        handle.close()
    assert not model.has_interventions
    assert list_modified_modules(model.model) == []


def test_an_error_inside_an_intervention_leaves_no_hook(tiny_model, sequences, list_modified_modules):
    model = LanguageModel.load(tiny_model, "cpu", "bf16")

    def raise_error(call):
        raise KeyError

    with pytest.raises(KeyError), model.register_intervention(HookPoint(0, "transcoder"), raise_error):
        model.capture_activations(model.create_batch(sequences), [HookPoint(-1), HookPoint(1)], exact=True)
    assert list_modified_modules(model.model) == []
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_handle_can_close_during_a_pass(model, sequences):
    records = []

    def close_handle(call):
        first_handle.close()
        return call.outputs

    first_handle = model.register_intervention(HookPoint(-1), close_handle)
    with record_positions(model, records):
        model.model(torch.tensor([[0, 0, 5]]), attention_mask=torch.tensor([[0, 1, 1]]))
    assert records == [(0, [[-1, 0, 1]])]
    assert not model.has_interventions


def test_an_intervention_computes_in_fp32_inside_a_16_bit_block(tiny_model, sequences):
    model = LanguageModel.load(tiny_model, "cpu", "bf16")
    dtypes = []

    def record_product_dtype(call):
        dtypes.append((call.inputs.float() @ torch.eye(32)).dtype)
        return call.outputs

    with model.register_intervention(HookPoint(0, "mlp"), record_product_dtype):
        capture_at(model, model.create_batch(sequences))
    assert dtypes == [torch.float32]


def test_gradients_flow_through_an_intervention(model, sequences):
    batch = model.create_batch(sequences)
    shift = torch.zeros(32, requires_grad=True)
    with model.register_intervention(RESID, lambda call: call.outputs + shift):
        (actual,) = torch.autograd.grad(model.compute_logits(batch)[0, -1, 7], shift)
    with model.blocks[0].register_forward_hook(lambda _, args, output: output + shift):
        (expected,) = torch.autograd.grad(model.model(batch.input_ids).logits[0, -1, 7], shift)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("padding_side", "expected"), [("left", [-1, -1, 0, 1]), ("right", [0, 1, -1, -1])])
def test_positions_skip_padding_on_either_side(load_family, transformer_family, padding_side, expected):
    model = load_family(transformer_family)
    batch = model.create_batch([[0, 5, 6, 7], [0, 5]], padding_side=padding_side)
    records = []
    with record_positions(model, records):
        capture_at(model, batch)
        model.compute_logits(batch)
        model.model(batch.input_ids, attention_mask=batch.attention_mask.long())
    assert records == [(0, [[0, 1, 2, 3], expected])] * 3


@pytest.mark.parametrize(
    ("family", "cache"), [("gpt2", None), ("llama", "static"), ("gemma2", "static"), ("mamba", None)]
)
def test_positions_continue_through_generation(load_family, family, cache):
    model = load_family(family)
    batch = model.create_batch([[0, 5, 6], [0, 5]], padding_side="left")
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "cache_implementation": cache}
    records = []
    with record_positions(model, records):
        for _ in range(2):
            model.model.generate(batch.input_ids, attention_mask=batch.attention_mask.long(), **settings)
    assert records == [(0, [[0, 1, 2], [-1, 0, 1]]), (3, [[3], [2]]), (4, [[4], [3]])] * 2


def test_a_handle_registered_between_cached_calls_sees_the_offset(model):
    cache = model.model(torch.tensor([[0, 5, 6]]), use_cache=True).past_key_values
    records = []
    with record_positions(model, records):
        model.model(inputs_embeds=torch.ones(1, 2, 32), past_key_values=cache)
    assert records == [(3, [[3, 4]])]


def test_wrappers_of_one_model_share_interventions_and_the_lock(model, sequences):
    batch = model.create_batch(sequences)
    clean = capture_at(model, batch)
    other = LanguageModel.from_model(model.model)
    assert other.lock is model.lock
    with other.register_intervention(RESID, lambda call: call.outputs + 1):
        assert model.has_interventions
        with model.register_intervention(RESID, lambda call: 2 * call.outputs):
            torch.testing.assert_close(capture_at(other, batch), 2 * (clean + 1))


def test_concurrent_captures_in_different_precisions_equal_serial_ones(model, sequences, list_modified_modules):
    wrappers = [model, LanguageModel.from_model(model.model, model.tokenizer, "bf16")]
    jobs = [
        (wrapper, model.create_batch([sequence]), HookPoint(layer))
        for wrapper in wrappers
        for sequence in sequences
        for layer in (0, 1)
    ] * 8
    expected = [capture_at(*job) for job in jobs]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda job: capture_at(*job), jobs))
    assert all(map(torch.equal, actual, expected))
    assert list_modified_modules(model.model) == []


def test_a_capture_does_not_stop_a_direct_call_in_another_thread(model, sequences):
    batch = model.create_batch(sequences)
    token_ids = torch.tensor([[0, 9]])
    expected_activations = capture_at(model, batch)
    results = []

    def call_model_in_thread(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as executor:
            results.append(executor.submit(model.model, token_ids).result())

    hook = model.blocks[0].mlp.register_forward_pre_hook(call_model_in_thread)
    assert torch.equal(capture_at(model, batch), expected_activations)
    assert torch.equal(results[0].logits, model.model(token_ids).logits)


def test_post_sublayer_norms_are_detected(load_family):
    assert has_post_sublayer_norm(load_family("gemma2").blocks[0])
    assert not has_post_sublayer_norm(load_family("llama").blocks[0])


@pytest.mark.parametrize("use_embeddings", [False, True])
def test_the_content_mask_excludes_padding_first_and_special_tokens_under_a_cache(model, use_embeddings):
    masks = []

    def record_mask(call):
        masks.append(call.content_mask.int().tolist())
        return call.outputs

    def run_model(token_ids, **arguments):
        token_ids = torch.tensor(token_ids)
        if use_embeddings:  # as a multimodal model calls its decoder
            return model.model(inputs_embeds=model.model.get_input_embeddings()(token_ids), **arguments)
        return model.model(token_ids, **arguments)

    attention_mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    with model.register_intervention(HookPoint(0), record_mask):
        output = run_model([[0, 5, 0, 6], [9, 9, 7, 8]], attention_mask=attention_mask[:, :4], use_cache=True)
        run_model([[0], [5]], attention_mask=attention_mask, past_key_values=output.past_key_values)
    assert masks == [[[0, 1, 0, 1], [0, 0, 0, 1]], [[0], [1]]]


@pytest.mark.parametrize(
    ("function", "actual"), [(lambda call: call.outputs.mT, r"\[1, 32, 2\]"), (lambda call: None, "NoneType")]
)
def test_an_intervention_that_returns_another_shape_is_refused(model, function, actual):
    message = rf"at resid-0 must return a tensor of shape \[1, 2, 32\], got {actual}"
    with model.register_intervention(HookPoint(0), function), pytest.raises(InputError, match=message):
        model.model(torch.tensor([[0, 5]]))
