"""Random transformations of images [n, height, width] in [0, 1]: the denoisers' corruptions, and binarization."""

from collections.abc import Sequence

import torch
from torch import Tensor

NOISE_STD = 0.5
DROP_PROBABILITY = 0.5
SQUARE_COUNT = 28


def add_gaussian_noise(images: Tensor) -> Tensor:
    return (images + NOISE_STD * torch.randn_like(images)).clamp(0, 1)


def drop_pixels(images: Tensor) -> Tensor:
    return images * (torch.rand_like(images) >= DROP_PROBABILITY)


def mask_squares(images: Tensor) -> Tensor:
    """Zero squares of a seventh of the image's side. They cover about half of a digit, as `drop_pixels` does."""
    image_count, height, width = images.shape
    square_side = max(1, min(height, width) // 7)

    def sample_span_masks(length: int) -> Tensor:
        starts = torch.randint(length - square_side + 1, (image_count, SQUARE_COUNT, 1), device=images.device)
        offsets = torch.arange(length, device=images.device) - starts
        return ((offsets >= 0) & (offsets < square_side)).float()

    cover_counts = sample_span_masks(height).mT @ sample_span_masks(width)
    return images * (cover_counts == 0)


CORRUPTIONS = {"gaussian": add_gaussian_noise, "dropout": drop_pixels, "squares": mask_squares}


def corrupt_batch(images: Tensor, corruption_names: Sequence[str]) -> Tensor:
    """Split the images among the corruptions. The first eighth stays clean, so that denoisers preserve clean input."""
    clean_count = len(images) // 8
    chunks = images[clean_count:].tensor_split(len(corruption_names))
    corrupted = [CORRUPTIONS[name](chunk) for name, chunk in zip(corruption_names, chunks, strict=True)]
    return torch.cat([images[:clean_count], *corrupted])


def binarize_images(images: Tensor) -> Tensor:
    """Sample each pixel from Bernoulli(its grey value). A Bernoulli decoder is a likelihood only on binary images."""
    return (torch.rand_like(images) < images).float()
