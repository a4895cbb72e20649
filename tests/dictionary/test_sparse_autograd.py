import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sae import Origin

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
ACTIVATIONS = ["relu", "jumprelu", "topk"]


def compute_gradients(module, x, codes, output):
    """The gradients of a loss on both the dense codes and the output, to the input and the four weights."""
    generator = torch.Generator().manual_seed(0)
    loss = sum((tensor * torch.randn(tensor.shape, generator=generator)).sum() for tensor in (codes, output))
    return torch.autograd.grad(loss, [x, module.W_enc, module.b_enc, module.W_dec, module.b_dec])


def assert_gradients_equal_saelens(sae_lens, sae, directory):
    sae.save(directory)
    reference = sae_lens.SAE.load_from_disk(directory)
    for leading_shape in [(), (2, 3), (5, 20)]:
        x = (2 * torch.randn(*leading_shape, 24) + 0.7).requires_grad_()
        for use_dense_codes in (False, True):
            expected_codes = reference.encode(x)
            expected = compute_gradients(reference, x, expected_codes, reference.decode(expected_codes))
            codes = sae.encode(x)
            output = sae.decode(codes.to_dense() if use_dense_codes else codes)
            assert all(gradient.any() for gradient in expected)
            actual = compute_gradients(sae, x, codes.to_dense(), output)
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("subtract_b_dec", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_autoencoder_gradients_equal_saelens(sae_lens, create_sae, tmp_path, activation, subtract_b_dec, normalize):
    sae = create_sae(activation, subtract_b_dec=subtract_b_dec, normalize=normalize)
    assert_gradients_equal_saelens(sae_lens, sae, tmp_path)


@pytest.mark.parametrize("d_out", [24, 10])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_transcoder_gradients_equal_saelens(sae_lens, create_sae, tmp_path, activation, d_out):
    sae = create_sae(activation, d_out=d_out, origin=Origin("model", 5, "transcoder"))
    assert_gradients_equal_saelens(sae_lens, sae, tmp_path)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_first_and_second_derivatives_of_a_centered_dictionary_equal_dense_autograd(
    create_sae, compute_expected, is_frozen
):
    sae = create_sae(normalize="center", subtract_b_dec=True).requires_grad_(not is_frozen)
    x = torch.randn(40, 24, requires_grad=True)
    tensors = [x] if is_frozen else [x, *sae.parameters()]

    def differentiate_twice(output):
        first = torch.autograd.grad(output.square().mean(), tensors, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    expected = differentiate_twice(compute_expected(sae, x)[1])
    torch.testing.assert_close(differentiate_twice(sae(x)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("row_count", [2, 20])
def test_an_fp64_dictionary_passes_gradcheck(create_sae, row_count):
    sae = create_sae("topk", d=5, width=12, normalize="layer_norm").double()
    x = torch.randn(row_count, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, *_: sae(x), [x, *sae.parameters()], fast_mode=True)


def test_dense_codes_receive_a_gradient_for_inactive_latents(create_sae):
    sae = create_sae()
    codes = sae.encode(torch.randn(2, 20, 24)).to_dense()
    codes.retain_grad()
    sae.decode(codes).sum().backward()
    torch.testing.assert_close(codes.grad, sae.W_dec.sum(1).expand(2, 20, -1))


@pytest.mark.parametrize("row_count", [3, 40])
def test_values_are_identical_with_and_without_gradients(create_sae, row_count):
    sae = create_sae("jumprelu")
    x = torch.randn(row_count, 24)
    with torch.no_grad():
        expected = sae(x)
    assert sae(x).requires_grad and torch.equal(sae(x), expected)


class LargestTensorRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [tensor.numel() for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


def test_no_tensor_scales_with_tokens_times_width_or_pairs_times_d(create_sae):
    sae = create_sae("topk", d=64, width=2048, k=32)
    x = torch.randn(4096, 64, requires_grad=True)
    sae.encode(x)  # allocates the screen's fixed-size buffers
    with LargestTensorRecorder() as recorder:
        sae(x).square().sum().backward()
    assert x.numel() <= recorder.max_element_count <= 4 * x.numel()  # both products are 32 times x's size
