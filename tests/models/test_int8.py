"""The int8 model against the same model in fp32."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae import Scope, train
from sae.kernels.cpu.int8_linear import Int8Linear
from sae.models import int8
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.text_generation import FIRST_BATCH_ROWS, sample_sequences

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 CPU with AVX2")
HOOK_POINTS = [HookPoint(0, "mlp"), HookPoint(1)]


@pytest.fixture
def int8_call_counts(monkeypatch):
    """Enables int8 for tiny models on any x86 CPU, and lists the row count of each int8 product."""
    monkeypatch.setattr(int8, "MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(int8, "is_int8_faster", lambda: True)
    monkeypatch.setattr("sae.harvest.live_source.MIN_INT8_TOKENS", 0)
    row_counts = []
    multiply = Int8Linear.__call__
    monkeypatch.setattr(Int8Linear, "__call__", lambda self, x: row_counts.append(len(x)) or multiply(self, x))
    return row_counts


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    input_size=st.integers(8, 200),
    output_size=st.integers(8, 70),
    scale=st.sampled_from([1e-3, 1, 1e3]),
    apply_gelu=st.booleans(),
)
def test_a_linear_layer_is_accurate_despite_offsets_and_huge_columns(input_size, output_size, scale, apply_gelu):
    generator = torch.Generator().manual_seed(input_size * output_size)
    column_scales = torch.where(torch.arange(input_size) % 50 == 3, 100.0, 1.0) * scale
    x = (torch.randn(300, input_size, generator=generator) + 20) * column_scales
    weight = torch.randn(output_size, input_size, generator=generator) / column_scales / input_size**0.5
    bias = torch.randn(output_size, generator=generator) - weight @ x.mean(0)
    expected = x.double() @ weight.double().T + bias
    expected = torch.nn.functional.gelu(expected) if apply_gelu else expected
    actual = Int8Linear(weight, bias, x[:100], apply_gelu)(x[100:])
    assert compute_relative_error(actual, expected[100:]) < 0.03


def test_a_column_that_is_0_in_the_sample_may_be_active_later():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300, 128, generator=generator).relu()
    x[:100, :80] = 0  # most of a sparse ReLU's outputs are never active in a short text
    weight = torch.randn(32, 128, generator=generator)
    actual = Int8Linear(weight, None, x[:100])(x[100:])
    assert compute_relative_error(actual, x[100:] @ weight.T) < 0.04


SATURATION_SCRIPT = """
import torch
from sae.kernels.cpu import int8_linear

