"""Logging to wandb from a worker thread, so that a wandb error or hang never fails a command."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from sae.dashboards.privacy import TrackingChoices, resolve_choices, write_public_dictionary
from sae.dashboards.wandb_run import log_wandb_error, start_run
from sae.escaping import escape_control_characters
from sae.progress import log_message

TIMEOUT_SECONDS = 60.0  # without progress, counted once the command's own work is done
FAILURE_TIMEOUT_SECONDS = 5.0  # replaces TIMEOUT_SECONDS after an error or Ctrl-C
MIN_UPLOAD_BYTES_PER_SECOND = 200_000  # each upload extends the timeout by its duration at this rate
MAX_TABLE_ROWS = 10_000  # wandb silently truncates a longer table
FORMULA_PREFIXES = ("=", "+", "-", "@")

T = TypeVar("T")
Job = Callable[[Any, Any], object]
"""Takes the `wandb` module and the wandb run."""


class Tracker:
    """The wandb run of one directory, as `tracked` yields it. Logging methods queue their work and return immediately.

    Attributes:
        directory: The directory that the wandb run belongs to.
        enabled: Whether anything is logged. It is False on ranks other than 0, and after wandb fails to start.
        allows_text: Whether private columns and pages are sent. It is known only on the worker thread: in a job, or
            in a generator of rows.
    """

    def __init__(
        self, directory: Path, choices: TrackingChoices, config: Mapping[str, Any] | None, group: str | None = None
    ):
        self.directory = directory.absolute()  # wandb writes from a process with its own working directory
        self.enabled = choices.enabled and _is_logging_rank()
        self._group = group
        self._upload_text = choices.upload_text
        # The worker thread sets these two, and only jobs read them.
        self._is_online = False
        self.allows_text = False
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._defined_metrics = {"step"}
        self._timeout_seconds = TIMEOUT_SECONDS
        self._last_progress_time = time.monotonic()
        self._exit_code = 0
        self._thread = Thread(target=self._run_jobs, args=[dict(config or {})], name="wandb", daemon=True)
        if self.enabled:
            self._thread.start()

    def submit_job(self, job: Job) -> None:
        """Queue a function for the worker thread.

        Args:
            job: Called as `job(wandb, run)`. Create wandb objects inside it, where their errors are caught.
        """
        if self.enabled:
            self._jobs.put(job)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Log one row of metrics.

        Args:
            values: The metrics, by name.
            step: The x coordinate of their curves; it may decrease, as after a resume. Defaults to None.
        """
        # wandb drops a row whose built-in step is not the latest, so `step` is logged as an ordinary column.
        row = dict(values) if step is None else {**values, "step": step}

        def log_row(wandb: Any, run: Any) -> None:
            if step is not None:
                for name in row.keys() - self._defined_metrics:
                    run.define_metric(name, step_metric="step")
                self._defined_metrics.update(row)
            run.log(row)

        self.submit_job(log_row)

    def log_table(
        self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], private: bool | Collection[str] = True
    ) -> None:
        """Log a table.

        Args:
            name: The table's name. Rows past wandb's limit of 10,000 continue in `name_2`, `name_3` and so on.
            columns: The column names.
            rows: One sequence of cells per row. The worker thread iterates over it.
            private: The columns that go online only with `upload_text`; True (the default) for all, False for none.
        """
        private_columns = (columns if private else ()) if isinstance(private, bool) else private

        def log_table_parts(wandb: Any, run: Any) -> None:
            indexes = [i for i, column in enumerate(columns) if self.allows_text or column not in private_columns]
            if not indexes:
                return
            data = [[_escape_cell(row[i]) for i in indexes] for row in self._track_progress(rows)]
            starts = range(0, max(len(data), 1), MAX_TABLE_ROWS)
            for part_number, start in enumerate(self._track_progress(starts), start=1):
                key = name if part_number == 1 else f"{name}_{part_number}"
                table = wandb.Table(columns=[columns[i] for i in indexes], data=data[start : start + MAX_TABLE_ROWS])
                # An unbound table is also staged as an artifact in the user's data directory, whose path is uploaded.
                if not (self._is_online and self.allows_text):
                    table.bind_to_run(run, key, run.step)
                run.log({key: table})

        self.submit_job(log_table_parts)

    def log_pages(self, name: str, pages: Iterable[str]) -> None:
        """Log a list of HTML documents. They go online only with `upload_text`.

        Args:
            name: The list's name.
            pages: The documents, with all text already escaped. The worker thread iterates over it.
        """

        def log_documents(wandb: Any, run: Any) -> None:
            if not self.allows_text:
                return
            documents = []
            for page in self._track_progress(pages):
                self._extend_timeout(len(page))
                documents.append(wandb.Html(page, inject=False, data_is_not_path=True))
            run.log({name: documents})

        self.submit_job(log_documents)

    def log_image(self, name: str, path: str | Path) -> None:
        """Log an image.

        Args:
            name: The image's name.
            path: The image file.
        """
        self.submit_job(lambda wandb, run: run.log({name: wandb.Image(str(path))}))

    def log_directory(self) -> None:
        """Log the run directory as an artifact. Online without `upload_text`, that is the dictionary alone."""

        def log_artifact(wandb: Any, run: Any) -> None:
            # This snapshot replaces wandb's own, which would go to the user's data directory.
            # Its path is uploaded, so online it is in a temporary directory.
            snapshot = (Path(tempfile.mkdtemp()) if self._is_online else Path(run.dir).parent) / "artifact"
            if self.allows_text:
                shutil.copytree(self.directory, snapshot, ignore=shutil.ignore_patterns(".*", "wandb"))
            else:
                write_public_dictionary(self.directory, snapshot)
            artifact = wandb.Artifact(f"run-{run.id}", type="model")
            for path in sorted(path for path in snapshot.rglob("*") if path.is_file()):
                self._extend_timeout(path.stat().st_size)
                artifact.add_file(str(path), path.relative_to(snapshot).as_posix(), skip_cache=True, policy="immutable")
            run.log_artifact(artifact)
            if self._is_online:
                artifact.wait()
                shutil.rmtree(snapshot.parent)

        self.submit_job(log_artifact)

    def close(self, failed: bool = False) -> None:
        """Finish the wandb run, and wait for the queued jobs until they time out. `tracked` calls this.

        Args:
            failed: Whether to mark the run as failed, which also shortens the timeout. Defaults to False.
        """
        if not self._thread.is_alive():
            return
        if failed:
            self._timeout_seconds = min(self._timeout_seconds, FAILURE_TIMEOUT_SECONDS)
        self._exit_code = int(failed)
        self._last_progress_time = time.monotonic()
        self._jobs.put(None)
        while self._thread.is_alive() and time.monotonic() - self._last_progress_time < self._timeout_seconds:
            self._thread.join(0.1)
        self.enabled = False
        if self._thread.is_alive():
            log_message(
                f"wandb timed out after {self._timeout_seconds:.0f} s; logging is disabled. "
                f"The data recorded so far is in {self.directory / 'wandb'}"
            )
            wandb: Any = sys.modules.get("wandb")
            # Teardown removes wandb's exit hook, which would block again. A run that the user opened needs that hook.
            if hasattr(wandb, "teardown") and getattr(wandb, "run", None) is None:
                Thread(target=wandb.teardown, daemon=True).start()

    def _extend_timeout(self, upload_bytes: int) -> None:
        self._timeout_seconds += upload_bytes / MIN_UPLOAD_BYTES_PER_SECOND

    def _track_progress(self, items: Iterable[T]) -> Iterator[T]:
        """Restart the timeout at each item, so that a long job is not mistaken for a hang."""
        for item in items:
            self._last_progress_time = time.monotonic()
            yield item

    def _run_jobs(self, config: dict[str, Any]) -> None:
        try:
            started = start_run(self.directory, config, self._upload_text, self._group)
        except Exception as error:
            self.enabled = False
            log_wandb_error("wandb failed to start; logging is disabled", error)
            return
        self._is_online = started.is_online
        self.allows_text = started.allows_text
        if not self.allows_text:
            log_message("wandb gets metrics only; --upload-text also sends it corpus text, prompts and paths")
        has_logged_error = False
        while True:
            job = self._jobs.get()
            self._last_progress_time = time.monotonic()
            try:
                if job is None:
                    started.run.finish(self._exit_code)
                elif not started.is_disabled:  # wandb would discard what the job builds
                    job(started.wandb, started.run)
            except Exception as error:
                if not has_logged_error:
                    log_wandb_error("a wandb call failed, so some data was not logged", error)
                has_logged_error = True
            if job is None:
                return


