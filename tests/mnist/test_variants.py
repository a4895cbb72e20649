import torch
from sklearn.decomposition import PCA

from sae.mnist.config import MnistConfig
from sae.mnist.variants import compute_principal_axes, create_pca_model, train_autoencoder


def test_pca_matches_scikit_learn(digits):
    model = create_pca_model(digits.train, compute_principal_axes(digits.train), 6)
    reference = PCA(6).fit(digits.train.flatten(1).double())
    expected = reference.inverse_transform(reference.transform(digits.test.flatten(1).double().numpy()))
    torch.testing.assert_close(model.restore(digits.test).flatten(1), torch.tensor(expected).float())


def test_samples_have_the_mean_and_covariance_of_the_training_latents(digits):
    model = create_pca_model(digits.train, compute_principal_axes(digits.train), 3)
    reconstructions = model.decode(model.encode(digits.train)).flatten(1)
    samples = model.sample(20_000).flatten(1)
    torch.testing.assert_close(samples.mean(0), reconstructions.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(samples.T.cov(), reconstructions.T.cov(), atol=0.01, rtol=0)


def test_training_depends_only_on_its_settings_and_preserves_the_global_random_state(digits):
    def train_latent_mean(**overrides):
        config = MnistConfig(**{"epochs": 1, "latents": 2, "device": "cpu"} | overrides)
        model, _ = train_autoencoder("denoising", digits.train[:129], config, lambda *_: None)
        return model.latent_mean

    random_state = torch.get_rng_state()
    baseline = train_latent_mean()
    assert random_state.equal(torch.get_rng_state())
    torch.rand(1)
    assert baseline.equal(train_latent_mean())
    for overrides in {"seed": 1}, {"epochs": 2}, {"corruptions": "squares"}:
        assert not baseline.equal(train_latent_mean(**overrides))
