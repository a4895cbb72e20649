from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from sae import InputError

# 21 spliced tokens, which is enough for the fast kernels.
INPUT_IDS = torch.randint(1, 400, (2, 12), generator=torch.Generator().manual_seed(0)) * (torch.arange(12) > 0)
INPUT_IDS[1, 6] = 0  # an EOS
IS_CONTENT = (INPUT_IDS != 0)[..., None]
both_error_modes = pytest.mark.parametrize("keep_error", [False, True])


class ReferenceSplice:
    """A dense splice whose error term, if it is kept, stays in the graph. `offset.grad` is the codes' gradient."""

    def __init__(self, reference, sae, keep_error):
        self.encode = reference.encode
        self.sae = sae
        self.keep_error = keep_error
        self.offset = torch.zeros(*INPUT_IDS.shape, sae.width, requires_grad=True)

    def __call__(self, module_input, output):
        codes, scale = self.encode(self.sae, module_input if self.sae.origin.site == "transcoder" else output)
        self.codes = codes.detach() * IS_CONTENT
        error = output - (codes @ self.sae.W_dec + self.sae.b_dec) * scale
        reconstruction = ((codes + self.offset) @ self.sae.W_dec + self.sae.b_dec) * scale
        return torch.where(IS_CONTENT, reconstruction + self.keep_error * error, output)


@pytest.fixture(scope="module")
def scope(create_scope):
    return create_scope()


def compute_metric(logits):
    return logits.float().log_softmax(-1)[..., 5].sum()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4 * max(1, expected.abs().max().item()), rtol=0)


@both_error_modes
@pytest.mark.parametrize(
    "sites",
    [
        [(0, "resid", "h.0")],
        [(0, "transcoder", "h.0.mlp")],
        [(-1, "resid", "drop"), (0, "resid", "h.0"), (1, "transcoder", "h.1.mlp"), (1, "resid", "h.1")],
    ],
    ids=["resid", "transcoder", "four sites"],
)
def test_logits_codes_and_gradients_equal_dense_autograd(
    scope, create_scope, reference, sae_settings, sites, keep_error
):
    edits = {}
    blocks = []
    for seed, (layer, site, path) in enumerate(sites):
        site_scope = create_scope(layer, site, model=scope.language_model, seed=seed, **sae_settings)
        edits[f"transformer.{path}"] = ReferenceSplice(reference, site_scope.sae, keep_error)
        blocks.append(site_scope.splice_reconstruction(keep_error))
    expected_logits = reference.compute_logits(INPUT_IDS, edits)
    compute_metric(expected_logits).backward()

    with ExitStack() as stack:
        splices = [stack.enter_context(block) for block in blocks]
        logits = scope.model(INPUT_IDS).logits
    compute_metric(logits).backward()

    assert_close(logits, expected_logits)
    for splice, expected in zip(splices, edits.values(), strict=True):
        assert_close(splice.codes, expected.codes)
        assert_close(splice.codes.grad, expected.offset.grad)
        assert splice.codes.grad[splice.codes == 0].any()
    assert all(parameter.grad is None for parameter in scope.model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_keeping_the_error_changes_neither_the_logits_nor_the_models_gradients(create_scope, dtype):
    scope = create_scope(normalize="layer_norm")
    parameters = list(scope.model.to(dtype).requires_grad_().parameters())
    expected_logits = scope.model(INPUT_IDS).logits
    expected_gradients = torch.autograd.grad(compute_metric(expected_logits), parameters)
    with scope.splice_reconstruction(keep_error=True) as spliced:
        logits = scope.model(INPUT_IDS).logits
    *gradients, code_gradients = torch.autograd.grad(compute_metric(logits), [*parameters, spliced.codes])
    assert torch.equal(logits, expected_logits)
    assert all(map(torch.equal, gradients, expected_gradients))
    assert code_gradients.isfinite().all()
    assert code_gradients.any()


def test_an_unfrozen_dictionary_gets_the_gradients_of_dense_autograd(create_scope, reference, sae_settings):
    scope = create_scope(**sae_settings)
    sae = scope.sae.requires_grad_()
    weights = [sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec]
    expected_logits = reference.compute_logits(INPUT_IDS, {"transformer.h.0": ReferenceSplice(reference, sae, False)})
    with scope.splice_reconstruction():
        gradients = torch.autograd.grad(compute_metric(scope.model(INPUT_IDS).logits), weights)
    for actual, expected in zip(gradients, torch.autograd.grad(compute_metric(expected_logits), weights), strict=True):
        assert_close(actual, expected)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 3), st.integers(0, 3), st.booleans())