@contextmanager
def tracked(
    directory: str | Path,
    enabled: bool | None = None,
    config: Mapping[str, Any] | None = None,
    upload_text: bool | None = None,
    run: str | Path | None = None,
    group: str | None = None,
) -> Iterator[Tracker]:
    """Open the wandb run of a directory: online with a wandb login, otherwise offline under `directory/wandb`.

    A run remembers each choice of `enabled` and `upload_text`.

    Args:
        directory: A run directory, or the output directory of a sweep or a probe.
        enabled: With False, wandb is not imported and nothing is logged. Defaults to the run's choice, initially True.
        config: Settings to record in the wandb run's config. Defaults to None.
        upload_text: Whether corpus text, prompts, labels and paths may go online. Defaults to the run's choice,
            initially False.
        run: The run whose choices apply. Defaults to `directory`.
        group: The wandb group, such as the name of a suite. WANDB_RUN_GROUP takes precedence. Defaults to None.

    Yields:
        The `Tracker`. Leaving the block finishes the wandb run, as failed if the block raised an exception.
    """
    choices = resolve_choices(Path(run or directory).expanduser(), enabled, upload_text)
    tracker = Tracker(Path(directory).expanduser(), choices, config, group)
    failed = True
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)


def _is_logging_rank() -> bool:
    """Inside a process group, whether this process acts as rank 0. Outside one, whether torchrun started it as that."""
    torch_distributed = sys.modules.get("torch.distributed")  # publishing an index must not import torch
    if torch_distributed is None or not torch_distributed.is_initialized():
        return os.environ.get("RANK", "0") == "0"
    from sae import distributed

    return distributed.get_rank() == 0


def _escape_cell(cell: Any) -> Any:
    """Keep text inert in a terminal, and in a spreadsheet to which the table is exported."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell, keep="\n")
    return f"'{text}" if len(text) > 1 and text.lstrip().startswith(FORMULA_PREFIXES) else text
