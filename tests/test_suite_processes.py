"""Suites in real processes: killed ones, and the ranks of torchrun. Run as a script, this file is those processes."""

import json
import os
import signal
import subprocess
import sys
import traceback
from itertools import count
from pathlib import Path

import pytest
import torch

from sae import InputError, distributed, jit, train_suite
from sae.cli import main
from sae.runs.directory import RunDirectory
from sae.training import listeners, shared_batches
from sae.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
SMALL_SETTINGS = {"width": 48, "batch_size": 64, "tokens": 64 * 30, "context": 32, "device": "cpu", "precision": "fp32"}
PROCESS_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "NUMBA_THREADING_LAYER": "workqueue",  # it survives a fork
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}


def run_script(launcher, directory, *args):
    command = [sys.executable, *launcher, __file__, *map(str, args)]
    environment = os.environ | PROCESS_ENVIRONMENT
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def read_results(suite):
    """The weights, the evaluation and the log of each finished run. The log's speeds differ from run to run."""
    return {
        run.name: (
            (run / "sae_weights.safetensors").read_bytes(),
            RunDirectory(run).read_evaluation(),
            [entry | {"tokens_per_second": 0} for entry in RunDirectory(run).read_metrics_log()],
        )
        for run in (path.parent for path in suite.glob("*/dashboard"))
    }


def test_a_suite_killed_after_any_write_resumes_to_the_results_of_an_uninterrupted_one(tiny_model, corpus, tmp_path):
    run_script([], tmp_path, "kill", tiny_model, corpus)
    expected = read_results(tmp_path / "uninterrupted")
    killed_suites = list(tmp_path.glob("killed-*"))
    assert len(expected) == 2 and len(killed_suites) >= 15
    for suite in killed_suites:
        results = read_results(suite)
        for name, (weights, evaluation, log) in expected.items():
            assert results[name][2] == log, suite.name
            assert results[name][0] == weights, suite.name
            assert results[name][1] == evaluation, suite.name


def test_ranks_take_whole_dictionaries_and_give_the_results_of_one_process(tiny_model, corpus, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    process = run_script(launcher, tmp_path, "ranks", tiny_model, corpus)
    expected = read_results(tmp_path / "one-process")
    assert len(expected) == 4 and read_results(tmp_path / "four") == expected
    reports = json.loads(process.stdout)["runs"]
    assert [Path(report["run"]).name for report in reports] == sorted(expected)
    assert all(Path(report["page"]).exists() for report in reports)

    for name, run_names in {"two": ["resid-0-l0-4", "resid-0-l0-6"], "diverged": ["resid-0-l0-6"]}.items():
        assert read_results(tmp_path / name) == {run_name: expected[run_name] for run_name in run_names}
    assert read_results(tmp_path / "resumed") == expected
    assert len(list(tmp_path.glob("complete-*"))) == 3


def create_command(model, corpus, *flags):
    small_flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_SETTINGS.items()]
    return ["train", f"--model={model}", f"--data={corpus}", "--no-wandb", *small_flags, *flags]


def checkpoint_at_every_synchronization():
    listeners.CHECKPOINT_INTERVAL_SECONDS = 0
    listeners.MAX_CHECKPOINT_TIME_FRACTION = 1e9


def run_until_write(command, write_number):
    """The exit code of a forked `command` that gets SIGKILL when it has completed that many atomic writes."""
    if child_pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    replace_path = Path.replace
    write_numbers = count(1)

    def replace_path_or_exit(self, target):
        replace_path(self, target)
        if next(write_numbers) == write_number:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        Path.replace = replace_path_or_exit
        os._exit(main(command))
    finally:
        traceback.print_exc()
        os._exit(2)


def run_kills(model, corpus):
    checkpoint_at_every_synchronization()
    jit.is_forked_child = lambda: False  # a fork's serial kernels are compiled separately, and may round differently
    command = create_command(model, corpus, "--layer=all", "--l0=4")
    assert main([*command, "--out=uninterrupted"]) == 0  # in this process, so that the forks inherit the kernels
    for write_number in count(1):
        suite = Path(f"killed-{write_number}")
        assert run_until_write([*command, f"--out={suite}"], write_number) == -signal.SIGKILL
        is_last_kill = any(suite.glob("*/eval.json"))
        assert main(["train", "--resume", "--device=cpu", f"--out={suite}"]) == 0
        if is_last_kill:
            break


def run_rank(model, corpus):
    from sae.harvest import live_source

    live_source.MIN_PASSES_PER_RANK = 0  # whole passes round as those of one process do
    shared_batches.POLL_INTERVAL_STEPS = 5
    rank = distributed.get_rank()
    settings = SMALL_SETTINGS | {"model": model, "data": corpus, "l0": [4, 6], "wandb": False}
    if rank == 0:
        with distributed.use_single_rank(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "use_all_ranks", distributed.use_single_rank)
            train_suite(out="one-process", layer="all", **settings)
    assert main(create_command(model, corpus, "--layer=all", "--l0", "4", "6", "--json", "--out=four")) == 0
    assert len(train_suite(out="two", layer=0, **settings)) == 2  # fewer dictionaries than ranks
    with pytest.raises(InputError, match="2 of 2 runs diverged"):
        train_suite(out="all-diverged", layer=0, learning_rate=1e30, **settings)

    train_batch = Trainer.train_batch

    def train_batch_and_diverge(self, batch):
        self.state.b_dec.fill_(torch.nan)
        train_batch(self, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="1 of 2 runs diverged: resid-0-l0-4"):
        if rank == 0:
            patch.setattr(Trainer, "train_batch", train_batch_and_diverge)
        train_suite(out="diverged", layer=0, **settings)

    def train_batch_and_interrupt(self, batch):
        train_batch(self, batch)
        if self.step == 7 + 9 * rank:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_batch", train_batch_and_interrupt)
        patch.setattr(shared_batches, "POLL_INTERVAL_STEPS", 100)  # a rank that has stopped answers no poll
        train_suite(out="resumed", layer="all", **settings)
    distributed.wait_for_all_ranks()
    train_suite(out="resumed", resume=True, device="cpu")
    Path(f"complete-{rank}").touch()


if __name__ == "__main__":
    if sys.argv[1] == "kill":
        run_kills(*sys.argv[2:])
    else:
        with distributed.join_process_group("cpu"):
            run_rank(*sys.argv[2:])
        thread_names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        assert not any("gloo" in name for name in thread_names), thread_names
