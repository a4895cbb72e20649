"""From settings to the plans of the runs that train together, checked against the records of resumed ones."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sae import distributed
from sae.errors import InputError
from sae.harvest.live import LiveStream
from sae.harvest.stream import Stream
from sae.harvest.stream_group import StreamGroup
from sae.run_config import SOURCE_SETTINGS, UNRECORDED_SETTINGS, RunConfig, validate_settings
from sae.runs.directory import RunDirectory
from sae.runs.held_out_file import HeldOutSplit
from sae.runs.record import RunRecord
from sae.training.config import TrainingPlan
from sae.training_source import format_source, open_training_streams


@dataclass(frozen=True, eq=False)
class PlannedRun:
    config: RunConfig
    plan: TrainingPlan
    stream: Stream
    split: HeldOutSplit | None
    """None if version 1 started the run."""
    previous_record: RunRecord | None
    """None for a new run."""

    @property
    def directory(self) -> RunDirectory:
        assert self.config.out, "the run is trained in memory"
        return RunDirectory(self.config.out)

    @property
    def is_finished(self) -> bool:
        return bool(self.previous_record and self.previous_record.finished)

    def create_record(self) -> RunRecord:
        """Its settings have their defaults resolved, so that a later release's defaults do not apply to a resume."""
        return RunRecord(
            select_recorded_settings(vars(self.config) | vars(self.plan.config)),
            source=self.stream.fingerprint,
            finished=False,
            held_out=self.split is not None,
            extent=self.stream.extent,
            origin=None if self.stream.origin is None else asdict(self.stream.origin),
        )


@dataclass(frozen=True)
class RunGroup:
    """Runs with the same step count, batch size and seed, whose batches come from one pass of `streams`."""

    runs: list[PlannedRun]
    streams: StreamGroup

    @property
    def is_sharded(self) -> bool:
        """Whether the ranks divide the latents of one dictionary. Otherwise each takes whole dictionaries."""
        return len(self.runs) == 1

    def get_diverged_step(self, run: PlannedRun) -> int | None:
        """The step at which an earlier command saw `run` diverge. A run that is resumed alone is tried again."""
        return run.previous_record.diverged_step if run.previous_record and len(self.runs) > 1 else None

    def needs_training(self, run: PlannedRun) -> bool:
        return not run.is_finished and self.get_diverged_step(run) is None

    def assign_runs(self, rank: int) -> list[PlannedRun]:
        """The runs that `rank` trains and reports."""
        if self.is_sharded:
            return self.runs
        unfinished_first = sorted(self.runs, key=self.needs_training, reverse=True)
        assigned = unfinished_first[rank :: distributed.get_world_size()]
        return [run for run in self.runs if run in assigned]


def plan_runs(run_settings: Sequence[dict[str, Any]]) -> RunGroup:
    """Plan one run for each validated `run_settings`. They may differ in their hook point or store, L0 and `out`."""
    records = [
        RunDirectory(settings["out"]).read_record(settings.get("resume", False)) if settings.get("out") else None
        for settings in run_settings
    ]
    configs = [_create_config(settings, record) for settings, record in zip(run_settings, records, strict=True)]
    stream_group, streams = open_training_streams(configs, records)
    runs = [_plan_run(*arguments) for arguments in zip(configs, streams, records, strict=True)]
    for run in runs:
        if run.previous_record:
            _require_same_settings(run.previous_record, run.create_record())
        _require_same_steps(runs[0], run)
    return RunGroup(runs, stream_group)


def select_recorded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The `settings` that apply to a resume, with absolute paths and without data in memory."""
    return {
        name: format_source(value) if name in SOURCE_SETTINGS else value
        for name, value in settings.items()
        if name not in UNRECORDED_SETTINGS
    }


def _create_config(settings: dict[str, Any], record: RunRecord | None) -> RunConfig:
    if record is not None:
        return RunConfig(**validate_settings(record.settings.items(), "train.json") | settings)
    if settings.get("resume") and not SOURCE_SETTINGS & settings.keys():
        raise InputError(f"{settings.get('out')} holds no run to resume")
    return RunConfig(**settings)


def _plan_run(config: RunConfig, stream: Stream, record: RunRecord | None) -> PlannedRun:
    """Hold data out of `stream`, unless version 1 started the run on all of it, and plan the training on the rest."""
    if record is not None and not stream.matches_fingerprint(record.source):
        raise InputError("the data or the model differs from what the run was started with")
    held_out_data = stream.hold_out_rows() if record is None or record.held_out else None
    plan = config.create_plan(stream.d, None if isinstance(stream, LiveStream) else stream.rows)
    split = None
    if held_out_data is not None:
        source_name = format_source(config.data) or format_source(config.activations) or "the data in memory"
        split = HeldOutSplit.create(held_out_data, source_name, stream.corpus_fingerprint, plan)
    return PlannedRun(config, plan, stream, split, record)


def _require_same_settings(previous_record: RunRecord, record: RunRecord) -> None:
    for name, recorded_value in previous_record.settings.items():
        value = record.settings.get(name, recorded_value)
        if name not in {*SOURCE_SETTINGS, "wandb", "artifact"} and value != recorded_value:
            raise InputError(f"the run was started with --{name.replace('_', '-')} {recorded_value}, not {value}")


def _require_same_steps(first_run: PlannedRun, run: PlannedRun) -> None:
    expected, actual = (
        f"{plan.step_count:,} steps of {plan.batch_size:,} rows with seed {plan.config.seed}"
        for plan in (first_run.plan, run.plan)
    )
    if actual != expected:
        raise InputError(
            f"the runs of a suite take the same steps, but {first_run.directory.path.name} has {expected} and "
            f"{run.directory.path.name} has {actual}; for stores of different sizes, give --tokens"
        )
