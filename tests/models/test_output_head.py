"""Logits from deferred states, and the logits of a direction, against the model's own."""

import pytest
import torch

from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.output_head import OutputHead

SCALED_FAMILIES = ["cohere", "granite", "minicpm3"]


def assert_head_gives_the_loss_of_the_model(model, sequence, tolerance):
    batch = model.create_batch([sequence])
    head = OutputHead(model)
    with head.defer_projection():
        states = model.compute_logits(batch)[0, :-1]
    loss = torch.nn.functional.cross_entropy(head.compute_logits(states).float(), batch.input_ids[0, 1:])
    expected = model.model(batch.input_ids, labels=batch.input_ids).loss
    assert float(loss) == pytest.approx(float(expected), rel=tolerance)
    return states


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2)])
def test_the_output_head_gives_the_loss_of_the_model(load_family, transformer_family, sequences, precision, tolerance):
    states = assert_head_gives_the_loss_of_the_model(
        load_family(transformer_family, precision), sequences[0], tolerance
    )
    assert states.shape[-1] == 32


@pytest.mark.parametrize("family", SCALED_FAMILIES)
def test_a_scaled_head_is_deferred_too(create_model, tiny_tokenizer, sequences, family):
    model = LanguageModel.from_model(create_model(family), tiny_tokenizer)
    assert assert_head_gives_the_loss_of_the_model(model, sequences[0], 1e-5).shape[-1] == 32


def test_an_unknown_transform_is_left_to_the_model(model, sequences):
    model.model.lm_head.register_forward_hook(lambda _, args, output: output.sin())
    assert_head_gives_the_loss_of_the_model(model, sequences[0], 1e-5)
    assert model.project_to_logits(torch.eye(32)) is None


@pytest.mark.parametrize("family", ["gpt2", "llama", "llama4_text", "gemma3_text", "opt", "rwkv", *SCALED_FAMILIES])
def test_the_projection_of_a_direction_is_what_it_adds_to_the_logits(create_model, tiny_tokenizer, family):
    model = LanguageModel.from_model(create_model(family), tiny_tokenizer)
    direction = torch.randn(32, generator=torch.Generator().manual_seed(0)) + 0.5
    is_layer_norm = family in ("gpt2", "opt", "rwkv", "cohere")
    direction /= direction.std(correction=0) if is_layer_norm else direction.square().mean().sqrt()
    logits = []
    for sign in (1, -1):
        with model.register_intervention(
            HookPoint(1), lambda call, sign=sign: sign * direction.expand_as(call.outputs)
        ):
            logits.append(model.model(torch.tensor([[5]])).logits[0])
    expected = (logits[0] - logits[1]) / 2
    assert (model.project_to_logits(direction[None]) - expected).norm() < 1e-3 * expected.norm()
