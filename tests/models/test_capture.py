"""Captured activations, against independent hooks on plain transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from sae.errors import InputError
from sae.models.hook_points import HookPoint

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
BLOCK_PATHS = {
    "gpt_neox": "gpt_neox.layers",
    "opt": "model.decoder.layers",
    **dict.fromkeys(["gpt2", "gptj", "bloom", "falcon"], "transformer.h"),
}
SITES = ("resid", "mlp", "attn", "transcoder")
ALL_HOOK_POINTS = [HookPoint(-1), *(HookPoint(layer, site) for layer in (0, 1) for site in SITES)]


def zero_outputs(call):
    return torch.zeros_like(call.outputs)


def test_one_pass_at_all_hook_points_equals_independent_hooks(
    get_model_directory, load_family, transformer_family, sequences
):
    model = load_family(transformer_family)
    batch = model.create_batch(sequences)
    reference = AutoModelForCausalLM.from_pretrained(get_model_directory(transformer_family)).eval()
    recorded = {}

    def record_call(key, module, args, output):
        recorded[key] = (args[0].clone(), (output[0] if isinstance(output, tuple) else output).clone())

    for layer, block in enumerate(reference.get_submodule(BLOCK_PATHS.get(transformer_family, "model.layers"))):
        block.register_forward_hook(partial(record_call, ("block", layer)))
        mlp = block.fc1 if transformer_family == "opt" else block.mlp
        mlp.register_forward_hook(partial(record_call, ("mlp", layer)))
    with torch.no_grad():
        reference(batch.input_ids)

    passes = []
    with model.blocks[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        activations = model.capture_activations(batch, ALL_HOOK_POINTS)
    assert len(passes) == 1
    for layer in (0, 1):
        block_input, block_output = recorded["block", layer]
        resid, mlp, attn, transcoder = (activations[HookPoint(layer, site)] for site in SITES)
        assert_close(resid, block_output)
        assert_close(block_input + attn + mlp, block_output)
        assert_close(activations[HookPoint(layer - 1)], block_input)
        assert_close(transcoder[..., :32], recorded["mlp", layer][0].view_as(mlp))
        assert torch.equal(transcoder[..., 32:], mlp)
    for hook_point in ALL_HOOK_POINTS:
        assert torch.equal(model.capture_activations(batch, [hook_point])[hook_point], activations[hook_point])


@pytest.mark.parametrize("layer", [0, 1])
def test_zeroing_both_sublayers_leaves_the_block_input(load_family, transformer_family, sequences, layer):
    model = load_family(transformer_family)
    batch = model.create_batch(sequences)
    attention = HookPoint(layer, "attn")
    clean = model.capture_activations(batch, [HookPoint(layer - 1), attention])
    with model.register_intervention(HookPoint(layer, "mlp"), zero_outputs):
        assert torch.equal(model.capture_activations(batch, [attention])[attention], clean[attention])
        with model.register_intervention(attention, zero_outputs):
            block_output = model.capture_activations(batch, [HookPoint(layer)])[HookPoint(layer)]
    assert_close(block_output, clean[HookPoint(layer - 1)])


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_a_sequence_is_the_same_alone_or_padded(load_family, transformer_family, sequences, padding_side):
    model = load_family(transformer_family)
    alone = model.create_batch(sequences[1:])
    padded = model.create_batch(sequences, padding_side=padding_side)
    content_mask = model.get_content_mask(padded)[1]
    expected = model.capture_activations(alone, ALL_HOOK_POINTS)
    for hook_point, activations in model.capture_activations(padded, ALL_HOOK_POINTS).items():
        assert_close(activations[1, content_mask], expected[hook_point][0, 1:])
    assert_close(model.compute_logits(padded)[1, content_mask], model.model(alone.input_ids).logits[0, 1:])


def test_nothing_after_the_deepest_hook_point_runs(model, sequences):
    calls = []
    for module in (model.blocks[1], model.blocks[0].mlp, model.model.lm_head):
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    batch = model.create_batch(sequences)
    assert model.capture_activations(batch, []) == {}
    model.capture_activations(batch, [HookPoint(0, "attn"), HookPoint(-1), HookPoint(-1)])
    assert calls == []
    model.capture_activations(batch, [HookPoint(0), HookPoint(0, "attn")])
    assert calls == [model.blocks[0].mlp]


def test_a_refused_capture_leaves_no_hook(model, sequences, list_modified_modules):
    with pytest.raises(InputError, match="layer 2 is out of range"):
        model.capture_activations(model.create_batch(sequences), [HookPoint(0), HookPoint(2)], exact=True)
    with pytest.raises(InputError, match="257 tokens are more than the 256"):
        model.capture_activations(model.create_batch([[0] * 257]), [HookPoint(0)])
    assert list_modified_modules(model.model) == []
