import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae import InputError
from sae.dictionary.sae import DENSE_ENCODE_MAX_ROWS

ACTIVATIONS = ["relu", "jumprelu", "topk"]
NORMALIZATIONS = ["none", "center", "layer_norm", "constant_norm_rescale"]


@pytest.mark.parametrize("row_count", [DENSE_ENCODE_MAX_ROWS, 300])
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_codes_and_output_equal_the_dense_formula(
    create_sae, assert_outputs, compute_expected, activation, normalize, row_count
):
    x = 2 * torch.randn(row_count, 24) + 0.7
    for subtract_b_dec in (False, True):
        sae = create_sae(activation, normalize=normalize, subtract_b_dec=subtract_b_dec)
        assert_outputs(sae, x, *compute_expected(sae, x))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(ACTIVATIONS), st.integers(1, 70), st.integers(2, 40), st.integers(1, 90), st.integers(1, 9))
def test_any_size_gives_ordered_positive_codes_and_the_dense_result(
    create_sae, compute_expected, activation, row_count, d, width, d_out
):
    torch.manual_seed(row_count)
    sae = create_sae(activation, d, width, d_out)
    x = 2 * torch.randn(row_count, d)
    codes = sae.encode(x)
    assert codes.shape == (row_count, width) and (codes.values > 0).all()
    assert ((codes.rows * width + codes.latents).diff() > 0).all()
    assert codes.offsets.diff().tolist() == codes.rows.bincount(minlength=row_count).tolist()
    torch.testing.assert_close((codes.to_dense(), sae.decode(codes)), compute_expected(sae, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("leading_shape", [(), (2, 3), (3, 4, 5)])
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_leading_dimensions_are_preserved(create_sae, assert_outputs, compute_expected, normalize, leading_shape):
    sae = create_sae("topk", normalize=normalize)
    x = 2 * torch.randn(*leading_shape, 24) + 0.7
    expected_codes, expected_output = compute_expected(sae, x)
    assert sae.encode(x).shape == (*leading_shape, 150)
    assert_outputs(sae, x, expected_codes, expected_output)
    for output in (sae(x), sae.decode(sae.encode(x).to_dense()), sae.decode(expected_codes, x)):
        torch.testing.assert_close(output, expected_output, atol=3e-4, rtol=1e-4)


def test_dense_codes_without_their_normalization_are_refused(create_sae):
    sae = create_sae(normalize="layer_norm")
    x = torch.randn(5, 24)
    scaled_codes = 2 * sae.encode(x).to_dense()
    with pytest.raises(InputError, match=r"decode\(codes, x\)"):
        sae.decode(scaled_codes)
    with pytest.raises(InputError, match="5 tokens, but the activations have 1"):
        sae.decode(scaled_codes, x[0])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_codes_do_not_depend_on_other_rows_of_the_batch(create_sae, activation):
    sae = create_sae(activation)
    x = torch.randn(60, 24)
    x[::7] *= 1000
    row_by_row = torch.stack([sae.encode(row).to_dense() for row in x])
    torch.testing.assert_close(sae.encode(x).to_dense(), row_by_row, atol=1e-3, rtol=1e-4)
    assert torch.equal(sae.encode(x).to_dense()[:30], sae.encode(x[:30]).to_dense())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_outlier_dimension_loses_no_code(create_sae, compute_expected, activation):
    sae = create_sae(activation).requires_grad_(False)
    x = torch.randn(200, 24)
    x[:, 3] += 3000
    sae.encoder[:, 3] *= 1e-3
    torch.testing.assert_close(sae.encode(x).to_dense(), compute_expected(sae, x)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("leading_shape", [(0,), (3, 0)])
@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_empty_batch_gives_empty_results_and_zero_gradients(create_sae, activation, normalize, leading_shape):
    sae = create_sae(activation, normalize=normalize)
    x = torch.empty(*leading_shape, 24)
    codes = sae.encode(x)
    assert codes.to_dense().shape == (*leading_shape, 150)
    assert sae.decode(codes).shape == sae.decode(codes.to_dense()).shape == x.shape
    assert sae.encode_latents(x, [1, 2]).shape == (*leading_shape, 2)
    sae(x).sum().backward()
    assert not sae.W_enc.grad.any() and not sae.W_dec.grad.any()


@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_with_no_active_latent_the_output_is_the_bias(create_sae, activation, row_count):
    sae = create_sae(activation)
    codes = sae.encode(torch.zeros(row_count, 24))
    assert len(codes.values) == 0 and torch.equal(sae.decode(codes), sae.b_dec.expand(row_count, -1))


@pytest.mark.parametrize("normalize", NORMALIZATIONS[2:])
def test_a_zero_vector_gives_a_finite_output_and_gradient(create_sae, normalize):
    sae = create_sae(normalize=normalize, subtract_b_dec=True)
    x = torch.zeros(1, 24, requires_grad=True)
    output = sae(x)
    output.sum().backward()
    assert output.isfinite().all() and x.grad.isfinite().all()


def test_tied_latents_give_exactly_k_codes(create_sae):
    sae = create_sae("topk").requires_grad_(False)
    sae.encoder[:] = 0
    sae.b_enc[:] = 1
    for row_count in (1, 40):
        assert sae.encode(torch.ones(row_count, 24)).offsets.diff().tolist() == [7] * row_count


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_encode_latents_equals_those_columns_of_the_codes(create_sae, compute_expected, activation, requires_grad):
    sae = create_sae(activation, normalize="layer_norm", subtract_b_dec=True).requires_grad_(requires_grad)
    x = torch.randn(4, 9, 24, requires_grad=requires_grad)
    latent_ids = torch.arange(149, 0, -3)
    expected = compute_expected(sae, x)[0][..., latent_ids]
    actual = sae.encode_latents(x, latent_ids)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sae.compute_output_scale(x), x.std(-1, keepdim=True))
    if requires_grad:
        gradients = [torch.autograd.grad(codes.square().sum(), [x, sae.W_enc]) for codes in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_selected_latents_form_a_frozen_dictionary_with_the_same_codes(create_sae, compute_expected):
    sae = create_sae("jumprelu", normalize="layer_norm", subtract_b_dec=True)
    x = torch.randn(40, 24)
    latent_ids = [140, 3, 77, 3]
    subset = sae.select_latents(latent_ids)
    codes = subset.encode(x).to_dense()
    assert codes.any() and not codes.requires_grad
    assert torch.equal(subset.decoder, sae.decoder[latent_ids])
    torch.testing.assert_close(codes, compute_expected(sae, x)[0][:, latent_ids])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_input_may_have_any_float_dtype_or_layout_and_is_not_modified(
    create_sae, assert_outputs, compute_expected, dtype
):
    sae = create_sae(subtract_b_dec=True)
    x = torch.randn(24, 50).to(dtype).T.requires_grad_()
    original = x.detach().clone()
    assert_outputs(sae, x, *compute_expected(sae, original))
    assert torch.equal(x, original)


def test_a_read_only_reversed_numpy_array_is_accepted(create_sae, assert_outputs, compute_expected):
    sae = create_sae()
    array = np.random.default_rng(0).normal(size=(40, 24))[::-1]
    array.flags.writeable = False
    assert_outputs(sae, array, *compute_expected(sae, torch.from_numpy(array.copy())))


@pytest.mark.parametrize("row_count", [2, 40])
def test_autocast_does_not_round_the_codes(create_sae, assert_outputs, compute_expected, row_count):
    sae = create_sae()
    x = torch.randn(row_count, 24)
    expected_codes, expected_output = compute_expected(sae, x)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):  # the second call uses the screen's cache
            assert_outputs(sae, x, expected_codes, expected_output)
        torch.testing.assert_close(sae.decode(expected_codes), expected_output)


def test_threads_may_share_a_dictionary(create_sae):
    sae = create_sae()
    batches = list(torch.randn(8, 500, 24))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(sae, batches))
    assert all(torch.equal(output, sae(x)) for x, output in zip(batches, outputs, strict=True))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor(1.0), "size 24, got a scalar"),
        (torch.zeros(3, 25), "size 24, got 25"),
        (torch.full((3, 24), torch.nan), "NaN"),
        (torch.full((40, 24), torch.inf), "infinite"),
        (torch.full((40, 24), 1e20), "norm overflows"),
        (np.full((3, 24), "a"), "numeric array, got dtype <U1"),
    ],
)
@pytest.mark.parametrize("normalize", ["none", "constant_norm_rescale"])
def test_invalid_input_is_refused(create_sae, x, message, normalize):
    with pytest.raises(InputError, match=message):
        create_sae(normalize=normalize).encode(x)


