"""What follows training: the held-out evaluation, a first index, and their dashboards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sae.analysis.features.index import FeatureIndex
from sae.dashboards.publish import log_evaluation, publish
from sae.dashboards.terminal import print_sample_features
from sae.dashboards.tracking import Tracker
from sae.devices import select_device
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.harvest.live import LiveStream
from sae.harvest.store import Store
from sae.harvest.stream import Stream
from sae.model_loader import ModelLoader
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import log_message
from sae.run_analysis import EvaluationRequest, compute_evaluations, report_quality_problems
from sae.runs.directory import RunDirectory
from sae.runs.evaluation import EvaluationRecord
from sae.runs.held_out_file import HeldOutSplit
from sae.scope import Scope, index_scopes
from sae.text.source import TextInput
from sae.training.config import TrainingPlan


@dataclass(frozen=True)
class FinishedRun:
    """A run whose directory holds its final dictionary."""

    directory: RunDirectory
    plan: TrainingPlan
    stream: Stream
    tracker: Tracker


def report_unsaved_run(sae: SAE, plan: TrainingPlan, stream: Stream, split: HeldOutSplit) -> dict[str, Any]:
    """The held-out figures of a run without a directory. No model is loaded for a store."""
    model = stream.model if isinstance(stream, LiveStream) else None
    device = sae.device
    [record] = compute_evaluations([EvaluationRequest(model, sae.to(select_device(plan.config.device)), split)])
    sae.to(device)
    return _summarize_evaluation(record, sae)


def report_saved_runs(runs: Sequence[FinishedRun], show: bool) -> list[dict[str, Any]]:
    """Evaluate and index finished runs of one model, unless they have been. Runs of one stream group share passes.

    Returns each run's held-out figures, and its `page` if any. With `show`, a sample of its features is printed.
    """
    if not runs:
        return []
    scopes = _open_scopes(runs)
    models = _load_models_if_available(scopes)
    records = _evaluate_runs(runs, scopes, models)
    _build_first_indexes([(run, scope) for run, scope, model in zip(runs, scopes, models, strict=True) if model])

    reports = []
    for run, scope, model, record in zip(runs, scopes, models, records, strict=True):
        page = {}
        if model is None:
            log_evaluation(record.metrics | {"held_out": record.held_out}, run.tracker)
        elif run.directory.is_writer:
            page["page"] = str(publish(scope, run.tracker))
            if show:
                print_sample_features(scope.features)
        reports.append(_summarize_evaluation(record, scope.sae, scope.run.name if len(runs) > 1 else None) | page)
    return reports


def _open_scopes(runs: Sequence[FinishedRun]) -> list[Scope]:
    stream = runs[0].stream
    config = runs[0].plan.config
    live_model = stream.model if isinstance(stream, LiveStream) else None
    model_loader = ModelLoader(live_model, live_model.device if live_model else config.device, config.precision, None)
    scopes = [Scope(run.directory.path, model_loader) for run in runs]
    model_loader.hook_points = [HookPoint.from_origin(scope.sae.origin) for scope in scopes if scope.sae.origin]
    return scopes


def _load_models_if_available(scopes: list[Scope]) -> list[LanguageModel | None]:
    """The shared model, for each scope. A failed load is not repeated, since each attempt may wait for a timeout."""
    try:
        return [None if scope.sae.origin is None else scope.language_model for scope in scopes]
    except InputError as error:
        subject = "the run" if len(scopes) == 1 else "the suite"
        log_message(f"{subject} has no cross-entropy figures and no index, since its model is unavailable: {error}")
        return [None] * len(scopes)


def _evaluate_runs(
    runs: Sequence[FinishedRun], scopes: list[Scope], models: list[LanguageModel | None]
) -> list[EvaluationRecord]:
    """Each run's stored evaluation, which may have read more tokens than a new one would; or else a new one."""
    splits = [run.directory.read_held_out_split() for run in runs]  # None for a run that version 1 started
    stored = [run.directory.read_evaluations() for run in runs]
    records: dict[int, EvaluationRecord] = {}
    requests: dict[int, EvaluationRequest] = {}
    for index, (run, model, split) in enumerate(zip(runs, models, splits, strict=True)):
        record = stored[index].held_out if split else stored[index].main
        # A version-1 evaluation has only `explained_variance_all`.
        expected_metrics = {"explained_variance", *(["delta_ce"] if model is not None and model.is_causal else [])}
        if record is not None and expected_metrics <= record.metrics.keys():
            records[index] = record
            continue
        data = split or HeldOutSplit.create(run.stream.hold_out_rows(), "a sample of the training data", None, run.plan)
        requests[index] = EvaluationRequest(model, scopes[index].sae, data)

    for index, record in zip(requests, compute_evaluations(list(requests.values())), strict=True):
        records[index] = record if splits[index] else replace(record, held_out=False)
        if stored[index].add_record(records[index], overwrite=False) != stored[index]:
            runs[index].directory.write_evaluation(records[index], scopes[index].sae)
    if any(split is None for split in splits):
        log_message("an earlier release started this run, so its figures are not known to be of held-out data")
    return [records[index] for index in range(len(runs))]


def _build_first_indexes(runs: list[tuple[FinishedRun, Scope]]) -> None:
    """Index in about a tenth of the training time, except for a run that has an index of its current weights."""
    scopes = []
    sources: list[TextInput | Store] = []
    token_counts = []
    for run, scope in runs:
        if _has_current_index(scope):
            continue
        scopes.append(scope)
        token_count = min(max(run.plan.step_count * run.plan.batch_size // 8, 10_000), 1_000_000)
        if isinstance(run.stream, LiveStream):
            sources.append(run.stream.corpus.documents)
            token_counts.append(token_count)
        else:
            assert run.stream.store is not None
            sources.append(run.stream.store)
            token_counts.append(min(token_count, run.stream.store.rows))
    if scopes:
        index_scopes(scopes, sources, token_counts, overwrite=False)


def _has_current_index(scope: Scope) -> bool:
    try:
        FeatureIndex.open(scope.run)
    except InputError:
        return False
    return True


def _summarize_evaluation(record: EvaluationRecord, sae: SAE, run_name: str | None = None) -> dict[str, Any]:
    problems = report_quality_problems(record.metrics, sae, run_name)
    return record.metrics | {"held_out": record.held_out, "problems": problems}
