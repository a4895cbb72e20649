"""Encoders, from images [n, height, width] to latents, and decoders, from latents to one value per pixel."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from einops.layers.torch import Rearrange
from torch import nn


@dataclass(frozen=True)
class NetworkConfig:
    """An autoencoder's architecture. The field names are the keys of the stored `design.json`."""

    height: int
    width: int
    latents: int
    network: Literal["linear", "dense", "convolutional"] = "dense"
    hidden: tuple[int, ...] = (512, 256)
    """The hidden layers' sizes, or a convolutional network's two channel counts."""
    dropout: float = 0.0
    variational: bool = False
    denoising: bool = False

    @property
    def encoder_output_size(self) -> int:
        """A VAE's encoder gives a mean and a log variance per latent."""
        return 2 * self.latents if self.variational else self.latents

    def build_networks(self) -> tuple[nn.Module, nn.Module]:
        """The encoder and the decoder."""
        if self.network == "convolutional":
            return self._build_convolutional_networks()
        pixel_count = self.height * self.width
        encoder_layers = self._build_dense_layers(pixel_count, *self.hidden, self.encoder_output_size)
        decoder_layers = self._build_dense_layers(self.latents, *reversed(self.hidden), pixel_count)
        encoder = nn.Sequential(nn.Flatten(), *encoder_layers)
        decoder = nn.Sequential(*decoder_layers, nn.Unflatten(1, (self.height, self.width)))
        return encoder, decoder

    def _build_dense_layers(self, *sizes: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for input_size, output_size in pairwise(sizes):
            if layers:
                layers += [nn.BatchNorm1d(input_size), nn.ReLU()] if self.denoising else [nn.SiLU()]
            layer = nn.Linear(input_size, output_size)
            if not self.denoising:
                layer.weight.data *= 2  # at torch's default scale activations shrink per layer, and training is slow
            layers.append(layer)
        return layers

    def _build_convolutional_networks(self) -> tuple[nn.Module, nn.Module]:
        outer_channels, inner_channels = self.hidden
        grid_height = math.ceil(self.height / 4)
        grid_width = math.ceil(self.width / 4)
        bottom_padding = 4 * grid_height - self.height
        right_padding = 4 * grid_width - self.width
        flat_size = grid_height * grid_width * inner_channels
        # Each 2 x 2 patch becomes four channels, last in memory: the fastest layout for convolutions this small.
        encoder = nn.Sequential(
            nn.ZeroPad2d((0, right_padding, 0, bottom_padding)),
            Rearrange("n (h i) (w j) -> n h w (i j)", i=2, j=2),
            Rearrange("n h w c -> n c h w"),
            nn.Conv2d(4, outer_channels, 3, padding=1),
            nn.BatchNorm2d(outer_channels),
            nn.ReLU(),
            nn.Conv2d(outer_channels, inner_channels, 4, stride=2, padding=1),
            nn.BatchNorm2d(inner_channels),
            nn.ReLU(),
            Rearrange("n c h w -> n (h w c)"),
            nn.Linear(flat_size, self.encoder_output_size),
        )
        decoder = nn.Sequential(
            nn.Linear(self.latents, flat_size),
            nn.BatchNorm1d(flat_size),
            nn.ReLU(),
            Rearrange("n (h w c) -> n c h w", h=grid_height, w=grid_width),
            nn.ConvTranspose2d(inner_channels, outer_channels, 4, stride=2, padding=1),
            nn.BatchNorm2d(outer_channels),
            nn.ReLU(),
            nn.Conv2d(outer_channels, 4, 3, padding=1),
            Rearrange("n (i j) h w -> n (h i) (w j)", i=2),
            nn.ZeroPad2d((0, -right_padding, 0, -bottom_padding)),
        )
        return encoder, decoder
