"""`train_suite`: the runs of several layers, sites or L0s, from one pass of the model."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae import distributed, files
from sae.errors import InputError
from sae.harvest.hook_point_lists import expand_hook_points
from sae.harvest.store import Store, find_stores
from sae.models.hook_points import HookPoint
from sae.pipeline import complete_runs
from sae.progress import log_message
from sae.run_config import SOURCE_SETTINGS, RunConfig, find_list_settings, validate_settings
from sae.run_planning import plan_runs, select_recorded_settings
from sae.run_resources import require_resources
from sae.runs.suite_directory import SUITE_FILE, SuiteRecord, read_suite_record, write_suite_record
from sae.side_effects import use_default_tensor_settings
from sae.training_source import MISSING_SOURCE_MESSAGE

if TYPE_CHECKING:
    from sae.suite import Suite

L0_SEPARATOR = "-l0-"  # in the name of a run


def train_suite(activations: str | Path | None = None, out: str | Path | None = None, **settings: Any) -> "Suite":
    """Train one dictionary for each combination of layer, site and L0, from one pass of the model.

    Args:
        activations: A directory of stores, as `sae harvest` writes for several hook points, or one store.
            Default: computed from the settings `model`, `layer` and `data`.
        out: The suite's directory, new or empty; it is required. Each run is a subdirectory such as `resid-5`, or
            `resid-5-l0-16` if there are several L0s.
        **settings: As for `train`, but `layer`, `site` and `l0` may be lists, and `layer` may be "all".

    Returns:
        The runs, each evaluated and indexed.

    Raises:
        InputError: A setting or the data is invalid, `out` holds other files, or the suite does not fit in memory or
            on disk. Also if a dictionary diverged; the others have then finished, and `Suite.load(out)` opens them.
    """
    settings = validate_settings(({"activations": activations, "out": out} | settings).items(), "the call")
    reports = train_suite_and_report(settings)
    require_no_divergence(reports)

    from sae.suite import Suite

    runs = {Path(report["run"]).name: report["run"] for report in reports}
    return Suite.load(runs, device=settings.get("device"), precision=settings.get("precision", "auto"))


@use_default_tensor_settings()
def train_suite_and_report(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """One report per run for the validated `settings`, as `complete_runs` gives them."""
    if not settings.get("out"):
        raise InputError("out is required: the directory for the suite")
    directory = Path(settings["out"]).expanduser().absolute()
    resume = settings.get("resume", False)
    with distributed.join_process_group(settings.get("device")), ExitStack() as stack:
        previous_record = read_suite_record(directory, resume)
        if previous_record:
            suite_settings = validate_settings(previous_record.settings.items(), SUITE_FILE) | settings
        elif resume and not SOURCE_SETTINGS & settings.keys():
            raise InputError(f"{settings['out']} holds no suite to resume")
        else:
            suite_settings = settings
        settings_by_name = _expand_settings(suite_settings, previous_record)
        record = SuiteRecord(select_recorded_settings(suite_settings), list(settings_by_name))
        if previous_record and set(record.runs) != set(previous_record.runs):
            started_names = ", ".join(map(str, previous_record.runs))
            raise InputError(f"the suite was started with the runs {started_names}, not {', '.join(record.runs)}")
        group = plan_runs(list(settings_by_name.values()))
        require_resources(group)

        distributed.wait_for_all_ranks()  # every rank has read the record before rank 0 changes it
        if distributed.get_rank() == 0:
            stack.enter_context(files.lock_directory(directory))
            if read_suite_record(directory, resume) != previous_record:
                raise InputError(f"another command has just written {directory}")
            if record != previous_record:
                write_suite_record(directory, record)
        return complete_runs(group, settings, directory, show=False, suite_name=directory.resolve().name)


def require_no_divergence(reports: list[dict[str, Any]]) -> None:
    """Raise an `InputError` that names the runs that diverged, if any did."""
    diverged = [report for report in reports if "diverged_step" in report]
    if diverged:
        names = ", ".join(f"{Path(report['run']).name} (by step {report['diverged_step']:,})" for report in diverged)
        raise InputError(
            f"{len(diverged)} of {len(reports)} runs diverged: {names}; "
            "train them again with a lower --learning-rate and another --out"
        )


def _expand_settings(settings: dict[str, Any], record: SuiteRecord | None) -> dict[str, dict[str, Any]]:
    """The settings of each run, by its name. `record` is that of a resumed suite."""
    sources = _expand_stores(settings, record) if "activations" in settings else _expand_model_sources(settings)
    l0 = settings.get("l0", RunConfig.l0)
    l0_values = l0 if isinstance(l0, list) else [l0]
    if len(l0_values) > 1 and "l1" in settings:
        raise InputError("--l1 fixes the penalty, so several values of --l0 would give the same dictionary")
    settings_by_name = {}
    for source_name, source_settings in sources.items():
        for l0 in l0_values:
            name = source_name if len(l0_values) == 1 else source_name + L0_SEPARATOR + str(l0).removesuffix(".0")
            run_settings = settings | source_settings | {"out": str(Path(settings["out"]) / name)}
            if "l0" in settings:  # otherwise a resumed run keeps the default that it recorded
                run_settings["l0"] = l0
            settings_by_name[name] = run_settings
    return settings_by_name


def _expand_model_sources(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if not {"model", "layer", "data"} <= settings.keys():
        raise InputError(MISSING_SOURCE_MESSAGE)
    hook_points = expand_hook_points(settings["layer"], settings.get("site", RunConfig.site), settings["model"])
    return {hook_point.name: {"layer": hook_point.layer, "site": hook_point.site} for hook_point in hook_points}


def _expand_stores(settings: dict[str, Any], record: SuiteRecord | None) -> dict[str, dict[str, Any]]:
    for name in find_list_settings(settings):
        if name != "l0":
            raise InputError(f"--{name} applies to training from a model, not with --activations")
    source = settings["activations"]
    if not isinstance(source, str | Path) or Path(source).expanduser().is_file():
        raise InputError("a suite needs the path of a store or of a directory of stores; an array names no model")
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"no such file or directory: {path}")
    store_paths = find_stores(path)
    if not store_paths:
        return {HookPoint.from_origin(Store.open(path).origin).name: {"activations": str(path)}}
    if record:
        store_paths = _omit_added_stores(store_paths, record.runs)
    model_names = sorted({Store.open(store_path).origin.model for store_path in store_paths})
    if len(model_names) > 1:
        raise InputError(f"a suite has one model, but the stores in {path} are of {' and '.join(model_names)}")
    return {store_path.name: {"activations": str(store_path)} for store_path in store_paths}


def _omit_added_stores(store_paths: list[Path], run_names: list[str]) -> list[Path]:
    """The stores that `run_names` are named after. If there is none, all of them, which the resume then refuses."""
    source_names = {*run_names, *(name.rpartition(L0_SEPARATOR)[0] for name in run_names)}
    started_paths = [path for path in store_paths if path.name in source_names]
    if not started_paths:
        return store_paths
    if added_names := [path.name for path in store_paths if path not in started_paths]:
        log_message(f"the suite was started without the stores {', '.join(added_names)}, so they are not trained on")
    return started_paths
