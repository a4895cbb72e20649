"""16-bit and oneDNN products, against torch's own fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from sae.models import precision
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel

LAST = HookPoint(1)
requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


def capture_last(model, sequences, **options):
    return model.capture_activations(model.create_batch(sequences), [LAST], **options)[LAST]


@pytest.fixture
def onednn_layers(monkeypatch):
    """Selects the oneDNN products on any CPU, and lists the layers that ran through them."""
    layers = []
    multiply = precision._multiply_with_onednn

    def record_product(layer, x):
        layers.append(layer)
        return multiply(layer, x)

    monkeypatch.setattr(precision, "is_onednn_fp32_faster", lambda: True)
    monkeypatch.setattr(precision, "_multiply_with_onednn", record_product)
    return layers


@requires_onednn
@pytest.mark.parametrize(("family", "linear_count"), [("gpt2", 9), ("llama", 15)])
def test_onednn_runs_every_product_and_gives_the_logits_of_torch(
    load_family, onednn_layers, list_modified_modules, family, linear_count
):
    model = load_family(family)
    token_ids = torch.arange(24).view(3, 8)
    with model.use_precision(exact=True):
        with model.use_precision(exact=True):
            pass
        actual = model.model(token_ids, logits_to_keep=2).logits
    torch.testing.assert_close(actual, model.model(token_ids, logits_to_keep=2).logits, atol=1e-5, rtol=1e-5)
    assert len(onednn_layers) == len(set(onednn_layers)) == linear_count
    assert list_modified_modules(model.model) == []


@requires_onednn
@pytest.mark.parametrize("is_outer_exact", [False, True])
def test_16_bits_take_precedence_in_nested_blocks(load_family, onednn_layers, sequences, is_outer_exact):
    model = load_family("gpt2", "bf16")
    batch = model.create_batch(sequences)
    with model.use_precision():
        expected = model.compute_logits(batch)
    with model.use_precision(is_outer_exact), model.use_precision(not is_outer_exact), model.use_precision():
        torch.testing.assert_close(model.compute_logits(batch), expected)
    assert onednn_layers == [model.model.lm_head]


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("is_loaded_by_user", [False, True])
def test_16_bits_stay_near_fp32_and_follow_edited_weights(model, tiny_model, sequences, name, is_loaded_by_user):
    if is_loaded_by_user:
        model = LanguageModel.from_model(AutoModelForCausalLM.from_pretrained(tiny_model))
    rounded_model = LanguageModel.from_model(model.model, model.tokenizer, name)
    layer = model.blocks[0].mlp.c_proj
    for parameter in (layer.weight, layer.bias, layer.weight):
        expected = capture_last(model, sequences)
        assert 0 < (capture_last(rounded_model, sequences) - expected).norm() < 0.02 * expected.norm()
        with torch.no_grad():
            parameter.mul_(-2)


def test_a_linear_layer_with_its_own_forward_keeps_it(model, sequences):
    class Linear(torch.nn.Linear):  # adapter libraries reuse the name
        def forward(self, x):
            return super().forward(x) + 5

    model.blocks[0].mlp.c_fc = Linear(32, 128)
    expected = capture_last(model, sequences)
    actual = capture_last(LanguageModel.from_model(model.model, model.tokenizer, "bf16"), sequences, exact=True)
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN cannot emulate bf16 on this CPU")
def test_auto_selects_bf16_only_where_the_trial_is_accurate(model, sequences, monkeypatch):
    monkeypatch.setattr(precision, "MIN_16_BIT_HIDDEN_SIZE", 0)
    monkeypatch.setattr(precision, "list_fast_precisions", lambda device: ["bf16"])
    automatic = LanguageModel.from_model(model.model, model.tokenizer)
    expected = capture_last(model, sequences)
    assert automatic.precision == "bf16"
    assert (capture_last(automatic, sequences) - expected).abs().max() > 1e-3
    torch.testing.assert_close(capture_last(automatic, sequences, exact=True), expected)

    model.blocks[1].mlp.c_proj.bias.add_(1000)  # the variation is now below the resolution of bf16
    for hook_points, name in [([HookPoint(0)], "bf16"), ([HookPoint(0), LAST], "fp32"), ([], "fp32")]:
        assert LanguageModel.from_model(model.model, model.tokenizer, hook_points=hook_points).precision == name


def test_a_cpu_limited_to_avx2_has_no_fast_precision(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert precision.list_fast_precisions(torch.device("cpu")) == []
    assert not precision.is_onednn_fp32_faster()
