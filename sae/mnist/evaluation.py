"""The metrics of every variant. Errors are mean squared errors per pixel, on test images."""

import math
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from probes import GaussianNB, LogisticRegression
from sae.mnist.config import MnistConfig
from sae.mnist.corruptions import CORRUPTIONS, binarize_images
from sae.mnist.data import Digits
from sae.mnist.models import CHUNK_ROWS, Autoencoder, ImageModel, SparseAutoencoder, apply_in_chunks
from sae.mnist.seeding import use_seed

FEW_SHOT_LABEL_COUNT = 100
FEW_SHOT_TRIAL_COUNT = 20
ABLATED_FRACTIONS = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75)
EMBEDDING_VARIANCE = 64  # summed over the columns; MNIST's pixels have 53
LOGISTIC_PRIOR_SCALE = 0.25


def evaluate_variant(
    name: str, model: ImageModel, digits: Digits, principal_axes: Tensor, config: MnistConfig
) -> dict[str, Any]:
    """The variant's entry in `results.json`. `principal_axes` are those of the training images."""
    images = digits.test
    latents = apply_in_chunks(model.encode, images)
    metrics: dict[str, Any] = {
        "latents": model.latent_count,
        "test_mse": _compute_mse(apply_in_chunks(model.decode, latents), images),
    }
    if isinstance(model, SparseAutoencoder):
        metrics["l0"] = int(latents.count_nonzero()) / len(images)
        metrics["l0_target"] = config.l0
        metrics["dead_fraction"] = float((latents.amax(0) == 0).float().mean())
    components = principal_axes[: math.ceil(metrics.get("l0", model.latent_count))]
    centered = (images - digits.train.mean(0)).flatten(1)
    metrics["pca_mse"] = _compute_mse(centered @ components.T @ components, centered)
    if isinstance(model, Autoencoder):
        if model.config.denoising:
            metrics["corruptions"] = {
                corruption: _measure_denoising(model, images, corruption, config.seed)
                for corruption in config.corruptions
            }
        if model.config.variational:
            metrics |= _measure_negative_elbo(model, images, config.seed)
        if name in ("basic", "dropout"):
            metrics["mse_by_removed"] = {
                f"{fraction:g}": _measure_ablated_mse(model, images, latents, fraction, config.seed)
                for fraction in ABLATED_FRACTIONS
            }
    train_embeddings = _embed_images(model, digits.train)
    test_embeddings = _embed_images(model, images)
    metrics["accuracy"] = measure_accuracies(train_embeddings, test_embeddings, digits, config.seed)
    return metrics


def measure_accuracies(train_embeddings: Any, test_embeddings: Any, digits: Digits, seed: int) -> dict[str, float]:
    """Each classifier's test accuracy with all labels, and its mean over few-shot subsets chosen by `seed`."""
    train_labels = digits.train_labels.numpy()
    test_labels = digits.test_labels.numpy()
    # One scale for all columns keeps the geometry, and makes the prior and the tolerance comparable across variants.
    variance = float((train_embeddings * train_embeddings).mean(0).sum() - (train_embeddings.mean(0) ** 2).sum())
    scale = math.sqrt(EMBEDDING_VARIANCE / variance) if variance > 0 else 1.0
    train_embeddings = train_embeddings * scale
    test_embeddings = test_embeddings * scale
    subsets = _sample_few_shot_subsets(train_labels, seed)
    accuracies = {}
    for name, classifier in ("lr", LogisticRegression(scale=LOGISTIC_PRIOR_SCALE, tol=1e-3)), ("gnb", GaussianNB()):
        accuracies[name] = classifier.fit(train_embeddings, train_labels).score(test_embeddings, test_labels)
        few_shot_accuracies = [
            classifier.fit(train_embeddings[indexes], train_labels[indexes]).score(test_embeddings, test_labels)
            for indexes in subsets
        ]
        accuracies[f"{name}_{FEW_SHOT_LABEL_COUNT}"] = float(np.mean(few_shot_accuracies))
    return accuracies


def _sample_few_shot_subsets(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """The row indexes of each trial, with the same count per class."""
    generator = np.random.default_rng(seed)
    class_indexes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    count_per_class = max(FEW_SHOT_LABEL_COUNT // len(class_indexes), 1)
    return [
        np.concatenate([generator.permutation(indexes)[:count_per_class] for indexes in class_indexes])
        for _ in range(FEW_SHOT_TRIAL_COUNT)
    ]


def _measure_denoising(model: Autoencoder, images: Tensor, corruption: str, seed: int) -> dict[str, float]:
    with use_seed(seed):
        corrupted = CORRUPTIONS[corruption](images)
    corrupted_mse = _compute_mse(corrupted, images)
    restored_mse = _compute_mse(apply_in_chunks(model.restore, corrupted), images)
    gain = corrupted_mse / max(restored_mse, 1e-12)
    return {"corrupted_mse": corrupted_mse, "restored_mse": restored_mse, "gain": gain}


def _measure_negative_elbo(model: Autoencoder, images: Tensor, seed: int) -> dict[str, float]:
    """In nats per image. The value on grey images bounds no likelihood, but tutorials report it."""

    def compute_mean_loss(inputs: Tensor) -> float:
        losses = apply_in_chunks(lambda chunk: model.compute_loss(chunk, chunk), inputs.to(model.mean.device))
        return float(losses.mean())

    with use_seed(seed):
        return {
            "negative_elbo": compute_mean_loss(binarize_images(images)),
            "negative_elbo_grey": compute_mean_loss(images),
        }


def _measure_ablated_mse(model: Autoencoder, images: Tensor, latents: Tensor, fraction: float, seed: int) -> float:
    """The error with a random `fraction` of each image's `latents` set to their training mean."""
    with use_seed(seed):
        ablation_mask = torch.rand_like(latents).argsort(1) < round(fraction * model.latent_count)
    ablated_latents = torch.where(ablation_mask, model.latent_mean.cpu(), latents)
    return _compute_mse(apply_in_chunks(model.decode, ablated_latents), images)


def _embed_images(model: ImageModel, images: Tensor) -> Any:
    """[n, latent_count]: a scipy sparse array for sparse codes, else a numpy array."""
    if isinstance(model, SparseAutoencoder):
        chunks = [sparse.csr_array(model.encode(chunk).cpu().numpy()) for chunk in images.split(CHUNK_ROWS)]
        return sparse.vstack(chunks)
    return apply_in_chunks(model.encode, images).numpy()


def _compute_mse(outputs: Tensor, targets: Tensor) -> float:
    return float((outputs - targets).square().mean())
