"""The trained models. Each encodes images [n, height, width] in [0, 1] to latents, and decodes them."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae.devices import select_device
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.files import read_json, read_tensors, require_version, write_json, write_tensors
from sae.mnist.data import require_pixel_range
from sae.mnist.networks import NetworkConfig

FORMAT_VERSION = 1
WEIGHTS_FILE = "weights.safetensors"
CONFIG_FILE = "design.json"
CHUNK_ROWS = 1000


class Autoencoder(nn.Module):
    """PCA and every variant but `sparse`.

    Attributes:
        image_shape: `(height, width)`.
        latent_count: The number of latents per image.
    """

    # The names of the buffers and submodules are the keys of the stored weights.
    mean: Tensor
    latent_mean: Tensor
    latent_root: Tensor

    def __init__(self, config: NetworkConfig):
        super().__init__()
        self.config = config
        self.image_shape = (config.height, config.width)
        self.latent_count = config.latents
        self.encoder, self.decoder = config.build_networks()
        self.dropout = nn.Dropout(config.dropout)
        self.trust = nn.Linear(config.latents, 1) if config.denoising else None  # the skip connection's gate
        self.register_buffer("mean", torch.zeros(self.image_shape))
        # The mean and covariance root of the Gaussian that `sample` draws from. A VAE keeps these, its prior.
        self.register_buffer("latent_mean", torch.zeros(config.latents))
        self.register_buffer("latent_root", torch.eye(config.latents))

    def encode(self, images: Tensor) -> Tensor:
        """Encode images.

        Args:
            images: [n, height, width], in [0, 1].

        Returns:
            Latents [n, latent_count]; for a VAE, the posterior's mean.

        Raises:
            InputError: If `images` has another shape or range.
        """
        images = _convert_images(images, self.image_shape, self.mean.device)
        return self._run_encoder(images)[:, : self.latent_count]

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents.

        Args:
            latents: [n, latent_count].

        Returns:
            Images [n, height, width], in [0, 1] except for PCA's.

        Raises:
            InputError: If `latents` has another shape.
        """
        latents = _convert_batch("latents", latents, (self.latent_count,), self.mean.device)
        if self.config.network == "linear":
            return self.decoder(latents) + self.mean
        return self._compute_logits(latents).sigmoid()

    def restore(self, images: Tensor) -> Tensor:
        """Encode and decode. A denoiser also applies its gated skip connection.

        Args:
            images: [n, height, width], in [0, 1].

        Returns:
            The reconstructions [n, height, width].

        Raises:
            InputError: If `images` has another shape or range.
        """
        images = _convert_images(images, self.image_shape, self.mean.device)
        latents = self.encode(images)
        return self._apply_skip_connection(images, latents, self.decode(latents))

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Decode random latents: from a VAE's prior, or else from a Gaussian fitted to the training latents.

        Args:
            n: The number of images.
            seed: The seed of the latents. Default: 0.

        Returns:
            Images [n, height, width].
        """
        noise = torch.randn(n, self.latent_count, generator=torch.Generator().manual_seed(seed))
        return self.decode(self.latent_mean + noise.to(self.mean.device) @ self.latent_root)

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """[n]: each image's summed squared error, or a VAE's negative ELBO in nats."""
        latents = self._run_encoder(inputs)
        if self.config.variational:
            mean, log_variance = latents.chunk(2, 1)
            logits = self._compute_logits(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            reconstruction_loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum((1, 2))
            kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
            return reconstruction_loss + kl_divergence
        outputs = self._compute_logits(self.dropout(latents)).sigmoid()
        squared_error = (outputs - targets).square()
        if self.config.denoising:
            # The decoder's own error keeps a weight, so that the latents alone still encode the whole image.
            restored = self._apply_skip_connection(inputs, latents, outputs)
            squared_error = 0.2 * squared_error + 0.8 * (restored - targets).square()
        return squared_error.sum((1, 2))

    def save(self, directory: str | Path) -> None:
        """Write the files that `load` reads into `directory`."""
        write_tensors(Path(directory, WEIGHTS_FILE), self.state_dict())
        write_json(Path(directory, CONFIG_FILE), {"version": FORMAT_VERSION, **asdict(self.config)})

    def _run_encoder(self, images: Tensor) -> Tensor:
        return self.encoder(images - self.mean)

    def _compute_logits(self, latents: Tensor) -> Tensor:
        return self.decoder(latents) + self.mean.logit(0.01)

    def _apply_skip_connection(self, images: Tensor, latents: Tensor, outputs: Tensor) -> Tensor:
        if self.trust is None:
            return outputs
        gate = self.trust(latents).sigmoid()[..., None]
        # A zero pixel may have been masked, so it never passes the gate.
        return outputs.lerp(images, gate * (images > 0))


class SparseAutoencoder:
    """The `sparse` variant: a frozen `SAE` on flattened images, with the methods of `Autoencoder`.

    Attributes:
        sae: The dictionary.
        image_shape: `(height, width)`.
        latent_count: The dictionary's width.
    """

    def __init__(self, sae: SAE, height: int, width: int):
        self.sae = sae.requires_grad_(False)
        self.image_shape = (height, width)
        self.latent_count = sae.width

    def encode(self, images: Tensor) -> Tensor:
        """Images [n, height, width] in [0, 1] to dense codes [n, latent_count]."""
        images = _convert_images(images, self.image_shape, self.sae.device)
        return self.sae.encode(images.flatten(1)).to_dense()

    def decode(self, latents: Tensor) -> Tensor:
        """Dense codes [n, latent_count] to images [n, height, width], which are not clipped to [0, 1]."""
        latents = _convert_batch("latents", latents, (self.latent_count,), self.sae.device)
        return self.sae.decode(latents).unflatten(1, self.image_shape)

    def restore(self, images: Tensor) -> Tensor:
        """Encode and decode images [n, height, width]."""
        return self.decode(self.encode(images))

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Raise `InputError`, since a dictionary defines no distribution over its codes."""
        raise InputError("a sparse dictionary has no distribution over its codes to sample from; use `vae`")

    def save(self, directory: str | Path) -> None:
        """Write the files that `load` and `SAE.load` read into `directory`."""
        self.sae.save(directory)
        height, width = self.image_shape
        config = {"version": FORMAT_VERSION, "network": "sparse", "height": height, "width": width}
        write_json(Path(directory, CONFIG_FILE), config)


