"""The trainer of one dictionary. It owns no data source: its caller passes one batch per step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice

import torch

from sae import distributed
from sae.devices import select_device
from sae.dictionary.origin import Origin
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.harvest.outliers import find_ordinary_rows
from sae.kernels import select_kernels
from sae.kernels.types import DictionaryShape
from sae.side_effects import use_default_tensor_settings
from sae.training.batch import TrainingBatch
from sae.training.checkpoint import Checkpoint
from sae.training.config import TrainingPlan
from sae.training.export import fold_scaling
from sae.training.initialization import create_initial_tensors
from sae.training.resampling import resample_dead_latents
from sae.training.rules import create_rule
from sae.training.running_metrics import RunningMetrics
from sae.training.scaling import Scaling
from sae.training.state import PARAMETER_NAMES, TrainingState
from sae.training.step import ADAM_BETA1, ADAM_BETA2
from sae.training.step_runner import StepRunner

SAMPLE_ROW_COUNT = 16_384  # rows that determine the scaling and the initial weights
SYNC_INTERVAL_STEPS = 10
MAX_RESERVED_LATENT_FRACTION = 1 / 8
# The log's dead_fraction is of the latest tokens, since older ones describe other weights.
MAX_DEAD_WINDOW_TOKENS = 100_000
MAX_DEAD_WINDOW_RUN_FRACTION = 0.05


class DivergenceError(InputError):
    """A trainer's weights have become NaN or infinite."""

    def __init__(self, step: int):
        super().__init__(f"training diverged by step {step:,}; start again with a lower --learning-rate")
        self.step = step


