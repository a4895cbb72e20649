"""Evaluation and indexing of runs: which data they read, and whether a result replaces a run's own."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from sae.analysis.features.index import FeatureIndex, IndexContents
from sae.analysis.features.indexing import INDEX_BYTES_PER_LATENT, IndexRequest, build_indexes
from sae.analysis.metrics import evaluate_dictionaries, find_quality_problems, measure
from sae.analysis.token_sampling import group_indexes
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.files import require_disk_space
from sae.fingerprint import compute_fast_fingerprint
from sae.harvest.manifest import MANIFEST_FILE, read_manifest
from sae.harvest.sequence_packing import pack_sequences
from sae.harvest.store import Store, find_stores
from sae.harvest.stream import Stream, open_activations
from sae.harvest.version_1 import matches_corpus
from sae.model_loader import has_recorded_weights
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import log_message
from sae.runs.directory import RunDirectory
from sae.runs.evaluation import EvaluationRecord
from sae.runs.held_out_file import HeldOutSplit
from sae.text.corpus import Corpus
from sae.text.source import TextInput, TextSource

DEFAULT_EVALUATION_TOKENS = 100_000
ARRAY_SUFFIXES = (".npy", ".safetensors")


class EvaluationResult(dict[str, Any]):
    """The metrics of one evaluation by name, and `held_out`: whether the data is what the run excluded from training.

    Attributes:
        worst_sequences: The `text`, `delta_ce`, `tokens` and `document_id` of the sequences that add the most loss,
            worst first. Empty without cross-entropy figures.
    """

    worst_sequences: Sequence[dict[str, Any]] = ()

    @classmethod
    def from_record(cls, record: EvaluationRecord) -> "EvaluationResult":
        result = cls(record.metrics, held_out=record.held_out)
        result.worst_sequences = record.worst_sequences
        return result


@dataclass(frozen=True)
class StoredActivations:
    """A store or an array file to evaluate on, without a language model."""

    stream: Stream
    name: str


EvaluationData = TextInput | HeldOutSplit | StoredActivations


@dataclass(frozen=True, eq=False)
class EvaluationRequest:
    """One dictionary to evaluate. Without a `model`, only stored rows are measured."""

    model: LanguageModel | None
    sae: SAE
    data: EvaluationData
    token_count: int | None = None
    """By default 100,000, or for a split the count of the run's own evaluation."""


def select_evaluation_data(
    directories: Sequence[RunDirectory], saes: Sequence[SAE], data: TextInput | Store | None
) -> list[EvaluationData]:
    """Each run's held-out split if `data` is None or has the content of the source that was split; else `data`."""
    matches_text = cache(partial(_matches_training_text, data))  # hashes all of the text

    def select_data(directory: RunDirectory, sae: SAE) -> EvaluationData:
        split = directory.read_held_out_split()
        if data is None:
            if split is None:
                raise _create_missing_split_error(directory)
            return split
        if path := _find_activations_path(select_run_data(data, sae)):
            is_training_data = split is not None and _matches_training_activations(path, directory)
            return split if split and is_training_data else StoredActivations(open_activations(path), str(path))
        assert not isinstance(data, Store)
        return split if split and matches_text(split.corpus_fingerprint) else data

    selections = list(map(select_data, directories, saes))
    if data is not None:
        for name in dict.fromkeys(item.source_name for item in selections if isinstance(item, HeldOutSplit)):
            log_message(f"the run was trained on this data ({name}), so only its held-out part is evaluated")
    return selections


def _create_missing_split_error(directory: RunDirectory) -> InputError:
    record = directory.read_optional_record()
    if record is not None and record.held_out:
        return InputError(
            f"{directory.path} has no held_out.safetensors; rebuild it with `{directory.resume_command}`, "
            "or give --data"
        )
    cause = "it has no train.json" if record is None else "an earlier release started it"
    return InputError(f"{directory.path} has no held-out data, since {cause}; give --data")


def _find_activations_path(data: TextInput | Store) -> Path | None:
    """The store or the array file that `data` is or names, or None if it is text."""
    if isinstance(data, Store):
        return data.path
    name = data.data if isinstance(data, TextSource) else data
    if not isinstance(name, str | Path):
        return None
    path = Path(name).expanduser()
    return path if path.suffix.lower() in ARRAY_SUFFIXES or (path / MANIFEST_FILE).is_file() else None