@pytest.mark.parametrize("dtype", [">f4", np.float16, np.longdouble, np.int64])
def test_numpy_arrays_of_any_numeric_dtype_are_accepted(create_sae, compute_expected, dtype):
    sae = create_sae(normalize="layer_norm")
    x = torch.randint(-3, 4, (40, 24))
    array = x.numpy().astype(dtype)
    codes, output = compute_expected(sae, x)
    actual = sae(array), sae.decode(codes.detach().numpy(), array), sae.encode_latents(array, np.array([4, -1]))
    torch.testing.assert_close(actual, (output, output, codes[:, [4, -1]]), atol=3e-4, rtol=1e-4)


def test_codes_can_be_pickled_and_name_their_dense_form(create_sae):
    sae = create_sae(normalize="layer_norm")
    codes = sae.encode(torch.randn(40, 24))
    for value in (codes, codes.to_dense()):
        assert torch.equal(sae.decode(pickle.loads(pickle.dumps(value))), sae.decode(value))
    with pytest.raises(AttributeError, match=r"'abs'.*to_dense\(\)"):
        codes.abs()


def test_codes_of_another_width_are_refused(create_sae):
    codes = create_sae(width=900).encode(torch.randn(40, 24))
    for argument in (codes, codes.to_dense()):
        with pytest.raises(InputError, match="150, got 900"):
            create_sae().decode(argument)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("row_count", [3, 300])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_cuda_gives_the_dense_result_and_its_file_opens_on_a_cpu(
    create_sae, assert_outputs, compute_expected, tmp_path, activation, row_count
):
    sae = create_sae(activation, d=64, width=512, normalize="center")
    x = torch.randn(row_count, 64, requires_grad=True)
    codes, output = compute_expected(sae, x)
    tensors = [x, sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec]
    expected_gradients = torch.autograd.grad(output.square().mean(), tensors)
    assert_outputs(sae.to("cuda"), x, codes.cuda(), output.cuda())
    gradients = torch.autograd.grad(sae(x).square().mean(), tensors)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-3, check_device=False)
    sae.save(tmp_path)
    assert_outputs(sae.load(tmp_path), x, codes, output)
