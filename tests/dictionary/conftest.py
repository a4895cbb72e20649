import pytest
import torch

from sae import SAE


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sae_lens():
    return pytest.importorskip("sae_lens")


@pytest.fixture(scope="session")
def create_sae():
    """A random dictionary with no parameter at 0 or 1. `activation` is relu, jumprelu or topk."""

    def create_random_sae(activation="relu", d=24, width=150, d_out=None, **settings):
        d_out = d_out or d
        activation_settings = {
            "relu": {},
            "jumprelu": {"threshold": torch.rand(width) - 0.2},
            "topk": {"k": min(7, width)},
        }
        encoder = torch.randn(width, d) / d**0.5
        decoder = torch.randn(width, d_out)
        b_enc = -torch.rand(width) - 0.5
        b_dec = torch.randn(d_out) / 3 + 0.2
        return SAE(encoder, b_enc, decoder, b_dec, **activation_settings[activation] | settings)

    return create_random_sae


@pytest.fixture(scope="session")
def assert_outputs():
    def assert_codes_and_output(sae, x, expected_codes, expected_output):
        codes = sae.encode(x)
        assert expected_codes.count_nonzero() and not expected_codes.all()
        torch.testing.assert_close(codes.to_dense(), expected_codes, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(sae.decode(codes), expected_output, atol=3e-4, rtol=1e-4)

    return assert_codes_and_output


@pytest.fixture(scope="session")
def compute_expected():
    """The codes and the reconstruction, from the dense formulas in fp64."""

    def compute_dense_outputs(sae, x):
        x = x.double()
        shift = x.mean(-1, keepdim=True) if sae.normalize in ("center", "layer_norm") else 0
        scale = 1
        if sae.normalize == "layer_norm":
            scale = x.std(-1, keepdim=True)
        elif sae.normalize == "constant_norm_rescale":
            scale = x.square().mean(-1, keepdim=True).sqrt()
        inputs = (x - shift) / (scale + 1e-5 * (sae.normalize == "layer_norm"))
        pre_activations = (inputs - sae.b_dec if sae.subtract_b_dec else inputs) @ sae.W_enc.double() + sae.b_enc
        is_active = pre_activations > 0
        if sae.threshold is not None:
            is_active &= pre_activations > sae.threshold
        if sae.k is not None:
            is_active &= pre_activations >= pre_activations.topk(sae.k).values[..., -1:]
        codes = torch.where(is_active, pre_activations, 0)
        return codes.float(), ((codes @ sae.W_dec.double() + sae.b_dec) * scale + shift).float()

    return compute_dense_outputs