def select_run_data(data: TextInput | Store, sae: SAE) -> TextInput | Store:
    """`data`, or if it names a directory of stores, the one of the dictionary's hook point."""
    name = data.data if isinstance(data, TextSource) else data
    store_paths = find_stores(name) if isinstance(name, str | Path) else []
    if not store_paths:
        return data
    hook_point = HookPoint.from_origin(sae.origin)
    matches = [path for path in store_paths if HookPoint.from_origin(read_manifest(path).origin) == hook_point]
    if not matches:
        raise InputError(f"{name} has no store of {hook_point.name}")
    if len(matches) > 1:
        raise InputError(f"{name} has {len(matches)} stores of {hook_point.name}; name one, such as {matches[0]}")
    return Store.open(matches[0])


def _matches_training_activations(path: Path, directory: RunDirectory) -> bool:
    record = directory.read_optional_record()
    if record is None:
        return False
    store_extent = record.extent if isinstance(record.extent, dict) and "rows" in record.extent else None
    try:
        return open_activations(path, store_extent).matches_fingerprint(record.source)
    except InputError:  # a store with other rows; a damaged one is reported when it is opened whole
        return False


def _matches_training_text(data: TextInput | Store | None, corpus_fingerprint: str | None) -> bool:
    assert data is not None and not isinstance(data, Store)
    name = data.data if isinstance(data, TextSource) else data
    if corpus_fingerprint is None or not isinstance(name, Path | Collection):  # an iterator is read only once
        return False
    return matches_corpus(Corpus(data, "validation"), corpus_fingerprint)


def _measure_activations(sae: SAE, activations: StoredActivations, token_count: int) -> EvaluationRecord:
    require_positive(tokens=token_count)
    stream = activations.stream
    if stream.origin and sae.origin and HookPoint.from_origin(stream.origin) != HookPoint.from_origin(sae.origin):
        raise InputError(
            f"{activations.name} holds activations of layer {stream.origin.layer}, {stream.origin.site}, "
            f"but the dictionary expects layer {sae.origin.layer}, {sae.origin.site}"
        )
    assert stream.rows is not None
    rows = next(stream.batches(min(token_count, stream.rows)))
    return EvaluationRecord(measure(sae, rows), data=activations.name)


def compute_evaluations(requests: Sequence[EvaluationRequest]) -> list[EvaluationRecord]:
    """One record per request. Requests of one model for the same tokens share their passes."""
    records: dict[int, EvaluationRecord] = {}
    keys = [(request.model, _identify_data(request), _get_token_count(request)) for request in requests]
    for indexes in group_indexes(keys):
        records.update(zip(indexes, _evaluate_on_same_data([requests[index] for index in indexes]), strict=True))
    return [records[index] for index in range(len(requests))]


def _get_token_count(request: EvaluationRequest) -> int:
    if request.token_count is not None:
        return request.token_count
    if request.model is not None and isinstance(request.data, HeldOutSplit):
        return request.data.evaluation_tokens
    return DEFAULT_EVALUATION_TOKENS


def _identify_data(request: EvaluationRequest) -> int | str:
    """Each run has its own copy of a split, so the sequences that a model will read are compared by content."""
    data = request.data
    if request.model is not None and isinstance(data, HeldOutSplit) and data.data.sequences:
        return compute_fast_fingerprint(pack_sequences(data.data.sequences).values())
    return id(data)


def _evaluate_on_same_data(requests: list[EvaluationRequest]) -> list[EvaluationRecord]:
    model = requests[0].model
    data = requests[0].data
    token_count = _get_token_count(requests[0])
    saes = [request.sae for request in requests]
    if isinstance(data, StoredActivations):
        return [_measure_activations(sae, data, token_count) for sae in saes]
    evaluations = evaluate_dictionaries(model, saes, data.data if isinstance(data, HeldOutSplit) else data, token_count)
    return [
        EvaluationRecord(
            evaluation.metrics,
            data=request.data.source_name if isinstance(request.data, HeldOutSplit) else evaluation.data_name,
            held_out=isinstance(data, HeldOutSplit),
            precision=evaluation.precision,
            model=None if model is None else model.name,
            worst_sequences=evaluation.worst_sequences,
        )
        for request, evaluation in zip(requests, evaluations, strict=True)
    ]


