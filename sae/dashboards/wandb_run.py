"""Starting a directory's wandb run: its id, its mode, and what wandb may collect."""

import os
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sae.dashboards.privacy import describe_location, is_same_location, select_public_settings, write_run_record
from sae.errors import InputError
from sae.escaping import escape_control_characters
from sae.files import read_json, require_version
from sae.progress import log_message

CONNECT_TIMEOUT_SECONDS = 15.0  # after which the run is logged offline
RUN_ID_FILE = "wandb/run.json"
RUN_ID_VERSION = 1

# wandb records only what is logged explicitly: no console output, command line, code, packages or system information.
_WANDB_SETTINGS = {
    "silent": True,
    "console": "off",
    "symlink": False,
    "host": "",
    **dict.fromkeys(["program", "program_abspath", "program_relpath"], "sparsescope"),
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
_INIT_LOCK = threading.Lock()


class StartedRun(NamedTuple):
    wandb: Any
    run: Any
    is_online: bool
    allows_text: bool
    is_disabled: bool = False


def start_run(directory: Path, config: Mapping[str, Any], upload_text: bool, group: str | None) -> StartedRun:
    with _INIT_LOCK, _isolate_environment():
        import wandb

        user_settings = wandb.setup().settings
        mode = user_settings.mode
        # While the user has a run open, `login` is uninformative. Ours is online only if that run is too.
        if wandb.run is not None and mode == "online":
            mode = wandb.run.settings.mode
        if mode == "disabled":
            run = wandb.init(mode=mode, reinit="create_new")
            return StartedRun(wandb, run, is_online=False, allows_text=True, is_disabled=True)

        def init_run(mode: Literal["online", "offline"], run_id: str, allows_text: bool) -> StartedRun:
            timeout_settings = {"init_timeout": CONNECT_TIMEOUT_SECONDS} if mode == "online" else {}
            with _ignore_agent_run_id(user_settings) as agent_settings:
                run = wandb.init(
                    mode=mode,
                    id=run_id,
                    resume="allow",  # offline too, so that a sync appends each command's history
                    reinit="create_new",
                    dir=str(directory),
                    project=user_settings.project or "sparsescope",
                    name=user_settings.run_name or directory.resolve().name,
                    group=user_settings.run_group or group,
                    config=dict(config) if allows_text else select_public_settings(config),
                    settings=_WANDB_SETTINGS | agent_settings | timeout_settings,
                )
            return StartedRun(wandb, run, mode == "online", allows_text)

        run_id = _read_or_create_run_id(directory)
        try:
            if mode == "online" and (wandb.run is not None or wandb.login(prompt=False, verify=False)):
                started = init_run("online", run_id, upload_text)
                log_message(f"wandb: {started.run.url}")
                return started
        except Exception as error:
            log_wandb_error("cannot log to wandb online, so this run is logged offline", error)
            # The failed attempt still holds the directory's id. This log is meant to be synced, so it is filtered too.
            return init_run("offline", _generate_run_id(), upload_text)
        return init_run("offline", run_id, allows_text=True)


@contextmanager
def _isolate_environment() -> Iterator[None]:
    """Disable wandb's error reports while it starts, and remove the variables that were added meanwhile."""
    absent_names = {"WANDB_ERROR_REPORTING", "WANDB_SERVICE"} - os.environ.keys()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        yield
    finally:
        for name in absent_names:
            os.environ.pop(name, None)


@contextmanager
def _ignore_agent_run_id(user_settings: Any) -> Iterator[dict[str, Any]]:
    """Under a sweep agent, wandb replaces every id by the agent's. Yields the settings that join the sweep instead."""
    sweep_id = user_settings.sweep_id
    user_settings.sweep_id = None
    try:
        yield {"sweep_id": sweep_id} if sweep_id else {}
    finally:
        user_settings.sweep_id = sweep_id


def _read_or_create_run_id(directory: Path) -> str:
    """A copied directory, and one whose record is damaged, gets a new id."""
    path = directory / RUN_ID_FILE
    directory.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {"version": RUN_ID_VERSION}
    with suppress(FileNotFoundError, InputError):
        record = read_json(path)
    require_version(path, record.get("version"), RUN_ID_VERSION)
    is_copy = "location" in record and not is_same_location(record["location"], directory)
    run_id = str(record["id"]) if "id" in record and not is_copy else _generate_run_id()
    current_record = {"version": RUN_ID_VERSION, "id": run_id, "location": describe_location(directory)}
    if current_record != record:
        write_run_record(directory, RUN_ID_FILE, current_record)
    return run_id


def _generate_run_id() -> str:
    return secrets.token_hex(6)


def log_wandb_error(message: str, error: Exception) -> None:
    """Print `message` and the first line of `error`, with the API key redacted."""
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    if api_key := os.environ.get("WANDB_API_KEY"):
        cause = cause.replace(api_key, "...")
    log_message(f"{message}: {escape_control_characters(cause)}")