int8_linear.select_fastest_method = lambda: "{method}"
torch.manual_seed(0)
x, weight = torch.randn(2, 200, 256)
expected = x @ weight.T
print(float((int8_linear.Int8Linear(weight, None, x)(x) - expected).norm() / expected.norm()))
"""


@pytest.mark.parametrize("method", ["avx2", "fp32"])  # the latter where numba compiles for a generic CPU
def test_products_do_not_saturate_without_vnni(method):
    # oneDNN reads its instruction set once, so this needs a process of its own.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", SATURATION_SCRIPT.format(method=method)], env=environment)
    assert float(output) < 0.02


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("first_token_ids", [(0, 0), (7, 9)])
def test_blocks_are_close_and_position_0_is_exact(save_model, family, first_token_ids, int8_call_counts):
    model = LanguageModel.load(save_model(family, intermediate_size=96), "cpu", hook_points=HOOK_POINTS)
    batch = model.create_batch([[first, *range(20 + first, 50 + first)] for first in first_token_ids])
    expected = model.capture_activations(batch, HOOK_POINTS)
    with int8.Int8Blocks(model, HOOK_POINTS).use_int8():
        actual = model.capture_activations(batch, HOOK_POINTS)
    for hook_point in HOOK_POINTS:
        assert 0 < compute_relative_error(actual[hook_point].flatten(0, 1), expected[hook_point].flatten(0, 1)) < 0.1
        torch.testing.assert_close(actual[hook_point][:, 0], expected[hook_point][:, 0], atol=5e-3, rtol=1e-3)
    assert not any("forward" in vars(module) for module in model.model.modules())


def test_a_requested_precision_or_a_large_error_disables_int8(tiny_model, int8_call_counts, monkeypatch):
    model = LanguageModel.load(tiny_model, "cpu")
    assert int8.create_int8_blocks(model, HOOK_POINTS) is not None
    assert int8.create_int8_blocks(LanguageModel.load(tiny_model, "cpu", "fp32"), HOOK_POINTS) is None
    monkeypatch.setattr(int8, "ERROR_TOLERANCE", 1e-4)
    assert int8.create_int8_blocks(model, HOOK_POINTS) is None


@pytest.mark.parametrize("family", ["opt", "falcon", "mixtral"])
def test_a_model_whose_weights_would_mostly_stay_in_fp32_does_not_use_int8(
    create_model, tiny_tokenizer, family, int8_call_counts
):
    model = LanguageModel.from_model(create_model(family), tiny_tokenizer)
    assert int8.create_int8_blocks(model, [HookPoint(1)]) is None


def test_the_error_of_a_transcoder_covers_its_small_target(create_model, tiny_tokenizer):
    model = LanguageModel.from_model(create_model("gpt2"), tiny_tokenizer)
    model.blocks[0].mlp.c_proj.weight *= 1e-3
    blocks = int8.Int8Blocks(model, [HookPoint(0, "transcoder")])
    assert blocks.measure_error([HookPoint(0, "transcoder")]) >= blocks.measure_error([HookPoint(0, "mlp")])


def test_another_threads_pass_cannot_calibrate_the_layers(model, monkeypatch):
    is_lock_available = []

    def try_lock():
        is_lock_available.append(model.lock.acquire(blocking=False))
        if is_lock_available[-1]:
            model.lock.release()

    def create_batch(model):  # runs while the calibration hooks are installed
        with ThreadPoolExecutor(1) as executor:
            executor.submit(try_lock).result()
        return create_calibration_batch(model)

    create_calibration_batch = int8.create_calibration_batch
    monkeypatch.setattr(int8, "create_calibration_batch", create_batch)
    int8.Int8Blocks(model, HOOK_POINTS)
    assert is_lock_available == [False]


def test_conversion_ignores_the_callers_autocast(model, int8_call_counts):
    expected = int8.create_int8_blocks(model, HOOK_POINTS).measure_error(HOOK_POINTS)
    with torch.autocast("cpu", torch.bfloat16):
        blocks = int8.create_int8_blocks(model, HOOK_POINTS)
    assert blocks.measure_error(HOOK_POINTS) == expected


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_int8_sampling_works_where_auto_selects_bf16(load_family, family, int8_call_counts, monkeypatch):
    monkeypatch.setattr(int8, "ERROR_TOLERANCE", 1)
    model = load_family(family)
    model.precision = "bf16"
    sequences = list(islice(sample_sequences(model, 6, "seed"), FIRST_BATCH_ROWS, 2 * FIRST_BATCH_ROWS))
    assert 2 * FIRST_BATCH_ROWS in int8_call_counts
    assert {len(sequence) for sequence in sequences} == {6}


def test_training_uses_int8_and_its_figures_are_of_the_exact_model(tiny_model, corpus, tmp_path, int8_call_counts):
    options = {"model": tiny_model, "layer": 1, "data": corpus, "context": 32, "width": 128, "l0": 8, "tokens": 40_000}
    figures = train(out=tmp_path / "run", wandb=False, device="cpu", **options).metadata["evaluation"]
    assert int8_call_counts
    int8_call_counts.clear()
    exact_figures = Scope.load(tmp_path / "run", device="cpu", precision="fp32").evaluate()
    assert figures["explained_variance"] == pytest.approx(exact_figures["explained_variance"], abs=1e-5)
    fp32_figures = train(precision="fp32", device="cpu", **options).metadata["evaluation"]
    assert not int8_call_counts
    assert 1 - figures["explained_variance"] < 1.1 * (1 - fp32_figures["explained_variance"])


def test_text_sampled_in_int8_is_as_likely_as_the_exact_models(tiny_model, int8_call_counts):
    mean_losses = []
    for precision in ("auto", "fp32"):
        model = LanguageModel.load(tiny_model, "cpu", precision)
        sequences = islice(sample_sequences(model, 24, "seed"), FIRST_BATCH_ROWS, 3 * FIRST_BATCH_ROWS)
        token_ids = torch.tensor([model.add_special_tokens(sequence) for sequence in sequences])
        mean_losses.append(float(model.model(token_ids, labels=token_ids).loss))
    assert 2 * FIRST_BATCH_ROWS in int8_call_counts
    assert mean_losses[0] == pytest.approx(mean_losses[1], abs=0.05)