def evaluate_runs(
    directories: Sequence[RunDirectory], requests: Sequence[EvaluationRequest], overwrite: bool
) -> list[EvaluationResult]:
    """Evaluate one request per run, and store each result that describes the run's dictionary and unsteered model."""
    models = dict.fromkeys(request.model for request in requests if request.model is not None)
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.lock)
        records = compute_evaluations(requests)
        steered_models = [model for model in models if model.has_interventions]
    for directory, request, record in zip(directories, requests, records, strict=True):
        if request.model is not None and not overwrite and not has_recorded_weights(request.model, request.sae.origin):
            log_message(
                "eval.json was not written, since the model is not the run's own; to write it, pass --overwrite"
            )
        elif request.model not in steered_models:
            directory.write_evaluation(record, request.sae, overwrite)
    return [EvaluationResult.from_record(record) for record in records]


def report_quality_problems(metrics: dict[str, Any], sae: SAE, run_name: str | None = None) -> list[str]:
    """Print and return one line for each reason not to rely on `sae` or on its `metrics`. A suite gives `run_name`."""
    settings = sae.metadata.get("training", {})
    target_l0 = settings.get("l0") if settings.get("l1") is None else None  # a fixed coefficient has no target
    problems = find_quality_problems(metrics, target_l0)
    for problem in problems:
        log_message(f"warning: {run_name}: {problem}" if run_name else f"warning: {problem}")
    return problems


def index_runs(
    directories: Sequence[RunDirectory], model: LanguageModel, requests: Sequence[IndexRequest], overwrite: bool
) -> None:
    """Build each run's index, unless it has a better one. The caller holds the locks of the runs and of the model."""

    def report_kept_index(directory: RunDirectory, token_count: int, cause: str = "") -> None:
        subject = directory.path.name if len(directories) > 1 else "the run"
        log_message(f"{cause}{subject} keeps its index of {token_count:,} tokens; to replace it, pass --overwrite")

    pending: list[tuple[RunDirectory, IndexRequest, int]] = []  # each with the token count of its existing index
    for directory, request in zip(directories, requests, strict=True):
        require_positive(tokens=request.token_count)
        _require_stored_dictionary(directory, request.sae)
        kept_count, is_protected = (0, False) if overwrite else _assess_existing_index(directory, model, request.sae)
        if is_protected:
            report_kept_index(directory, kept_count, "the model is not the run's own, so ")
        elif request.token_count is not None and request.token_count < kept_count:
            report_kept_index(directory, kept_count)
        else:
            pending.append((directory, request, kept_count))
    if not pending:
        return

    def write_index(pending_index: int, contents: IndexContents) -> None:
        directory, request, kept_count = pending[pending_index]
        if contents.token_count < kept_count:
            report_kept_index(directory, kept_count)
            return
        _require_stored_dictionary(directory, request.sae)  # `SAE.save` takes no lock
        directory.write_index(contents, request.sae)

    pending_requests = [request for _, request, _ in pending]
    latent_count = sum(request.sae.width for request in pending_requests)
    require_disk_space(pending[0][0].path, latent_count * INDEX_BYTES_PER_LATENT)
    build_indexes(model, pending_requests, write_index)


def _require_stored_dictionary(directory: RunDirectory, sae: SAE) -> None:
    if not directory.holds_dictionary(sae):
        raise InputError(
            f"the loaded dictionary is no longer the one in {directory.path}; save it, or load the run again"
        )


def _assess_existing_index(directory: RunDirectory, model: LanguageModel, sae: SAE) -> tuple[int, bool]:
    """The token count that a new index must reach, and whether no index of `model` may replace the existing one."""
    try:
        index = FeatureIndex.open(directory.path)
    except InputError:  # absent, stale or damaged
        return 0, False
    indexed_fingerprint = index.origin.get("model_fingerprint")
    is_identified = sae.origin is not None and sae.origin.model_fingerprint is not None
    if not is_identified or (indexed_fingerprint and model.matches_fingerprint(indexed_fingerprint)):
        return index.token_count, False
    if not has_recorded_weights(model, sae.origin):
        return index.token_count, True
    return 0 if indexed_fingerprint else index.token_count, False  # another model's index gives way to the run's own
