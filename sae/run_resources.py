"""The check, before training starts, that the runs fit in memory and on disk."""

from collections.abc import Sequence

from sae import distributed, files
from sae.devices import require_memory, select_device
from sae.errors import InputError
from sae.harvest.live import LiveStream
from sae.run_planning import PlannedRun, RunGroup
from sae.training.config import TrainingPlan
from sae.training.memory import estimate_idle_bytes, estimate_training_bytes

SAVED_MATRIX_COUNT = 6  # a checkpoint's two weights with their first moments, and the dictionary's two


def require_resources(group: RunGroup) -> None:
    """Raise `InputError`, alike on every rank, if the runs that need training do not fit."""
    runs = [run for run in group.runs if group.needs_training(run)]
    if not runs:
        return
    if group.is_sharded:
        _require_shard_memory(runs[0].plan)
        if runs[0].config.out:
            files.require_disk_space(runs[0].directory.path, _estimate_disk_bytes(runs, writer_count=1))
        return
    try:
        _require_suite_memory(group)
        suite_directory = runs[0].directory.path.parent
        files.require_disk_space(suite_directory, _estimate_disk_bytes(runs, distributed.get_world_size()))
    except InputError as error:
        raise InputError(f"{error}; lower --width, or divide the layers, sites or L0s among several suites") from None


def _require_shard_memory(plan: TrainingPlan) -> None:
    world_size = distributed.get_world_size()
    if plan.width < world_size:
        raise InputError(f"a dictionary of width {plan.width:,} cannot be sharded among {world_size} processes")
    byte_count, job = estimate_training_bytes(plan, world_size)
    require_memory(select_device(plan.config.device), job, byte_count)


def _require_suite_memory(group: RunGroup) -> None:
    """Check rank 0, which has the most trainers. They work in turn, so one's temporaries are counted."""
    plans = [run.plan for run in group.assign_runs(rank=0) if group.needs_training(run)]
    largest_plan, *other_plans = sorted(plans, key=lambda plan: estimate_training_bytes(plan, 1)[0], reverse=True)
    trainer_bytes = estimate_training_bytes(largest_plan, 1)[0] + sum(map(estimate_idle_bytes, other_plans))
    parts = {"trainers": trainer_bytes, "shuffle buffer": group.streams.estimate_buffer_bytes()}
    stream = group.runs[0].stream
    if isinstance(stream, LiveStream):
        parts["model"] = sum(parameter.nbytes for parameter in stream.model.model.parameters())
    job = f"a suite of {len(group.runs)} dictionaries of width {largest_plan.width:,}"
    if distributed.get_world_size() > 1:
        job += f", {len(plans)} per process"
    description = ", ".join(f"{name} {byte_count / 1e9:,.1f} GB" for name, byte_count in parts.items())
    require_memory(select_device(largest_plan.config.device), f"{job} ({description})", sum(parts.values()))


def _estimate_disk_bytes(runs: Sequence[PlannedRun], writer_count: int) -> int:
    """Each run's checkpoint and dictionary, less those it has, and a temporary copy of them for each writer."""
    sizes = sorted((SAVED_MATRIX_COUNT * 4 * run.plan.width * run.plan.d for run in runs), reverse=True)
    return sum(sizes) + sum(sizes[:writer_count]) - sum(run.directory.count_saved_bytes() for run in runs)
