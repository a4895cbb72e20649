"""The listeners of the training loop: the metrics log with its progress bar, and periodic checkpoints."""

import time
from collections.abc import Callable, Sequence

from sae import distributed
from sae.training.interrupts import defer_interrupts
from sae.training.loop import TrainerGroup
from sae.training.trainer import SYNC_INTERVAL_STEPS, Trainer

MAX_LOG_LINES = 500  # per run
CHECKPOINT_INTERVAL_SECONDS = 60.0
MAX_CHECKPOINT_TIME_FRACTION = 0.03


class MetricsLogger:
    """Calls `log_metrics(trainer_index, metrics)` at evenly spaced steps, and `update_progress(step, detail)`."""

    def __init__(
        self,
        start_step: int,
        log_metrics: Callable[[int, dict[str, float]], None],
        update_progress: Callable[[int, str], None],
    ):
        self._log_metrics = log_metrics
        self._update_progress = update_progress
        self._start_step = start_step
        self._start_time = time.monotonic()
        self._last_logged_step = start_step
        self._progress_detail = ""

    def __call__(self, group: TrainerGroup, is_interrupted: bool) -> None:
        interval = SYNC_INTERVAL_STEPS * -(-group.step_count // (SYNC_INTERVAL_STEPS * MAX_LOG_LINES))
        is_log_step = group.step % interval == 0 or group.step in (SYNC_INTERVAL_STEPS, group.step_count)
        if is_log_step and group.step > self._last_logged_step:
            with defer_interrupts():
                self._last_logged_step = group.step
                self._log_group(group)
        self._update_progress(group.step, self._progress_detail)

    def _log_group(self, group: TrainerGroup) -> None:
        entries = []

        def log_trainer(index: int, trainer: Trainer) -> None:
            metrics = trainer.compute_metrics()
            token_count = (trainer.step - self._start_step) * trainer.plan.batch_size
            metrics["tokens_per_second"] = token_count / (time.monotonic() - self._start_time)
            self._log_metrics(index, metrics)
            entries.append(metrics)

        group.visit_trainers(log_trainer)
        if entries:
            l0 = _format_range([entry["l0"] for entry in entries], ".1f")
            explained = _format_range([entry["explained_variance"] for entry in entries], ".1%")
            self._progress_detail = f"{entries[-1]['tokens_per_second']:,.0f} tokens/s, L0 {l0}, explained {explained}"


def _format_range(values: Sequence[float], format_spec: str) -> str:
    lowest = format(min(values), format_spec)
    highest = format(max(values), format_spec)
    return lowest if lowest == highest else f"{lowest}-{highest}"


class Checkpointer:
    """Calls `save_checkpoint(trainer_index, trainer)` for the active trainers: periodically and on interrupt."""

    def __init__(self, save_checkpoint: Callable[[int, Trainer], None]):
        self._save_checkpoint = save_checkpoint
        self._due_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def __call__(self, group: TrainerGroup, is_interrupted: bool) -> None:
        start_time = time.monotonic()
        # Rank 0's clock decides for all ranks.
        is_due = group.step < group.step_count and distributed.all_gather_objects(start_time >= self._due_time)[0]
        if is_due or is_interrupted:
            group.visit_trainers(self._save_checkpoint)
            duration = time.monotonic() - start_time
            self._due_time = start_time + max(CHECKPOINT_INTERVAL_SECONDS, duration / MAX_CHECKPOINT_TIME_FRACTION)