class Trainer:
    """Create it with `from_sample` or `from_checkpoint`, call `train_batch` per step, then `export_dictionary`.

    With several ranks, each holds a shard of the latents, and all must make the same calls with the same batches.
    """

    @use_default_tensor_settings()
    def __init__(self, plan: TrainingPlan, scaling: Scaling, step: int = 0):
        config = plan.config
        self.plan = plan
        self.scaling = scaling
        self.step = step
        """The number of batches trained on."""
        self.is_transcoder = len(scaling.mean) > plan.d
        self.device = select_device(config.device)
        trained_plan = _exclude_reserved_latents(plan, scaling)
        shard = distributed.get_shard_slice(trained_plan.width)
        shape = DictionaryShape(shard.stop - shard.start, plan.d, int(config.l0) if config.arch == "topk" else None)
        # Before the state is allocated, since the kernels' self-check needs as much memory.
        kernels = select_kernels(
            self.device, shape, reference=config.kernels == "plain", training=True, fp32=config.precision == "fp32"
        )
        self.state = TrainingState(trained_plan.width, plan.d, self.device, kernels.moment_dtype)
        rule = create_rule(trained_plan, self.state).select_phase(step)
        self.runner = StepRunner(rule, scaling.to(self.device), kernels)

    @classmethod
    @torch.no_grad()
    @use_default_tensor_settings()
    def from_sample(cls, plan: TrainingPlan, sample_batches: Sequence[TrainingBatch]) -> "Trainer":
        """A trainer at step 0, initialized from the first SAMPLE_ROW_COUNT rows of `sample_batches`."""
        columns = zip(*(batch.tensors for batch in sample_batches), strict=True)
        tensors = [torch.cat(column)[:SAMPLE_ROW_COUNT].cpu() for column in columns]
        sample = TrainingBatch(tensors[0], tensors[-1])
        scaling = Scaling.fit(sample, int(MAX_RESERVED_LATENT_FRACTION * plan.width))
        trainer = cls(plan, scaling)
        scaled_sample, _ = scaling.scale_batch(sample)
        rule = trainer.runner.rule
        trainer.state.load_tensors(create_initial_tensors(rule.plan, scaled_sample, rule.has_jump))
        return trainer

    @classmethod
    def from_checkpoint(cls, plan: TrainingPlan, checkpoint: Checkpoint) -> "Trainer":
        trainer = cls(replace(plan, recipe_version=checkpoint.recipe_version), checkpoint.scaling, checkpoint.step)
        trainer.state.load_tensors(checkpoint.tensors)
        return trainer

    def train_batch(self, batch: TrainingBatch) -> None:
        """Launch one step on `batch`, which is on `self.device`.

        Only the steps for which `is_synchronization_step` holds wait for the device. They may retry the batches since
        the previous one, so those must stay unchanged. They raise `DivergenceError` if the weights are not finite.
        """
        if batch.is_transcoder != self.is_transcoder:
            expected = "separate targets" if self.is_transcoder else "targets to be the same tensor as inputs"
            raise InputError(f"expected {expected}, as in the batches that initialized this trainer")
        rule = self.runner.rule.select_phase(self.step)
        if rule is not self.runner.rule:
            self.runner.synchronize_steps()
            self.runner.rule = rule
        self.runner.launch_step(batch, self._compute_step_size())
        self.step += 1
        if not is_synchronization_step(self.step, self.plan.step_count):
            return
        self.runner.synchronize_steps()
        self.state.update_column_moments()
        resample_dead_latents(self.runner, self.step, self.is_transcoder)
        # Any non-finite error reaches b_dec, which is small and equal on all ranks, so it is the cheap first check.
        if self.step == self.plan.step_count or not math.isfinite(self.state.b_dec.sum()):
            self._require_finite_weights()

    def compute_metrics(self) -> dict[str, float]:
        """The latest batch's metrics. The losses are in scaled units; the others have `measure`'s definitions."""
        self.runner.synchronize_steps()
        output = self.runner.output
        assert output is not None, "no step has run"
        dead_window_tokens = self._compute_dead_window_tokens()
        shard_totals = (
            output.codes.count_nonzero(),
            self.runner.rule.compute_penalty(output.codes),
            (self.state.inactive_token_counts >= dead_window_tokens).sum(),
        )
        totals = distributed.all_reduce_sum(torch.stack([total.float() for total in shard_totals]))
        active_count, penalty, dead_count = totals.tolist()

        outputs, reserved_code_count = self.runner.scaling.restore_outputs(output.batch, output.targets + output.errors)
        if self.runner.rule.k is None:  # in TopK, a reserved latent's code replaces another
            active_count += float(reserved_code_count)
        targets = output.batch.targets.float()
        errors = outputs.sub_(targets)
        ordinary_rows = find_ordinary_rows(targets)
        if len(ordinary_rows) < len(targets):
            targets = targets[ordinary_rows]
            errors = errors[ordinary_rows]
        metrics = RunningMetrics()
        metrics.add_batch(targets, errors, active_count=0)
        row_count = output.batch.row_count
        mse = float(output.errors.square().sum()) / row_count
        return {
            "step": self.step,
            "tokens": self.step * self.plan.batch_size,
            "loss": mse + penalty / row_count,
            "mse": mse,
            "penalty": penalty / row_count,
            "l0": active_count / row_count,
            "l0_target": self.plan.config.l0,
            "l1": float(self.state.coefficient) if penalty else 0.0,
            "explained_variance": metrics.explained_variance,
            "dead_fraction": dead_count / self.plan.width,
            "dead_fraction_tokens": dead_window_tokens,
            "learning_rate": self.plan.compute_learning_rate(self.step - 1),
        }

    def create_checkpoint(self) -> Checkpoint:
        """The whole state at the current step. Raises `DivergenceError` if the weights are not finite."""
        self._require_finite_weights()
        return Checkpoint(self.step, self.state.gather_tensors(), self.scaling, self.plan.recipe_version)

    @use_default_tensor_settings()
    def export_dictionary(self, origin: Origin | None = None, checkpoint: Checkpoint | None = None) -> SAE:
        """The dictionary for raw activations. Given the current step's `checkpoint`, one rank may call this alone."""
        if checkpoint is None:
            self._require_finite_weights()
        weights = checkpoint.tensors if checkpoint else self.state.gather_tensors(PARAMETER_NAMES)
        return SAE(
            **fold_scaling(weights, self.scaling, self.runner.rule),
            origin=origin,
            metadata={"training": asdict(self.plan.config) | {"tokens": self.step * self.plan.batch_size}},
            copy=False,
        )

    def _compute_dead_window_tokens(self) -> int:
        """The number of latest tokens, in whole batches, on which a dead latent has had no code."""
        run_step_count = int(MAX_DEAD_WINDOW_RUN_FRACTION * self.plan.step_count)
        step_count = min(self.step, run_step_count, MAX_DEAD_WINDOW_TOKENS // self.plan.batch_size)
        return max(step_count, 1) * self.plan.batch_size

    def _compute_step_size(self) -> float:
        """The next step's learning rate, times Adam's bias corrections."""
        update_count = self.step + 1
        learning_rate = self.plan.compute_learning_rate(self.step)
        return learning_rate * math.sqrt(1 - ADAM_BETA2**update_count) / (1 - ADAM_BETA1**update_count)

    def _require_finite_weights(self) -> None:
        self.runner.synchronize_steps()
        is_finite = all(self.state.tensors[name].sum().isfinite() for name in PARAMETER_NAMES)
        if not all(distributed.all_gather_objects(is_finite)):
            raise DivergenceError(self.step)


def _exclude_reserved_latents(plan: TrainingPlan, scaling: Scaling) -> TrainingPlan:
    """The plan of the trained latents: the width and the L0 that the reserved latents leave."""
    if not scaling.outliers:
        return plan
    config = plan.config
    if config.arch != "topk":
        config = replace(config, l0=max(config.l0 - float(scaling.outliers.firing_rates.sum()), config.l0 / 2))
    return replace(plan, config=config, width=plan.width - scaling.reserved_count)


def is_synchronization_step(step: int, step_count: int) -> bool:
    """Whether a trainer waits for the device when it has completed `step` of `step_count` steps."""
    return step % SYNC_INTERVAL_STEPS == 0 or step >= step_count


def initialize_trainers(
    plans: Sequence[TrainingPlan],
    batches: Iterator[Sequence[TrainingBatch]],
    restored_trainers: Mapping[int, Trainer] | None = None,
) -> tuple[list[Trainer], Iterator[Sequence[TrainingBatch]]]:
    """A trainer per plan, and `batches` (one batch per plan for each step) with the sampled steps put back.

    Those whose index is not in `restored_trainers` are new. If there is one, `batches` must start at step 0.
    """
    trainers = dict(restored_trainers or {})
    new_plans = {index: plan for index, plan in enumerate(plans) if index not in trainers}
    step_counts = [min(plan.step_count, -(-SAMPLE_ROW_COUNT // plan.batch_size)) for plan in new_plans.values()]
    sample_steps = list(islice(batches, max(step_counts, default=0)))
    for index, plan in new_plans.items():
        trainers[index] = Trainer.from_sample(plan, [step_batches[index] for step_batches in sample_steps])
    return [trainers[index] for index in range(len(plans))], chain(iter(sample_steps), batches)
