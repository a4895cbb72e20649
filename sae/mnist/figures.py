"""The figures of the report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from matplotlib.figure import Figure
from torch import Tensor

from probes import GaussianNB
from sae.mnist.config import MnistConfig
from sae.mnist.corruptions import CORRUPTIONS
from sae.mnist.data import Digits
from sae.mnist.image_grids import plot_image_grids, plot_image_rows
from sae.mnist.models import ImageModel, SparseAutoencoder, apply_in_chunks
from sae.mnist.seeding import use_seed

COLUMN_COUNT = 20
MAX_SCATTER_POINTS = 5000
# The keys are the figures' file names.
CAPTIONS = {
    "reconstructions": "Test images, and each model's reconstruction from its latents.",
    "latent_map": "Test images at their two latents, coloured by label; outliers are cropped. No model saw a label.",
    "denoising": "Test images: clean, corrupted and restored.",
    "dropout": "Test error with random latents set to their mean. Dropout makes the latents redundant.",
    "strokes": "One sparse latent per column: its decoder row (red is positive), then its top-activating test images.",
    "clamp": "A typical image, with the latent that points most towards the nearest other digit clamped to increasing"
    " multiples of its maximum. The other codes are unchanged.",
    "samples": "Sampled digits. Naive Bayes models each pixel's distribution, but samples every pixel independently.",
    "manifold": "The 2-D VAE's decoder over a grid of its prior's quantiles.",
    "interpolations": "Linear interpolation between two test images, in pixel space and in the VAE's latent space.",
    "curves": "Training loss per image: summed squared error, or for a VAE the negative ELBO in nats.",
}


@dataclass(frozen=True)
class FigurePlotter:
    """Has one method `plot_NAME` per key of `CAPTIONS`, which returns None if its variants were not trained."""

    models: Mapping[str, ImageModel]
    variant_metrics: Mapping[str, Mapping[str, Any]]
    digits: Digits
    config: MnistConfig

    def plot_figures(self) -> Iterator[tuple[str, Figure]]:
        for name in CAPTIONS:
            if figure := getattr(self, f"plot_{name}")():
                yield name, figure

    def plot_reconstructions(self) -> Figure:
        images = self._select_examples()
        rows = [(name, model.decode(model.encode(images))) for name, model in self.models.items()]
        return plot_image_rows([("test", images), *rows])

    def plot_latent_map(self) -> Figure | None:
        models = self._select_models("basic_2d", "vae_2d")
        if not models:
            return None
        figure = Figure(figsize=(4.6 * len(models), 4.6), layout="constrained")
        labels = self.digits.test_labels[:MAX_SCATTER_POINTS]
        for axes, (name, model) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True):
            points = apply_in_chunks(model.encode, self.digits.test[:MAX_SCATTER_POINTS])
            scatter = axes.scatter(*points.T.numpy(), c=labels.numpy(), cmap="tab10", s=4, linewidths=0)
            # The limits are quantiles, since a few outliers would dominate the full range.
            lower, upper = points.quantile(torch.tensor([0.03, 0.97]), dim=0).numpy()
            margin = (upper - lower) / 10 + 1e-6
            xlim, ylim = zip(lower - margin, upper + margin, strict=True)
            axes.set(title=name, xlim=xlim, ylim=ylim)
        figure.legend(*scatter.legend_elements(num=None), loc="outside right upper")
        return figure

    def plot_denoising(self) -> Figure | None:
        models = self._select_models("denoising", "denoising_conv")
        if not models:
            return None
        images = self._select_examples()
        rows = [("clean", images)]
        for corruption in self.config.corruptions:
            with use_seed(self.config.seed):
                corrupted = CORRUPTIONS[corruption](images)
            rows.append((f"+ {corruption}", corrupted))
            rows += [(name, model.restore(corrupted)) for name, model in models.items()]
        return plot_image_rows(rows)

    def plot_dropout(self) -> Figure | None:
        if "dropout" not in self.models:
            return None
        figure = Figure(figsize=(5.5, 3.6), layout="constrained")
        axes = figure.subplots()
        for name in "basic", "dropout":
            errors = self.variant_metrics[name]["mse_by_removed"]
            axes.plot([100 * float(fraction) for fraction in errors], list(errors.values()), "o-", label=name)
        axes.set(xlabel="latents removed (%)", ylabel="test error per pixel", ylim=(0, None))
        axes.legend()
        return figure

    def plot_strokes(self) -> Figure | None:
        model = self.models.get("sparse")
        if not isinstance(model, SparseAutoencoder):
            return None
        codes = apply_in_chunks(model.encode, self.digits.test)
        # Evenly spaced ranks in the upper half by total activation: a representative sample of the live latents.
        ranked_ids = codes.sum(0).argsort(descending=True)
        latent_ids = ranked_ids[torch.linspace(0, (len(ranked_ids) - 1) / 2, COLUMN_COUNT).long().unique()]
        top_codes = codes[:, latent_ids].topk(min(5, len(codes)), dim=0)
        top_images = self.digits.test[top_codes.indices] * (top_codes.values > 0)[..., None, None]
        rows = [("stroke", _render_decoder_rows(model, latent_ids))]
        rows += [(f"top {rank}", images) for rank, images in enumerate(top_images, 1)]
        return plot_image_rows(rows, [str(latent_id) for latent_id in latent_ids.tolist()])

    def plot_clamp(self) -> Figure | None:
        model = self.models.get("sparse")
        if not isinstance(model, SparseAutoencoder):
            return None
        classes = self.digits.test_labels.unique()[:10]
        class_images = [self.digits.test[self.digits.test_labels == label] for label in classes]
        class_means = torch.stack([images.mean(0).flatten() for images in class_images])
        class_distances = torch.cdist(class_means, class_means)
        max_codes = apply_in_chunks(model.encode, self.digits.test).amax(0)
        multipliers = torch.linspace(0, 3, 7)
        rows = []
        for index, images in enumerate(class_images):
            target_index = class_distances[index].argsort()[:2][-1]
            typical_image = images[(images.flatten(1) - class_means[index]).norm(dim=1).argmin()][None]
            direction = class_means[target_index] - class_means[index]
            latent_id = torch.cosine_similarity(model.sae.decoder.cpu(), direction).argmax()
            codes = model.encode(typical_image).cpu().repeat(len(multipliers), 1)
            codes[:, latent_id] = multipliers * max_codes[latent_id]
            rgb_images = repeat(torch.cat([typical_image, model.decode(codes).cpu()]), "n h w -> n h w 3")
            tiles = torch.cat([_render_decoder_rows(model, latent_id[None]), rgb_images])
            rows.append((f"{classes[index]} towards {classes[target_index]}", tiles))
        return plot_image_rows(rows, ["stroke", "test", *(f"{multiplier:g}x" for multiplier in multipliers)])

    def plot_samples(self) -> Figure | None:
        if "vae" not in self.models:
            return None
        naive_bayes = GaussianNB(variance_prior=0)
        naive_bayes.fit(self.digits.train.flatten(1).numpy(), self.digits.train_labels.numpy())
        pixels = torch.tensor(naive_bayes.sample(64, random_state=self.config.seed)[0])
        panels = {
            "VAE, from the prior": self.models["vae"].sample(64, self.config.seed),
            "naive Bayes, on pixels": pixels.unflatten(1, self.digits.train.shape[1:]),
        }
        return plot_image_grids(panels, row_count=8, panel_inches=3.6)

    def plot_manifold(self) -> Figure | None:
        if "vae_2d" not in self.models:
            return None
        quantiles = torch.special.ndtri(torch.linspace(0.02, 0.98, 18))
        latents = torch.cartesian_prod(quantiles.flip(0), quantiles).flip(1)  # oriented like the latent map
        panels = {"vae_2d": self.models["vae_2d"].decode(latents)}
        return plot_image_grids(panels, row_count=len(quantiles), panel_inches=5.6)

    def plot_interpolations(self) -> Figure | None:
        if "vae" not in self.models:
            return None
        model = self.models["vae"]
        images = self._select_examples()
        weights = torch.linspace(0, 1, 14)[:, None]
        rows = []
        for index in 0, 4, 8, 12:
            endpoints = images[[index % len(images), (index + 7) % len(images)]]
            start_latents, end_latents = model.encode(endpoints).cpu()
            rows.append(("pixels", endpoints[0].lerp(endpoints[1], weights[..., None])))
            rows.append(("vae", model.decode(start_latents.lerp(end_latents, weights))))
        return plot_image_rows(rows)

    def plot_curves(self) -> Figure | None:
        curves = {name: metrics["loss"] for name, metrics in self.variant_metrics.items() if "loss" in metrics}
        if not curves:
            return None
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        for name, losses in curves.items():
            axes.plot(range(1, len(losses) + 1), losses, ".-", label=name)
        axes.set(xlabel="epoch", ylabel="loss", yscale="log")
        axes.locator_params("x", integer=True)
        figure.legend(loc="outside right upper")
        return figure

    def _select_models(self, *names: str) -> dict[str, ImageModel]:
        return {name: self.models[name] for name in names if name in self.models}

    def _select_examples(self) -> Tensor:
        """The first test images of each class."""
        labels = self.digits.test_labels
        classes = labels.unique()[:COLUMN_COUNT]
        return torch.cat([self.digits.test[labels == label][: COLUMN_COUNT // len(classes)] for label in classes])


def _render_decoder_rows(model: SparseAutoencoder, latent_ids: Tensor) -> Tensor:
    """[n, height, width, 3]: decoder rows, red where positive and blue where negative."""
    rows = model.sae.decoder.cpu()[latent_ids]
    rows = (rows / rows.abs().amax(1, keepdim=True).clamp_min(1e-12)).unflatten(1, model.image_shape)
    return 1 - torch.stack([(-rows).relu(), rows.abs(), rows.relu()], -1)