ImageModel = Autoencoder | SparseAutoencoder


def load(directory: str | Path, device: str | torch.device = "cpu") -> ImageModel:
    """Load one trained variant.

    Args:
        directory: The variant's directory, such as `runs/mnist/vae`.
        device: The device of the weights. Default: the CPU.

    Returns:
        The model, frozen and in evaluation mode.

    Raises:
        InputError: If `directory` holds no variant, or its `design.json` does not match its weights.
    """
    directory = Path(directory).expanduser()
    config_path = directory / CONFIG_FILE
    if not config_path.is_file():
        raise InputError(f"{directory} has no {CONFIG_FILE}; expected one variant's directory, such as runs/mnist/vae")
    config = read_json(config_path)
    device = select_device(device)
    require_version(config_path, config.pop("version", None), FORMAT_VERSION)
    weights = None if config.get("network") == "sparse" else read_tensors(directory / WEIGHTS_FILE)[0]
    try:
        if weights is None:
            return SparseAutoencoder(SAE.load(directory, device), config["height"], config["width"])
        config["hidden"] = tuple(config["hidden"])
        with torch.device("meta"):  # the initial weights then use no memory and no random numbers
            model = Autoencoder(NetworkConfig(**config))
        model.load_state_dict(weights, assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{config_path} does not match the weights in its directory: {cause}") from None
    return model.to(device).eval().requires_grad_(False)


@torch.no_grad()
def apply_in_chunks(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Apply `function` to `CHUNK_ROWS` rows at a time, and concatenate the results on the CPU."""
    return torch.cat([function(chunk).cpu() for chunk in batch.split(CHUNK_ROWS)])


def _convert_batch(name: str, batch: Tensor, row_shape: tuple[int, ...], device: torch.device) -> Tensor:
    batch = torch.as_tensor(batch, dtype=torch.float32, device=device)
    if batch.shape[1:] != row_shape:
        raise InputError(f"expected {name} of shape [n, {', '.join(map(str, row_shape))}], got {list(batch.shape)}")
    return batch


def _convert_images(images: Tensor, image_shape: tuple[int, int], device: torch.device) -> Tensor:
    images = _convert_batch("images", images, image_shape, device)
    require_pixel_range(images)
    return images
