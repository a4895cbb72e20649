"""L0 and explained variance, for both the training log and evaluation."""

import torch
from torch import Tensor


class RunningMetrics:
    """Totals over any number of batches. Variance is about the mean of all of them."""

    def __init__(self) -> None:
        self.token_count = 0
        self._active_count = 0
        self._squared_error = 0.0
        self._squared_deviation = 0.0
        self._mean = torch.zeros((), dtype=torch.float64, device="cpu")

    @torch.no_grad()
    def add_batch(self, targets: Tensor, errors: Tensor, active_count: int) -> None:
        """`errors` [n, d] is the reconstruction minus `targets` [n, d]; `active_count` counts the nonzero codes."""
        row_count = len(targets)
        if not row_count:
            return
        targets = targets.float()
        batch_mean = targets.mean(0)
        mean_shift = batch_mean.cpu().double() - self._mean
        total_count = self.token_count + row_count
        between_batches = float(mean_shift.square().sum()) * self.token_count * row_count / total_count
        self._squared_deviation += float((targets - batch_mean).square_().sum()) + between_batches
        self._squared_error += float(errors.float().square().sum())
        self._active_count += active_count
        self._mean = self._mean + mean_shift * row_count / total_count
        self.token_count = total_count

    @property
    def l0(self) -> float:
        return self._active_count / self.token_count

    @property
    def mse(self) -> float:
        """The squared error per token, summed over its dimensions."""
        return self._squared_error / self.token_count

    @property
    def explained_variance(self) -> float:
        """0 if the targets are constant."""
        return 1 - self._squared_error / self._squared_deviation if self._squared_deviation else 0.0
