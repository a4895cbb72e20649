"""The directory of a run, which reads and writes its files. Importing this module does not import torch.

A sweep or a probe gets a subdirectory from it, and writes its own files there.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any, Literal

from sae import files
from sae.dictionary.stored_identity import PAGE_FILE, WEIGHTS_FILE, compute_stored_fingerprint, read_weights_header
from sae.errors import InputError
from sae.progress import log_message
from sae.runs.evaluation import EvaluationRecord, StoredEvaluations, read_evaluations, write_evaluations
from sae.runs.record import RunRecord, read_record, write_record

if TYPE_CHECKING:
    import torch

    from sae.analysis.features.index import IndexContents
    from sae.dictionary.origin import Origin
    from sae.dictionary.sae import SAE
    from sae.runs.held_out_file import HeldOutSplit
    from sae.training.checkpoint import Checkpoint
    from sae.training.config import TrainingPlan
    from sae.training.trainer import Trainer


class RunDirectory:
    """Reads and writes the files of one run. Every rank may call each method; only rank 0 writes."""

    def __init__(self, path: str | Path):
        self.path = Path(path).expanduser().absolute()
        self._record_path = self.path / "train.json"
        self._log_path = self.path / "metrics.jsonl"
        self._checkpoint_path = self.path / "checkpoint.safetensors"
        self._evaluation_path = self.path / "eval.json"
        self._held_out_path = self.path / "held_out.safetensors"

    @property
    def resume_command(self) -> str:
        return f"sae train --resume --out {quote(str(self.path))}"

    @property
    def is_writer(self) -> bool:
        if "torch" not in sys.modules:  # no process group exists, and reading a run's index must not import torch
            return True
        from sae import distributed

        return distributed.get_rank() == 0

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the run's reentrant write lock, and remove the temporary files of killed writers."""
        if not self.is_writer:
            yield
            return
        with files.lock_directory(self.path):
            files.remove_partial_files(self.path / "dashboard", *self.path.glob("dashboard/data-*"))
            yield

    @contextmanager
    def write_file(self, relative_path: str | Path) -> Iterator[Path]:
        """Yield a temporary path whose file replaces `relative_path` if the block succeeds. Other ranks discard it."""
        if self.is_writer:
            with files.write_atomically(self.path / relative_path) as temporary_path:
                yield temporary_path
        else:
            with tempfile.TemporaryDirectory() as temporary_directory:
                yield Path(temporary_directory) / Path(relative_path).name

    def remove_directory(self, relative_path: str | Path) -> None:
        if self.is_writer:
            shutil.rmtree(self.path / relative_path)

    @contextmanager
    def create_result_directory(self, kind: Literal["sweeps", "probes"], prefix: str = "") -> Iterator[Path]:
        """Yield the new directory `kind/<prefix><number>`, which is removed if the block leaves it empty.

        Each caller, on any rank, gets its own number.
        """
        parent = self.path / kind
        try:
            parent.mkdir(exist_ok=True)
            for number in count(1):
                directory = parent / f"{prefix}{number}"
                # mkdir is atomic, so concurrent commands get different numbers.
                with suppress(FileExistsError):
                    directory.mkdir()
                    break
        except OSError as error:
            raise InputError(f"cannot create a directory in {parent} ({error.strerror}); give --out") from None
        try:
            yield directory
        finally:
            if {path.name for path in directory.iterdir()} <= {".lock"}:
                (directory / ".lock").unlink(missing_ok=True)
                directory.rmdir()

    def get_dictionary_fingerprint(self) -> str:
        """The hash of the stored weights and of the settings that change their codes."""
        return compute_stored_fingerprint(self.path)

    def read_dictionary(self, device: "str | torch.device" = "cpu") -> "SAE":
        from sae.dictionary.sae import SAE

        return SAE.load(self.path, device)

    def holds_dictionary(self, sae: "SAE") -> bool:
        """Whether the stored dictionary has the weights and the settings of `sae`."""
        return self.read_dictionary().fingerprint == sae.fingerprint

    def write_dictionary(self, sae: "SAE") -> None:
        """Save `sae`, and remove the evaluations and the page of the previous dictionary."""
        if self.is_writer:
            self._evaluation_path.unlink(missing_ok=True)
            (self.path / PAGE_FILE).unlink(missing_ok=True)
            sae.save(self.path)

    def write_evaluation(self, record: EvaluationRecord, sae: "SAE", overwrite: bool = False) -> None:
        """Add an evaluation of `sae` to eval.json. A refusal or a failure gives only a message."""
        if not self.is_writer:
            return
        # Hashed before the comparison, so that a concurrent checkpoint cannot give its fingerprint to these metrics.
        fingerprint = self.get_dictionary_fingerprint()
        if not self.holds_dictionary(sae):
            log_message(f"eval.json was not written: the evaluated dictionary is no longer the one in {self.path}")
            return
        try:
            previous = read_evaluations(self._evaluation_path)
        except (OSError, InputError):
            previous = StoredEvaluations()
        updated = previous.add_record(record, overwrite)
        if updated.main is not record:
            assert updated.main is not None
            has_cross_entropy, token_count = updated.main.coverage
            description = f"{token_count:,} tokens" + (", with cross-entropy" if has_cross_entropy else "")
            log_message(
                f"{self.path.name}/eval.json keeps its evaluation of {description}; to replace it, pass --overwrite"
            )
        try:
            if updated != previous:
                write_evaluations(self._evaluation_path, updated, fingerprint)
        except OSError as error:
            log_message(f"eval.json was not written: {error}")

    def read_evaluations(self) -> StoredEvaluations:
        """The evaluations of the stored weights; none if eval.json is absent, stale or damaged."""
        if not self._evaluation_path.is_file():
            return StoredEvaluations()
        read_weights_header(self.path)  # damaged weights must not be reported as a damaged eval.json
        try:
            return read_evaluations(self._evaluation_path)
        except InputError as error:
            _log_message_once(f"{error}; `sae eval {quote(str(self.path))}` rebuilds it")
            return StoredEvaluations()

    def read_evaluation(self) -> dict[str, Any]:
        """The numeric metrics of the stored weights' headline evaluation, with `held_out` and `data`; or `{}`."""
        record = self.read_evaluations().headline
        if record is None:
            return {}
        metrics = {name: value for name, value in record.metrics.items() if value is not None}
        return metrics | {"held_out": record.held_out, "data": record.data}

    def read_held_out_split(self) -> "HeldOutSplit | None":
        """The data that training excluded, or None if the run has no such file."""
        from sae.runs.held_out_file import read_held_out_split

        if not self._held_out_path.exists():
            return None
        try:
            return read_held_out_split(self._held_out_path)
        except InputError as error:
            raise InputError(f"{error}; rebuild it from the training data with `{self.resume_command}`") from None

    def has_intact_held_out_split(self) -> bool:
        try:
            return self.read_held_out_split() is not None
        except InputError:
            return False

    def write_held_out_split(self, split: "HeldOutSplit") -> None:
        from sae.runs.held_out_file import write_held_out_split

        if self.is_writer:
            write_held_out_split(self._held_out_path, split)

    def write_index(self, contents: "IndexContents | None", sae: "SAE") -> None:
        """Replace the feature index. `contents` is None on the ranks that do not write."""
        from sae.analysis.features.index import INDEX_FILE, serialize_index

        if self.is_writer and contents is not None:
            files.write_tensors(self.path / INDEX_FILE, *serialize_index(contents, sae, self.path))

    def read_record(self, resume: bool) -> RunRecord | None:
        """The train.json of the run to resume, or None if the directory is free for a new run."""
        if not self._record_path.exists():
            if self.path.is_file():
                raise InputError(f"{self.path} is a file; --out names a directory")
            if not files.is_unused_directory(self.path):
                raise InputError(f"{self.path} is not empty, and holds no run to resume; choose another --out")
            return None
        if not resume:
            raise InputError(f"{self.path} already holds a run; continue it with --resume, or choose another --out")
        return read_record(self._record_path)

    def read_optional_record(self) -> RunRecord | None:
        """The run's train.json, or None if it has none, as an imported run."""
        return read_record(self._record_path) if self._record_path.exists() else None

    def write_record(self, record: RunRecord) -> None:
        if self.is_writer:
            write_record(self._record_path, record)

    def append_metrics(self, metrics: dict[str, float]) -> None:
        if self.is_writer:
            with self._log_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")

    def read_metrics_log(self) -> list[dict[str, Any]]:
        """The entries of the training log, oldest first."""
        lines = self._log_path.read_bytes().splitlines() if self._log_path.exists() else []
        entries = []
        for line in lines:
            with suppress(ValueError):  # a killed run may leave an incomplete last line
                entries.append(json.loads(line))
        if len(entries) < len(lines):
            self._report_damaged_log()
        return entries

    def count_saved_bytes(self) -> int:
        """The size of the checkpoint and the dictionary that a stopped run has."""
        return _get_file_size(self._checkpoint_path) + _get_file_size(self.path / WEIGHTS_FILE)

    def write_checkpoint(self, trainer: "Trainer", origin: "Origin | None") -> None:
        """Write the trainer's checkpoint and its current dictionary. Every rank must call this."""
        from sae.training.checkpoint import serialize_checkpoint

        checkpoint = trainer.create_checkpoint()
        if self.is_writer:
            tensors, metadata = serialize_checkpoint(checkpoint, _get_file_size(self._log_path))
            files.write_tensors(self._checkpoint_path, tensors, metadata)
            self.write_dictionary(trainer.export_dictionary(origin, checkpoint))

    def restore_checkpoint(self, plan: "TrainingPlan") -> "Checkpoint | None":
        """Read the latest checkpoint, if there is one, and truncate the training log to its step."""
        from sae.training.checkpoint import deserialize_checkpoint

        checkpoint = None
        log_byte_count = 0
        if self._checkpoint_path.exists():
            try:
                tensors, metadata = files.read_tensors(self._checkpoint_path)
                # A trainer keeps these and copies the others. Windows cannot replace a file that is still mapped.
                tensors |= {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("scaling.")}
                checkpoint, log_byte_count = deserialize_checkpoint(tensors, metadata, plan, self._checkpoint_path)
            except InputError as error:
                remedy = "restore it from a copy, or delete it to resume from step 0"
                raise InputError(f"{error}; {remedy}") from None
        if self.is_writer and self._log_path.exists():
            if _get_file_size(self._log_path) < log_byte_count:
                self._report_damaged_log()
            with self._log_path.open("rb+") as file:
                # A log that was itself truncated ends at its last complete line, so that new lines can follow.
                file.truncate(file.read(log_byte_count).rfind(b"\n") + 1)
        return checkpoint

    def remove_checkpoint(self) -> None:
        if self.is_writer:
            self._checkpoint_path.unlink(missing_ok=True)

    def _report_damaged_log(self) -> None:
        _log_message_once(f"{self._log_path} is truncated or damaged, so the training curves omit some steps")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@cache
def _log_message_once(message: str) -> None:
    log_message(message)
