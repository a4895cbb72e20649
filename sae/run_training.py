"""Training planned runs from one pass of their streams: into their directories, or one run in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from sae import distributed
from sae.dashboards.tracking import Tracker
from sae.devices import select_device
from sae.dictionary.sae import SAE
from sae.progress import log_message, show_progress
from sae.run_planning import PlannedRun, RunGroup
from sae.runs.held_out_file import HeldOutSplit
from sae.training.batch import TrainingBatch
from sae.training.listeners import Checkpointer, MetricsLogger
from sae.training.loop import DivergenceHandler, TrainingListener, run_training_loop
from sae.training.shared_batches import SharedBatches
from sae.training.trainer import DivergenceError, Trainer, initialize_trainers

StepBatches = Iterator[Sequence[TrainingBatch]]


def train_in_memory(group: RunGroup) -> tuple[SAE, dict[str, float]]:
    """The dictionary of the group's one run, and its last log entry."""
    (run,) = group.runs
    trainers, batches = initialize_trainers([run.plan], _open_batches(group, [run], start_step=0))
    last_entry: dict[str, float] = {}
    failures = _run_trainers(trainers, batches, lambda index, metrics: last_entry.update(metrics))
    if failures:
        raise failures[0]
    return trainers[0].export_dictionary(run.stream.origin), last_entry


def train_into_directories(
    group: RunGroup, runs: Sequence[PlannedRun], start_tracker: Callable[[PlannedRun], Tracker]
) -> dict[PlannedRun, int]:
    """Train this rank's `runs` from their checkpoints, if any, to their final dictionaries.

    Every rank must call this, even with no runs. Returns the step by which each diverged run did so.
    """
    restored_trainers = _restore_trainers(runs)
    step_count = group.runs[0].plan.step_count
    steps = [restored_trainers[index].step if index in restored_trainers else 0 for index in range(len(runs))]
    local_step = min(steps, default=step_count)
    with distributed.use_all_ranks():
        start_step = min(distributed.all_gather_objects(local_step))
    if restored_trainers:
        log_message(f"resuming at step {start_step:,} of {step_count:,}")

    shared_batches = SharedBatches(_open_batches(group, runs, start_step), step_count - start_step)
    failures: dict[int, DivergenceError] = {}
    if runs:
        batches = islice(shared_batches, local_step - start_step, None)
        failures = _train_local_runs(group, runs, restored_trainers, batches, start_tracker)
    if not group.is_sharded:
        shared_batches.serve_other_ranks()
    return {runs[index]: error.step for index, error in failures.items()}


def complete_split(run: PlannedRun) -> HeldOutSplit | None:
    """The split after training, when that of a long iterable has become a sample of all that was read."""
    if run.stream.has_unread_rows and run.config.tokens is None:
        log_message(
            f"only the first {run.plan.config.tokens:,} rows of the iterable were used, since its length is unknown; "
            "to use more, give tokens="
        )
    return run.split and replace(run.split, data=run.stream.hold_out_rows())


def _restore_trainers(runs: Sequence[PlannedRun]) -> dict[int, Trainer]:
    """The trainers of the runs that have a checkpoint, by index."""
    trainers = {}
    for index, run in enumerate(runs):
        if checkpoint := run.directory.restore_checkpoint(run.plan):
            trainers[index] = Trainer.from_checkpoint(run.plan, checkpoint)
    return trainers


def _open_batches(group: RunGroup, runs: Sequence[PlannedRun], start_step: int) -> StepBatches:
    """For each step from `start_step` on, one batch for each of `runs`."""
    plan = group.runs[0].plan
    stream_indexes = [group.streams.streams.index(run.stream) for run in runs]
    for rows in group.streams.batches(plan.batch_size, plan.config.seed, start_step, select_device(plan.config.device)):
        yield [
            TrainingBatch.from_rows(rows[index], run.plan.d) for index, run in zip(stream_indexes, runs, strict=True)
        ]


def _train_local_runs(
    group: RunGroup,
    runs: Sequence[PlannedRun],
    restored_trainers: Mapping[int, Trainer],
    batches: StepBatches,
    start_tracker: Callable[[PlannedRun], Tracker],
) -> dict[int, DivergenceError]:
    growing_split_runs = [run for run in runs if run.stream.has_unread_rows]
    records = [run.create_record() for run in runs]
    trainers, batches = initialize_trainers([run.plan for run in runs], batches, restored_trainers)
    directories = [run.directory for run in runs]
    # Written after initialization, so that a run refused for its data leaves the directory unused.
    for run, directory, record in zip(runs, directories, records, strict=True):
        directory.write_record(record)
        if run.split:
            directory.write_held_out_split(run.split)
    trackers = [start_tracker(run) for run in runs]

    def log_metrics(index: int, metrics: dict[str, float]) -> None:
        directories[index].append_metrics(metrics)
        trackers[index].log(metrics, step=int(metrics["step"]))

    def save_checkpoint(index: int, trainer: Trainer) -> None:
        directories[index].write_checkpoint(trainer, runs[index].stream.origin)

    def record_divergence(index: int, error: DivergenceError) -> None:
        directories[index].write_record(replace(records[index], diverged_step=error.step))
        if len(group.runs) > 1:
            log_message(f"{directories[index].path.name} diverged by step {error.step:,}, and has stopped alone")

    failures = _run_trainers(trainers, batches, log_metrics, [Checkpointer(save_checkpoint)], record_divergence)
    for index, (run, directory) in enumerate(zip(runs, directories, strict=True)):
        if index in failures:
            continue
        directory.write_dictionary(trainers[index].export_dictionary(run.stream.origin))
        if run in growing_split_runs and (split := complete_split(run)):
            directory.write_held_out_split(split)
        directory.write_record(replace(records[index], finished=True))
    # A traceback would keep the trainers in memory.
    return {index: DivergenceError(error.step) for index, error in failures.items()}


def _run_trainers(
    trainers: Sequence[Trainer],
    batches: StepBatches,
    log_metrics: Callable[[int, dict[str, float]], None],
    listeners: Sequence[TrainingListener] = (),
    on_divergence: DivergenceHandler | None = None,
) -> dict[int, DivergenceError]:
    start_step = min(trainer.step for trainer in trainers)
    with show_progress("training", trainers[0].plan.step_count, start_step) as update_progress:
        logger = MetricsLogger(start_step, log_metrics, update_progress)
        return run_training_loop(trainers, batches, [logger, *listeners], on_divergence)
