"""`train`: from text or activations to a run that can be explored."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sae import distributed
from sae.dashboards.tracking import Tracker, tracked
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.harvest.store import find_stores
from sae.harvest.stream import Stream
from sae.progress import log_message
from sae.run_config import find_list_settings, validate_settings
from sae.run_planning import PlannedRun, RunGroup, plan_runs
from sae.run_resources import require_resources
from sae.run_training import complete_split, train_in_memory, train_into_directories
from sae.runs.directory import RunDirectory
from sae.runs.suite_directory import SUITE_FILE
from sae.side_effects import use_default_tensor_settings
from sae.training.trainer import DivergenceError

Activations = str | Path | Tensor | np.ndarray | Stream | Iterable[Tensor]
# The log entries that a report repeats. The other figures of the last batch are replaced by the evaluation's.
LAST_STEP_KEYS = ("step", "loss", "mse", "penalty", "l0_target", "l1", "learning_rate", "tokens_per_second")
_NON_EVALUATION_KEYS = {"run", "page", "training_tokens", *LAST_STEP_KEYS}


def train(activations: Activations | None = None, out: str | Path | None = None, **settings: Any) -> SAE:
    """Train a sparse autoencoder on stored activations, or on a language model's.

    Args:
        activations: A store or a .npy or .safetensors file, an array [n, d], or an iterable of batches [n, d].
            Default: computed from the settings `model`, `layer` and `data`.
        out: The run's directory, new or empty. Default: nothing is written or logged.
        **settings: The flags of `sae train`, such as `l0=32`, `width=6144` or `resume=True`. `TrainConfig` gives
            the defaults. `data` may also be a list of texts. For several layers, sites or L0s, use `train_suite`.

    Returns:
        The trained dictionary, on the CPU. Its `metadata["evaluation"]` has its figures on data that was held out from
        training, their number of `tokens`, any `problems`, and the `dictionary` fingerprint that they describe.

    Raises:
        InputError: A setting or the data is invalid, `out` holds other files, or training diverged.
    """
    sae, _ = train_and_report({"activations": activations, "out": out} | settings)
    return sae


@use_default_tensor_settings()
def train_and_report(settings: dict[str, Any], show: bool = False) -> tuple[SAE, dict[str, Any]]:
    """The dictionary, and its held-out figures with the `LAST_STEP_KEYS`. `show` also prints a sample of features."""
    settings = validate_settings(settings.items(), "the call")
    if reason := find_suite_reason(settings):
        raise InputError(f"train returns one dictionary, but {reason}; use train_suite")
    with distributed.join_process_group(settings.get("device")):
        group = plan_runs([settings])
        require_resources(group)
        if settings.get("out"):
            (report,) = complete_runs(group, settings, group.runs[0].directory.path, show)
            if "diverged_step" in report:
                raise DivergenceError(report["diverged_step"])
            sae = group.runs[0].directory.read_dictionary()
        else:
            sae, report = _complete_unsaved_run(group)
    evaluation = {name: value for name, value in report.items() if name not in _NON_EVALUATION_KEYS}
    sae.metadata = sae.metadata | {"evaluation": evaluation | {"dictionary": sae.fingerprint}}
    return sae, report


def find_suite_reason(settings: dict[str, Any]) -> str | None:
    """Why the validated `settings` describe a suite, or None if they describe one run."""
    if list_names := find_list_settings(settings):
        return f"{list_names[0]} is {settings[list_names[0]]!r}"
    if settings.get("out") and (Path(settings["out"]).expanduser() / SUITE_FILE).exists():
        return f"{settings['out']} holds a suite"
    source = settings.get("activations")
    if isinstance(source, str | Path) and find_stores(source):
        return f"{source} is a directory of stores"
    return None


def complete_runs(
    group: RunGroup, settings: dict[str, Any], output_directory: Path, show: bool, suite_name: str | None = None
) -> list[dict[str, Any]]:
    """Train, evaluate and index whatever the group's runs lack. Every rank gets every run's report.

    `settings` are those of the call. The report of a run that diverged has only `run` and `diverged_step`.
    """
    runs = group.assign_runs(distributed.get_rank())
    needs_training = any(map(group.needs_training, group.runs))
    distributed.wait_for_all_ranks()  # every rank has read the records before any changes them
    with nullcontext() if group.is_sharded else distributed.use_single_rank(), ExitStack() as stack:
        for run in runs:
            directory = run.directory
            stack.enter_context(directory.lock())
            if directory.is_writer and directory.read_record(run.config.resume) != run.previous_record:
                raise InputError(f"another command has just written {directory.path}")
        trackers: dict[PlannedRun, Tracker] = {}

        def start_tracker(run: PlannedRun) -> Tracker:
            # Only this call's choices are passed, since `tracked` remembers later ones than the record's.
            choices = {"enabled": settings.get("wandb"), "upload_text": settings.get("upload_text")}
            tracking = tracked(run.directory.path, config=run.create_record().settings, group=suite_name, **choices)
            trackers[run] = stack.enter_context(tracking)
            return trackers[run]

        diverged_steps = {run: step for run in runs if (step := group.get_diverged_step(run)) is not None}
        for run in runs:
            if run.is_finished:
                if run.split and not run.directory.has_intact_held_out_split():
                    run.directory.write_held_out_split(run.split)
                start_tracker(run)
        if needs_training:
            try:
                diverged_steps |= train_into_directories(group, list(filter(group.needs_training, runs)), start_tracker)
            except KeyboardInterrupt:
                resume_command = RunDirectory(output_directory).resume_command
                raise KeyboardInterrupt(f"stopped; continue with: {resume_command}") from None
        else:
            log_message(f"{output_directory} has finished training")
        for run in diverged_steps.keys() & trackers.keys():
            trackers[run].close(failed=True)
        distributed.wait_for_all_ranks()  # the other ranks of a sharded run read what rank 0 has written
        reports = {run: {"diverged_step": step} for run, step in diverged_steps.items()}
        reports |= _report_finished_runs([run for run in runs if run not in diverged_steps], trackers, show)
    return _gather_reports(group, reports)


def _report_finished_runs(
    runs: Sequence[PlannedRun], trackers: dict[PlannedRun, Tracker], show: bool
) -> dict[PlannedRun, dict[str, Any]]:
    if not runs:
        return {}
    for run in runs:
        run.directory.remove_checkpoint()

    from sae.run_report import FinishedRun, report_saved_runs

    finished_runs = [FinishedRun(run.directory, run.plan, run.stream, trackers[run]) for run in runs]
    reports = {}
    for run, figures in zip(runs, report_saved_runs(finished_runs, show), strict=True):
        if run.config.artifact:
            trackers[run].log_directory()
        log_entries = run.directory.read_metrics_log() or [{}]
        reports[run] = figures | _summarize_training(run, log_entries[-1])
    return reports


def _gather_reports(group: RunGroup, local_reports: dict[PlannedRun, dict[str, Any]]) -> list[dict[str, Any]]:
    """The reports of all ranks in the group's order, each headed by the path of its `run`."""
    paths = {run: str(Path(str(run.config.out)).expanduser()) for run in group.runs}
    reports = {paths[run]: report for run, report in local_reports.items()}
    if not group.is_sharded:
        for rank_reports in distributed.all_gather_objects(reports):
            for path in sorted(rank_reports.keys() - reports.keys()):
                for problem in rank_reports[path].get("problems", []):  # only rank 0 prints
                    log_message(f"{Path(path).name}: {problem}")
            reports = reports | rank_reports
    return [{"run": path} | reports[path] for path in paths.values()]


def _complete_unsaved_run(group: RunGroup) -> tuple[SAE, dict[str, Any]]:
    from sae.run_report import report_unsaved_run

    (run,) = group.runs
    sae, last_log_entry = train_in_memory(group)
    split = complete_split(run)
    assert split is not None
    return sae, report_unsaved_run(sae, run.plan, run.stream, split) | _summarize_training(run, last_log_entry)


def _summarize_training(run: PlannedRun, last_log_entry: dict[str, Any]) -> dict[str, Any]:
    last_step = {name: last_log_entry[name] for name in LAST_STEP_KEYS if name in last_log_entry}
    return {"training_tokens": run.plan.step_count * run.plan.batch_size} | last_step
