"""The training loop, for any number of trainers that advance together."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Protocol

from sae import distributed
from sae.errors import InputError
from sae.training.batch import TrainingBatch
from sae.training.interrupts import defer_interrupts
from sae.training.trainer import DivergenceError, Trainer, is_synchronization_step

DivergenceHandler = Callable[[int, DivergenceError], None]


class TrainerGroup:
    """Trainers with the same step count, by index. The `active` ones are at the group's `step`.

    One that is ahead is `waiting` until the group trains on its next batch. One that diverges moves to `failures`.
    """

    def __init__(self, trainers: Sequence[Trainer], on_divergence: DivergenceHandler | None = None):
        step_counts = [trainer.plan.step_count for trainer in trainers]
        if len(set(step_counts)) != 1:
            raise InputError(f"expected trainers with the same step count, got {step_counts}")
        self.step_count = step_counts[0]
        self.step = min(trainer.step for trainer in trainers)
        self.active: dict[int, Trainer] = {}
        self.waiting = dict(enumerate(trainers))
        self.failures: dict[int, DivergenceError] = {}
        self._on_divergence = on_divergence
        self._activate_trainers()

    @property
    def has_all_diverged(self) -> bool:
        return not self.active and not self.waiting

    def visit_trainers(self, function: Callable[[int, Trainer], object]) -> None:
        """Call `function(index, trainer)` for each active trainer."""
        for index, trainer in list(self.active.items()):
            try:
                function(index, trainer)
            except DivergenceError as error:
                self.failures[index] = error
                del self.active[index]
                if self._on_divergence:
                    self._on_divergence(index, error)

    def train_batches(self, batches: Sequence[TrainingBatch]) -> None:
        """One step of every active trainer. An interrupt is deferred, so it finds them all at the same step."""
        with defer_interrupts():
            self._activate_trainers()
            self.visit_trainers(lambda index, trainer: trainer.train_batch(batches[index]))
            self.step += 1

    def _activate_trainers(self) -> None:
        for index, trainer in list(self.waiting.items()):
            if trainer.step == self.step:
                self.active[index] = self.waiting.pop(index)


class TrainingListener(Protocol):
    def __call__(self, group: TrainerGroup, is_interrupted: bool) -> None:
        """Called after each synchronization step, and once more on Ctrl-C or SIGTERM."""


def run_training_loop(
    trainers: Sequence[Trainer],
    batches: Iterable[Sequence[TrainingBatch]],
    listeners: Sequence[TrainingListener] = (),
    on_divergence: DivergenceHandler | None = None,
) -> dict[int, DivergenceError]:
    """Train to the end of the plans, or of `batches`.

    Args:
        trainers: Trainers with the same step count. One that is ahead of the others skips batches until its own step.
        batches: For each step from the trainers' lowest on, one batch per trainer.
        listeners: Called in order. List a logger before a checkpointer, which records the log's size.
        on_divergence: Called with a trainer's index and error as soon as it diverges.

    Returns:
        The error of each trainer that diverged, by its index. The other trainers have finished.
    """
    group = TrainerGroup(trainers, on_divergence)
    try:
        for step_batches in islice(batches, group.step_count - group.step):
            group.train_batches(step_batches)
            if is_synchronization_step(group.step, group.step_count):
                for listener in listeners:
                    listener(group, is_interrupted=False)
            if group.has_all_diverged:
                break
    except KeyboardInterrupt:
        # Ranks receive a signal at different steps, so they could not agree on a step to save.
        if distributed.get_world_size() == 1:
            with defer_interrupts():
                for listener in listeners:
                    listener(group, is_interrupted=True)
        if not group.has_all_diverged:
            raise
    return group.failures