def test_padding_has_zero_codes_and_changes_nothing(scope, left, right, keep_error):
    mask = pad(torch.ones_like(INPUT_IDS), (left, right))
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    with scope.splice_reconstruction(keep_error) as spliced:
        compute_metric(scope.model(INPUT_IDS).logits).backward()
        expected = spliced.codes
        compute_metric(scope.model(pad(INPUT_IDS, (left, right)), **inputs).logits[:, left : left + 12]).backward()
    assert_close(spliced.codes, pad(expected, (0, 0, left, right)))
    assert_close(spliced.codes.grad, pad(expected.grad, (0, 0, left, right)))


@both_error_modes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_results_are_the_same_without_gradients(scope, keep_error, mode):
    with scope.splice_reconstruction(keep_error) as spliced:
        expected_logits = scope.model(INPUT_IDS).logits
        expected_codes = spliced.codes
        with mode():
            logits = scope.model(INPUT_IDS).logits
    assert_close(logits, expected_logits)
    assert_close(spliced.codes, expected_codes)
    assert not spliced.codes.requires_grad


@both_error_modes
def test_a_lone_bos_is_unchanged(scope, keep_error):
    expected = scope.model(INPUT_IDS[:, :1]).logits
    with scope.splice_reconstruction(keep_error) as spliced:
        logits = scope.model(INPUT_IDS[:, :1]).logits
    compute_metric(logits).backward()
    assert torch.equal(logits, expected)
    assert torch.equal(spliced.codes, torch.zeros(2, 1, 64))
    assert not spliced.codes.grad.any()


def test_generation_is_spliced_with_and_without_a_cache(scope):
    settings = {"temperature": 0, "max_new_tokens": 8}
    unspliced = scope.generate("A dog", **settings)
    with scope.splice_reconstruction():
        assert scope.generate("A dog", **settings) == scope.generate("A dog", use_cache=False, **settings) != unspliced
    assert scope.generate("A dog", **settings) == unspliced


def test_a_splice_reads_the_output_of_an_earlier_clamp(scope, reference):
    with scope.clamp({3: 5.0}):
        clamped = scope.model(INPUT_IDS, output_hidden_states=True).hidden_states[1]
        with scope.splice_reconstruction() as spliced, scope.clamp({}):
            scope.model(INPUT_IDS)
    assert_close(spliced.codes, reference.encode(scope.sae, clamped)[0] * IS_CONTENT)


def test_a_transcoders_splice_that_would_erase_a_clamp_is_refused(create_scope):
    scope = create_scope(0, "transcoder")
    with scope.clamp({1: 50.0}), pytest.raises(InputError, match="before the clamp"), scope.splice_reconstruction():
        pass
    with scope.splice_reconstruction():
        unsteered = scope.model(INPUT_IDS).logits
        with scope.clamp({1: 50.0}):
            assert (scope.model(INPUT_IDS).logits - unsteered).abs().max() > 0.1


def test_a_splice_past_the_context_prints_one_message(scope, capsys):
    with scope.splice_reconstruction():
        scope.model(INPUT_IDS.repeat(1, 3))
        scope.model(INPUT_IDS.repeat(1, 3))
    assert capsys.readouterr().err.count("context of 32") == 1


def test_reading_the_codes_before_a_forward_pass_is_refused(scope):
    with scope.splice_reconstruction() as spliced, pytest.raises(InputError, match="call the model"):
        _ = spliced.codes


@both_error_modes
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_splices_like_the_cpu(scope, create_scope, keep_error):
    cuda = create_scope(device="cuda")
    with scope.splice_reconstruction(keep_error) as expected, cuda.splice_reconstruction(keep_error) as actual:
        compute_metric(scope.model(INPUT_IDS).logits).backward()
        compute_metric(cuda.model(INPUT_IDS.cuda()).logits).backward()
    torch.testing.assert_close(actual.codes.cpu(), expected.codes, atol=1e-2, rtol=0)
    torch.testing.assert_close(actual.codes.grad.cpu(), expected.codes.grad, atol=1e-2, rtol=0)
