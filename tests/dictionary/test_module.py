"""`SAE` under the operations that any torch module supports."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sae import SAE, InputError
from sae.dictionary.origin import Origin
from sae.dictionary.screen import CPU_FULL_CHECKSUM_MIN_ROWS


@pytest.fixture
def assert_consistent(assert_outputs, compute_expected):
    """Assert that the screened codes follow the current weights, which are contiguous."""

    def assert_matches_current_weights(sae):
        x = torch.randn(40, sae.d_in)
        assert all(parameter.is_contiguous() for parameter in sae.parameters())
        assert_outputs(sae, x, *compute_expected(sae, x))

    return assert_matches_current_weights


def test_parameters_have_saelens_names_and_shapes(sae_lens, create_sae, tmp_path):
    sae = create_sae("jumprelu")
    sae.save(tmp_path)
    reference = sae_lens.SAE.load_from_disk(tmp_path)
    torch.testing.assert_close(dict(sae.state_dict()), dict(reference.state_dict()), atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in SAE.load(tmp_path).parameters())
    assert sae.encoder.data_ptr() == sae.W_enc.data_ptr() and sae.decoder is sae.W_dec


def test_the_constructor_copies_its_arguments():
    weight = torch.ones(5, 5)
    sae = SAE(weight, weight[0], weight, weight[1])
    sae.W_dec.data.zero_()
    assert weight.all() and sae.W_enc.all()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_optimizer_steps_equal_those_on_the_dense_formula(
    create_sae, compute_expected, assert_consistent, optimizer_class, options
):
    sae = create_sae("topk")
    reference = copy.deepcopy(sae)
    initial_encoder = sae.encoder.detach().clone()
    optimizers = [optimizer_class(sae.parameters(), lr=0.05, **options), optimizer_class(reference.parameters(), 0.05)]
    for x in torch.randn(4, 60, 24):
        for optimizer, output in zip(optimizers, (sae(x), compute_expected(reference, x)[1]), strict=True):
            optimizer.zero_grad()
            (output - x).square().mean().backward()
            optimizer.step()
    assert not torch.equal(sae.encoder, initial_encoder)
    torch.testing.assert_close(sae.state_dict(), reference.state_dict(), atol=2e-4, rtol=1e-3)
    assert_consistent(sae)


UPDATES = {
    "in_place": lambda sae: sae.encoder.neg_(),
    "one_element": lambda sae: sae.encoder[1, -1].fill_(3),
    "data": lambda sae: sae.W_enc.data.neg_(),
    "data_of_one_latent": lambda sae: sae.W_enc.data[:, 1].mul_(-3),
    "data_of_one_dimension": lambda sae: sae.W_enc.data[-1].fill_(0.3),
    "replaced_data": lambda sae: setattr(sae.W_enc, "data", -sae.W_enc.data),
    "replaced_encoder": lambda sae: setattr(sae, "encoder", sae.encoder.flip(0)),
    "replaced_decoder": lambda sae: setattr(sae, "decoder", -sae.decoder.T.contiguous().T),
    "replaced_parameter": lambda sae: setattr(sae, "W_enc", torch.nn.Parameter(-sae.encoder.contiguous().T)),
}


@pytest.mark.parametrize(("d", "width"), [(24, 150), (100, 4000)])  # checksummed whole, and by a sample
@pytest.mark.parametrize("update", UPDATES)
def test_the_screen_follows_weight_updates(create_sae, assert_consistent, update, d, width):
    sae = create_sae("topk", d, width)
    assert_consistent(sae)
    with torch.no_grad():
        UPDATES[update](sae)
    assert_consistent(sae)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("d", "width", "row_count"), [(24, 150, 17), (100, 4000, CPU_FULL_CHECKSUM_MIN_ROWS)])
def test_an_edit_of_one_element_through_data_changes_the_codes(
    create_sae, compute_expected, d, width, row_count, dtype
):
    sae = create_sae("relu", d, width).to(dtype)
    x = torch.randn(row_count, d)
    for latent in (1, width // 3, width - 1):
        previous_codes = sae.encode(x).to_dense()
        sae.encoder.data[latent, -1] = 3
        expected = compute_expected(sae, x)[0]
        assert (expected - previous_codes).abs().max() > 0.1
        torch.testing.assert_close(sae.encode(x).to_dense(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("row_count", [3, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e20])
@pytest.mark.parametrize("activation", ["relu", "topk"])
def test_a_non_finite_encoder_is_refused_until_it_is_repaired(
    create_sae, assert_consistent, activation, row_count, value
):
    sae = create_sae(activation).requires_grad_(False)
    x = torch.ones(row_count, 24)
    sae.W_enc[5, 7] = value
    for _ in range(2):
        with pytest.raises(InputError, match="W_enc or b_enc contains NaN"):
            sae.encode(x)
    sae.W_enc.data[5, 7] = 0
    sae.b_enc[3] = -torch.inf  # disables a latent
    assert_consistent(sae)
    sae.b_enc[3] = torch.nan
    with pytest.raises(InputError, match="W_enc or b_enc contains NaN"):
        sae.encode(x)


@pytest.mark.parametrize("row_count", [3, 40])
def test_lbfgs_steps_equal_those_on_the_dense_formula(create_sae, compute_expected, row_count):
    sae = create_sae()
    reference = copy.deepcopy(sae)
    initial_weights = parameters_to_vector(sae.parameters()).detach()
    x = torch.randn(row_count, 24)

    def run_lbfgs(module, compute_output):
        optimizer = torch.optim.LBFGS(module.parameters(), lr=0.1, max_iter=3)

        def compute_loss():
            optimizer.zero_grad()
            loss = (compute_output() - x).square().mean()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        return parameters_to_vector(module.parameters())

    weights = run_lbfgs(sae, lambda: sae(x))
    assert not torch.equal(weights, initial_weights)
    expected = run_lbfgs(reference, lambda: compute_expected(reference, x)[1])
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_loaded_dictionary_round_trips_through_a_vector_and_safetensors(
    create_sae, assert_consistent, tmp_path, requires_grad
):
    original = create_sae("jumprelu")
    original.save(tmp_path)
    loaded = SAE.load(tmp_path).requires_grad_(requires_grad)
    state = safetensors.torch.load(safetensors.torch.save(loaded.state_dict()))
    torch.testing.assert_close(state, dict(original.state_dict()), atol=0, rtol=0)
    other = create_sae("jumprelu")
    assert_consistent(other)
    vector_to_parameters(parameters_to_vector(loaded.parameters()), other.parameters())
    torch.testing.assert_close(other.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert_consistent(other)


@pytest.mark.parametrize("activation", ["jumprelu", "topk"])
def test_torch_func_differentiates_the_dense_methods(create_sae, compute_expected, activation):
    sae = create_sae(activation)
    x = 2 * torch.randn(24)
    jacobian = torch.func.jacrev(lambda x: sae.decode(sae.encode_latents(x, range(sae.width)), x))(x)
    expected = torch.autograd.functional.jacobian(lambda x: compute_expected(sae, x)[1], x)
    assert expected.any()
    torch.testing.assert_close(jacobian, expected, atol=1e-4, rtol=1e-4)


def test_inconsistent_shapes_are_named(create_sae, tmp_path):
    sae = create_sae()
    with pytest.raises(InputError, match=r"\[width, d_in\].* got encoder \[24, 150\], b_enc \[150\]"):
        SAE(sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec)
    with pytest.raises(InputError, match=r"threshold \[1\]"):
        create_sae(threshold=torch.ones(1))
    x = torch.randn(40, 24)
    codes = sae.encode(x)
    sae.W_dec = sae.W_dec[:10]
    for call in (lambda: sae.encode(x), lambda: sae.decode(codes), lambda: sae.save(tmp_path)):
        with pytest.raises(InputError, match=r"decoder \[10, 24\]"):
            call()
    sae.W_enc = sae.W_enc[:, :10]
    sae.b_enc = sae.b_enc[:10]
    torch.testing.assert_close(sae.encode(x).to_dense(), codes.to_dense()[:, :10])


@pytest.mark.parametrize(("settings", "message"), [({"k": 0}, "k must be above 0"), ({"normalize": "l2"}, "'l2'")])
def test_invalid_settings_are_refused(create_sae, settings, message):
    with pytest.raises(InputError, match=message):
        create_sae(**settings)


def test_the_fingerprint_covers_every_weight_and_setting_and_survives_saving(create_sae, tmp_path):
    sae = create_sae("jumprelu")
    sae.save(tmp_path)
    fingerprints = [sae.fingerprint]
    sae.origin = Origin("moved", 1)
    assert sae.fingerprint == SAE.load(tmp_path).fingerprint == fingerprints[0]
    for parameter in sae.parameters():
        parameter.data.view(-1)[-1] += 1e-3
        fingerprints.append(sae.fingerprint)
    for name, value in {"k": 3, "subtract_b_dec": True, "normalize": "center"}.items():
        setattr(sae, name, value)
        fingerprints.append(sae.fingerprint)
    assert len(set(fingerprints)) == 9


@pytest.mark.parametrize(("dtype", "device"), [(torch.float16, "cpu"), (torch.float64, "cpu"), (torch.float32, "meta")])
@pytest.mark.parametrize("activation", ["jumprelu", "topk"])
def test_default_dtype_and_device_do_not_change_any_result(create_sae, tmp_path, activation, dtype, device):
    original = create_sae(activation, normalize="layer_norm")
    batches = [torch.randn(row_count, 24, requires_grad=True) for row_count in (1, 40)]

    def compute_results():
        original.save(tmp_path)
        sae = SAE.load(tmp_path)
        results = []
        for x in batches:
            output = sae(x)
            gradients = torch.autograd.grad(output.sum(), [x, sae.W_enc, sae.b_enc, sae.W_dec])
            results += [output, *gradients, sae.decode(sae.encode(x.detach().numpy()).to_dense())]
            results += [sae.encode_latents(x, [1, 2]), sae.select_latents([1, 2])(x)]
        return results

    expected = compute_results()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            actual = compute_results()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_assignment_keeps_requires_grad_and_augmented_assignment_keeps_the_parameter(create_sae):
    sae = create_sae().requires_grad_(False)
    parameter = sae.W_enc
    expected = 2 * parameter
    sae.encoder *= 2
    assert sae.W_enc is parameter and torch.equal(parameter, expected)
    sae.encoder = sae.encoder.flip(0)
    assert isinstance(sae.W_enc, torch.nn.Parameter) and not sae.W_enc.requires_grad


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_accepts_contiguous_tensors(create_sae, assert_consistent, assign):
    sae = create_sae("jumprelu")
    assert_consistent(sae)
    state = {name: tensor.contiguous() for name, tensor in create_sae("jumprelu").state_dict().items()}
    sae.load_state_dict(state, assign=assign)
    torch.testing.assert_close(dict(sae.state_dict()), state, atol=0, rtol=0)
    assert_consistent(sae)


def test_functional_call_uses_the_given_weights(create_sae, compute_expected):
    sae = create_sae()
    other = create_sae()
    x = torch.randn(40, 24)
    sae.encode(x)
    state = {name: tensor.contiguous() for name, tensor in other.state_dict().items()}
    output = torch.func.functional_call(sae, state, x)
    torch.testing.assert_close(output, compute_expected(other, x)[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda sae: pickle.loads(pickle.dumps(sae))])
def test_a_copy_is_independent_and_omits_the_screen_cache(create_sae, assert_consistent, copy_module):
    sae = create_sae("jumprelu")
    initial_size = len(pickle.dumps(sae))
    assert_consistent(sae)
    duplicate = copy_module(sae)
    assert len(pickle.dumps(sae)) < 1.01 * initial_size
    duplicate.W_enc.data.neg_()
    assert torch.equal(duplicate.W_enc, -sae.W_enc)
    assert_consistent(duplicate)
    assert_consistent(sae)


@pytest.mark.parametrize("row_count", [3, 40])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_module_keeps_fp32_thresholds_and_computes_in_fp32(create_sae, tmp_path, dtype, row_count):
    sae = create_sae("jumprelu", subtract_b_dec=True)
    x = torch.randn(row_count, 24)
    sae.encode(x)
    threshold = sae.threshold.detach().clone()
    sae.to(dtype)
    assert sae.W_enc.dtype == dtype and sae.W_enc.is_contiguous()
    for _ in range(2):
        sae.save(tmp_path)
        reference = SAE.load(tmp_path)
        torch.testing.assert_close((sae.threshold, reference.threshold), (threshold, threshold), atol=0, rtol=0)
        torch.testing.assert_close(sae.encode(x).to_dense(), reference.encode(x).to_dense())
        torch.testing.assert_close(sae(x), reference(x).to(dtype))
        gradients = [torch.autograd.grad(module(x).sum(), module.W_enc)[0].to(dtype) for module in (sae, reference)]
        torch.testing.assert_close(*gradients)
        sae.W_enc.data.neg_()


def test_a_dictionary_created_in_inference_mode_is_trainable_afterwards(create_sae, assert_consistent):
    with torch.inference_mode():
        sae = create_sae(normalize="layer_norm")
        dictionaries = [sae, copy.deepcopy(sae), create_sae().half().float()]
        for dictionary in dictionaries:
            assert_consistent(dictionary)
        x = torch.randn(40, 24)
        codes = sae.encode(x)
    for dictionary in dictionaries:
        assert_consistent(dictionary)
        (dictionary(x).sum() + dictionary.decode(codes).sum()).backward()
        assert dictionary.W_enc.grad.any() and dictionary.W_dec.grad.any()


@pytest.mark.parametrize(
    ("latents", "dimensions"), [(slice(5, 1000), slice(64, None)), (slice(5, 9), slice(65, 73)), (slice(1, 1025), 77)]
)
def test_a_block_edit_through_data_changes_the_codes_of_a_small_batch(latents, dimensions):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(16_384, 128, generator=generator) / 128**0.5
    sae = SAE(weight, torch.full([16_384], -3.0), weight, torch.zeros(128))
    x = torch.randn(64, 128, generator=generator)
    sae.encode(x)
    sae.encoder.data[latents, dimensions] *= -30
    torch.testing.assert_close(sae.encode(x).to_dense(), (x @ sae.W_enc + sae.b_enc).relu(), atol=1e-3, rtol=1e-4)


def test_an_evaluation_is_saved_only_with_the_weights_that_it_describes(tmp_path):
    sae = SAE(torch.eye(4), torch.zeros(4), torch.eye(4), torch.zeros(4))
    metadata = {"note": "kept", "evaluation": {"l0": 2.0, "dictionary": sae.fingerprint}}
    sae.metadata = metadata
    sae.save(tmp_path)
    assert SAE.load(tmp_path).metadata == metadata
    sae.W_dec.data *= 0.1
    sae.save(tmp_path)
    assert SAE.load(tmp_path).metadata == {"note": "kept"}
