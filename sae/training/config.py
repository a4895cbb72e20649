"""The settings of a training run, and the defaults that follow from the data and the token budget."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from sae.errors import InputError, require_positive
from sae.training.setting_types import convert_setting, format_device

DEFAULT_TOKEN_COUNT = 1_000_000
RECIPE_VERSION = 2  # adds outlier directions, per-dimension scales, and the control of a high L0
WARMUP_STEPS = 20
DECAY_FRACTION = 0.8  # of the steps, at the end of the run


@dataclass(frozen=True)
class TrainConfig:
    """The settings of training. Each is a flag of `sae train` and a keyword of `train`.

    Raises:
        InputError: A value has the wrong type or range, or two settings conflict.
    """

    l0: float = 32
    """Mean number of active latents per token."""
    width: int | None = None
    """Number of latents in the dictionary. Default: 8 times the activation size."""
    tokens: int | None = None
    """Number of rows to train on; a shorter source is repeated. Default: all stored rows, and at least a million."""
    batch_size: int | None = None
    """Rows per step. Default: 256 to 4096, growing with the token count."""
    learning_rate: float | None = None
    """Adam's peak learning rate. Default: derived from the activation size and the step count."""
    arch: Literal["l1", "topk", "batchtopk", "jumprelu", "matryoshka"] = "l1"
    """The architecture: how codes are selected and penalised."""
    l1: float | None = None
    """A fixed L1 coefficient. Default: a controller adjusts it to reach --l0."""
    recipe: Literal["default", "plain"] = "default"
    """`plain` is the textbook ReLU and L1 dictionary."""
    seed: int = 0
    """Seeds the initial weights and the order of the data."""
    device: str | None = None
    """Default: CUDA when it is available, else the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The language model's precision. `fp32` also disables low precision in the training step."""
    kernels: Literal["auto", "plain"] = "auto"
    """`plain` trains with stock torch operators, which is slower."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", format_device(self.device))
        for field in fields(TrainConfig):
            value = convert_setting(getattr(self, field.name), field.type, field.name.replace("_", "-"))
            object.__setattr__(self, field.name, value)
        positive_settings = "l0", "width", "tokens", "batch_size", "learning_rate", "l1"
        require_positive(**{name: getattr(self, name) for name in positive_settings})
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be from 0 to {2**32 - 1}, got {self.seed}")
        if self.arch != "l1" and (self.l1 is not None or self.recipe == "plain"):
            raise InputError(f"--l1 and --recipe plain apply to --arch l1, not to {self.arch}")
        if self.arch == "topk" and self.l0 != int(self.l0):
            raise InputError(f"topk needs a whole number for l0, got {self.l0}")
        if self.width is not None and self.l0 >= self.width and self.l1 is None:
            raise InputError(f"l0 ({self.l0:g}) must be below the width ({self.width})")

    def create_plan(self, d: int, row_count: int | None = None) -> "TrainingPlan":
        """Resolve the defaults that depend on the data.

        Args:
            d: The activation size.
            row_count: The number of stored rows. Default: unknown, as for activations computed during training.

        Returns:
            The width, batch size, step count and learning rate of the run.
        """
        width = self.width or 8 * d
        token_count = self.tokens or max(row_count or 0, DEFAULT_TOKEN_COUNT)
        batch_size = min(self.batch_size or _choose_batch_size(token_count), token_count)
        step_count = -(-token_count // batch_size)
        if row_count is not None and token_count <= row_count < step_count * batch_size:
            step_count -= 1  # a source that is long enough is never repeated
        learning_rate = self.learning_rate or _choose_learning_rate(d, step_count)
        settings: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(TrainConfig)}
        settings.update(width=width, tokens=token_count, batch_size=batch_size, learning_rate=learning_rate)
        return TrainingPlan(TrainConfig(**settings), d, width, batch_size, step_count, learning_rate)


@dataclass(frozen=True)
class TrainingPlan:
    """A `TrainConfig` with its defaults resolved, for activations of size `d`."""

    config: TrainConfig
    d: int
    width: int
    batch_size: int
    step_count: int
    learning_rate: float
    recipe_version: int = RECIPE_VERSION
    """A resumed run keeps its checkpoint's version, so that it ends with the weights of an uninterrupted run."""

    def compute_learning_rate(self, step: int) -> float:
        """The schedule at the 0-based `step`: a linear warm-up, a plateau, then a linear decay to 0."""
        warmup_factor = (step + 1) / WARMUP_STEPS
        decay_factor = (self.step_count - step) / (DECAY_FRACTION * self.step_count)
        return self.learning_rate * min(warmup_factor, 1.0, decay_factor)


def _choose_batch_size(token_count: int) -> int:
    # About 1000 steps. A batch under 512 rows has too few codes per latent, so a short run takes 500 steps instead.
    ideal_size = max(token_count / 1000, min(token_count / 500, 512))
    return min(max(2 ** round(math.log2(ideal_size)), 256), 4096)


def _choose_learning_rate(d: int, step_count: int) -> float:
    # The entries of a unit-norm row scale as 1 / sqrt(d), and a longer run can take smaller steps.
    return 4e-3 * min(math.sqrt(768 / d), 4) * min((1000 / step_count) ** 0.4, 1)
