"""Each variant's architecture and hyperparameters, and its training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from sae.devices import select_device
from sae.mnist.config import MnistConfig
from sae.mnist.corruptions import binarize_images, corrupt_batch
from sae.mnist.models import CHUNK_ROWS, Autoencoder, SparseAutoencoder, apply_in_chunks
from sae.mnist.networks import NetworkConfig
from sae.mnist.seeding import use_seed
from sae.progress import show_progress

BATCH_SIZE = 128
SPARSE_EPOCHS = 20
WARMUP_FRACTION = 0.05
DECAY_FRACTION = 0.6


@dataclass(frozen=True)
class VariantConfig:
    network: NetworkConfig
    epochs: int
    learning_rate: float = 3e-3


def create_variant_configs(height: int, width: int, latent_count: int) -> dict[str, VariantConfig]:
    basic = NetworkConfig(height, width, latent_count)
    basic_2d = replace(basic, latents=2, hidden=(256, 256))
    denoising = replace(basic, latents=4 * latent_count, denoising=True)
    return {
        "basic": VariantConfig(basic, 6),
        "basic_2d": VariantConfig(basic_2d, 8),
        "denoising": VariantConfig(replace(denoising, hidden=(768,)), 14, 6e-3),
        "denoising_conv": VariantConfig(replace(denoising, network="convolutional", hidden=(16, 32)), 4, 8e-3),
        "dropout": VariantConfig(replace(basic, dropout=0.2), 6),
        "vae": VariantConfig(replace(basic, variational=True), 8),
        "vae_2d": VariantConfig(replace(basic_2d, variational=True), 8),
    }


def train_autoencoder(
    name: str, images: Tensor, config: MnistConfig, log_metrics: Callable[[dict[str, float], int], None]
) -> tuple[Autoencoder, list[float]]:
    """The trained variant and each epoch's mean loss, which is also passed to `log_metrics(metrics, step)`."""
    image_count, height, width = images.shape
    variant = create_variant_configs(height, width, config.latents)[name]
    epoch_count = config.epochs or variant.epochs
    steps_per_epoch = math.ceil(image_count / BATCH_SIZE)
    step_count = epoch_count * steps_per_epoch
    images = images.to(select_device(config.device))

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / (WARMUP_FRACTION * step_count), 1, (step_count - step) / (DECAY_FRACTION * step_count))

    epoch_losses = []
    with use_seed(config.seed), torch.enable_grad(), show_progress(name, step_count) as update_progress:
        model = Autoencoder(variant.network).to(images.device)
        model.mean.copy_(images.mean(0))
        optimizer = torch.optim.Adam(model.parameters(), variant.learning_rate, betas=(0.9, 0.99), fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        for epoch in range(1, epoch_count + 1):
            loss_sum = images.new_zeros(())
            for indexes in torch.randperm(image_count, device=images.device).tensor_split(steps_per_epoch):
                targets = binarize_images(images[indexes]) if variant.network.variational else images[indexes]
                inputs = corrupt_batch(targets, config.corruptions) if variant.network.denoising else targets
                loss = model.compute_loss(inputs, targets).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                loss_sum += loss.detach()
                update_progress(scheduler.last_epoch)
            epoch_losses.append(float(loss_sum) / steps_per_epoch)
            log_metrics({f"{name}/loss": epoch_losses[-1]}, epoch * steps_per_epoch)
    return _finalize_model(model, images), epoch_losses


def train_sparse_autoencoder(images: Tensor, config: MnistConfig, run_directory: Path) -> SparseAutoencoder:
    from sae.pipeline import train

    token_count = (config.epochs or SPARSE_EPOCHS) * len(images)
    settings = {name: getattr(config, name) for name in ("l0", "width", "seed", "device")}
    try:
        sae = train(images.flatten(1), run_directory, tokens=token_count, wandb=False, **settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt from None  # drops the message about `sae train --resume`, which does not apply
    return SparseAutoencoder(sae, *images.shape[1:])


def compute_principal_axes(images: Tensor) -> Tensor:
    """[pixels, pixels]: one axis per row, in order of decreasing variance."""
    mean = images.mean(0)
    centered_chunks = ((chunk - mean).flatten(1) for chunk in images.split(CHUNK_ROWS))
    scatter_matrix = sum((chunk.T @ chunk).double() for chunk in centered_chunks)
    return torch.linalg.eigh(scatter_matrix).eigenvectors.T.flip(0).float()


def create_pca_model(images: Tensor, principal_axes: Tensor, latent_count: int) -> Autoencoder:
    """The projection on the first `latent_count` axes, as an autoencoder without hidden layers."""
    components = principal_axes[:latent_count]
    with use_seed(0), torch.no_grad():
        model = Autoencoder(NetworkConfig(images.shape[1], images.shape[2], len(components), "linear", ()))
        model.mean.copy_(images.mean(0))
        for network, matrix in (model.encoder, components), (model.decoder, components.T):
            weight, bias = network.parameters()
            weight.copy_(matrix)
            bias.zero_()
    return _finalize_model(model, images)


def _finalize_model(model: Autoencoder, images: Tensor) -> Autoencoder:
    """Freeze `model` and, unless it has a prior, fit the Gaussian that it samples from."""
    model.eval().requires_grad_(False)
    if not model.config.variational:
        latents = apply_in_chunks(model.encode, images)
        variances, axes = torch.linalg.eigh(torch.atleast_2d(latents.T.cov()))
        model.latent_mean.copy_(latents.mean(0))
        model.latent_root.copy_((axes * variances.clamp_min(0).sqrt()).T)
    return model
