import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributions import Bernoulli, Normal, kl_divergence

from sae.errors import InputError
from sae.mnist.models import Autoencoder, load
from sae.mnist.networks import NetworkConfig
from sae.mnist.seeding import use_seed
from sae.mnist.variants import create_variant_configs

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "mnist-v1"
NETWORK_VARIANTS = list(create_variant_configs(1, 1, 1))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 13), st.integers(1, 13), st.integers(1, 5), st.sampled_from(NETWORK_VARIANTS))
def test_every_network_accepts_any_image_size_and_is_independent_of_batching(height, width, latent_count, name):
    model = Autoencoder(create_variant_configs(height, width, latent_count)[name].network).eval()
    images = torch.rand(3, height, width)
    restored = model.restore(images)
    assert model.encode(images).shape == (3, model.latent_count)
    assert restored.shape == images.shape
    assert 0 <= restored.min() <= restored.max() <= 1
    torch.testing.assert_close(model.restore(images[:1]), restored[:1])


def test_the_vae_loss_is_the_negative_elbo_of_torch_distributions():
    with use_seed(1):
        model = Autoencoder(NetworkConfig(4, 5, 3, hidden=(8,), variational=True))
        images = torch.rand(6, 4, 5).round()
    model.mean.fill_(0.3)
    mean, log_variance = model.encoder(images - 0.3).chunk(2, 1)
    posterior = Normal(mean, log_variance.exp().sqrt())
    with use_seed(0):
        log_likelihood = Bernoulli(model.decode(posterior.rsample())).log_prob(images).sum((1, 2))
    expected = kl_divergence(posterior, Normal(0, 1)).sum(1) - log_likelihood
    with use_seed(0):
        actual = model.compute_loss(images, images)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["pca", "vae", "denoising", "denoising_conv", "sparse"])
def test_version_1_weights_load_frozen_and_reproduce_their_outputs(name):
    expected = load_file(FIXTURE_DIRECTORY / "expected.safetensors")
    restored = load(FIXTURE_DIRECTORY / name).restore(expected["images"])
    torch.testing.assert_close(restored, expected[name])
    assert not restored.requires_grad


def test_samples_depend_only_on_the_seed():
    model = load(FIXTURE_DIRECTORY / "vae")
    assert model.sample(4, seed=1).equal(model.sample(4, seed=1))
    assert not model.sample(4, seed=1).equal(model.sample(4, seed=2))


@pytest.mark.parametrize("name", ["vae", "sparse"])
def test_input_of_the_wrong_shape_or_range_is_rejected(name):
    model = load(FIXTURE_DIRECTORY / name)
    with pytest.raises(InputError, match=r"images of shape \[n, 4, 4\], got \[2, 16\]"):
        model.encode(torch.zeros(2, 16))
    with pytest.raises(InputError, match=r"pixels in \[0, 1\], got 255"):
        model.encode(torch.full((2, 4, 4), 255))
    with pytest.raises(InputError, match="latents of shape"):
        model.decode(torch.zeros(2, 99))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"version": 2}, "format version 2"), ({"latents": 9}, "does not match"), ({"new": 1}, "does not match")],
)
def test_a_missing_or_mismatched_config_file_is_rejected(tmp_path, overrides, expected_message):
    with pytest.raises(InputError, match="one variant's directory"):
        load(tmp_path)
    load(FIXTURE_DIRECTORY / "vae").save(tmp_path)
    path = tmp_path / "design.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(InputError, match=expected_message):
        load(tmp_path)
