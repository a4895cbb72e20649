"""Synthetic activations from a known dictionary, and the scores of a trained dictionary against it."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae import SAE

TOPIC_COUNT = 16
CHUNK_ROWS = 4096


class PlantedDictionary:
    """Each row is a bias, plus about `l0` of `width` unit directions in `d` dimensions, plus Gaussian noise.

    With `hard`, feature frequencies follow Zipf's law, features that share a topic are correlated, and a quarter of
    the features are children that fire only with their parent.
    """

    def __init__(self, d: int, width: int, l0: float, hard: bool = False, device: str = "cpu"):
        self.hard = hard
        self.generator = torch.Generator(device).manual_seed(0)
        self.directions = normalize(self._sample_normal(width, d))
        self.bias = self._sample_normal(d) / 4
        weights = torch.arange(10, width + 10, device=device) ** (-0.75 if hard else 0.0)
        self.firing_rates = l0 * weights / weights.sum()
        self.topic_loadings = normalize(self._sample_normal(width, TOPIC_COUNT))
        self.child_ids = torch.arange(width // 2, 3 * width // 4, device=device)
        self.parent_ids = self.child_ids % max(1, width // 16)

    def sample_with_mask(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Activations [row_count, d], and the mask of the features that fired [row_count, width]."""
        scores = self._sample_normal(row_count, len(self.firing_rates))
        rates = self.firing_rates.clone()
        if self.hard:
            scores = 0.75**0.5 * scores + 0.5 * self._sample_normal(row_count, TOPIC_COUNT) @ self.topic_loadings.T
            rates[self.child_ids] = (rates[self.child_ids] / rates[self.parent_ids]).clamp(max=0.5)
        firing_mask = scores < torch.special.ndtri(rates)
        if self.hard:
            firing_mask[:, self.child_ids] &= firing_mask[:, self.parent_ids]
        codes = firing_mask * (1 + 0.25 * self._sample_normal(*firing_mask.shape)).clamp_min(0.1)
        noise = 0.005 * self._sample_normal(row_count, len(self.bias))
        return codes @ self.directions + self.bias + noise, firing_mask

    def sample_activations(self, row_count: int) -> Tensor:
        """[row_count, d], sampled in chunks to bound the size of the dense codes."""
        chunk_sizes = [min(CHUNK_ROWS, row_count - start) for start in range(0, row_count, CHUNK_ROWS)]
        return torch.cat([self.sample_with_mask(size)[0] for size in chunk_sizes])

    @torch.no_grad()
    def score_recovery(self, sae: SAE, row_count: int = 20_000) -> dict[str, float]:
        """Mean `cosine` and firing `f1` over the true features, each matched with its nearest decoder row."""
        x, expected_mask = self.sample_with_mask(row_count)
        cosines, nearest_ids = (self.directions @ normalize(sae.to(x.device).decoder).T).max(1)
        predicted_mask = sae.encode(x).to_dense()[:, nearest_ids] > 0
        true_positives = (predicted_mask & expected_mask).sum(0)
        f1 = 2 * true_positives / (predicted_mask.sum(0) + expected_mask.sum(0)).clamp_min(1)
        return {"cosine": float(cosines.mean()), "f1": float(f1.mean())}

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)
