"""Real processes on gloo, started by torchrun. Run as a script, this file is the program of each rank."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pytest
import torch

from benchmarks.planted import PlantedDictionary
from sae import SAE, InputError, distributed, train

# Ranks sum in another order, and 16-bit gradients and moments amplify that rounding. The rules are discontinuous at
# their cutoffs, so one pair that rounds to the other side changes the weights by a whole step.
PRECISIONS = {"l1": "auto", "topk": "fp32", "batchtopk": "fp32", "jumprelu": "fp32", "matryoshka": "fp32"}
SMALL_SETTINGS = {"l0": 4, "width": 49, "batch_size": 64, "tokens": 64 * 30, "seed": 0, "wandb": False, "device": "cpu"}
ACTIVATIONS = PlantedDictionary(d=16, width=32, l0=3).sample_activations(1500)
SHIFTED_ACTIVATIONS = ACTIVATIONS + 10 * (torch.arange(1500) % 11 == 0)[:, None]  # needs a reserved latent


def run_torchrun(process_count, *args):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={process_count}", __file__, *map(str, args)]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]) + os.pathsep + os.environ.get("PYTHONPATH", "")
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def assert_same_weights(actual, expected):
    for name in ("encoder", "b_enc", "decoder", "b_dec", "threshold"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=1e-3)


@pytest.fixture(scope="module")
def torchrun_job(tmp_path_factory, tiny_model, corpus):
    """Two ranks train every architecture, and then one rank is killed during a run."""
    output_directory = tmp_path_factory.mktemp("ranks")
    return output_directory, run_torchrun(2, output_directory, tiny_model, corpus)


def test_two_ranks_give_the_weights_of_one(torchrun_job, tiny_model, corpus, tmp_path):
    output_directory, process = torchrun_job
    assert (output_directory / "killed").exists(), process.stderr
    for arch, precision in PRECISIONS.items():
        assert_same_weights(
            SAE.load(output_directory / arch), train(ACTIVATIONS, arch=arch, precision=precision, **SMALL_SETTINGS)
        )
    assert_same_weights(SAE.load(output_directory / "shifted"), train(SHIFTED_ACTIVATIONS, **SMALL_SETTINGS))
    assert_same_weights(
        SAE.load(output_directory / "live"),
        train(model=tiny_model, layer=0, data=corpus, precision="fp32", **SMALL_SETTINGS),
    )
    assert (output_directory / "live" / "dashboard" / "index.html").exists()

    assert (output_directory / "diverged-0").exists() and (output_directory / "diverged-1").exists()

    assert process.returncode != 0
    assert SAE.load(output_directory / "killed").metadata["training"]["tokens"] == 64 * 20
    assert_same_weights(
        train(ACTIVATIONS, output_directory / "killed", resume=True, device="cpu"), train(ACTIVATIONS, **SMALL_SETTINGS)
    )


@pytest.mark.parametrize(
    ("uses_nccl", "fails", "expected_shutdown_count"), [(True, True, 0), (True, False, 1), (False, True, 1)]
)
def test_a_failing_rank_does_not_wait_for_nccl_to_shut_down(monkeypatch, uses_nccl, fails, expected_shutdown_count):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: uses_nccl)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(distributed.dist, "init_process_group", lambda backend: None)
    monkeypatch.setattr(distributed.dist, "destroy_process_group", lambda: calls.append(None))
    with pytest.raises(OSError) if fails else nullcontext(), distributed.join_process_group(None):
        if fails:
            raise OSError("the disk is full")
    assert len(calls) == expected_shutdown_count


@pytest.mark.parametrize(("device", "gpu_count", "cause"), [("cuda:0", 2, "its own GPU"), (None, 1, "more processes")])
def test_two_ranks_never_share_a_gpu(monkeypatch, device, gpu_count, cause):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    with pytest.raises(InputError, match=cause), distributed.join_process_group(device):
        pass


def run_rank(output_directory, model, corpus):
    from sae.training import listeners
    from sae.training.step_runner import StepRunner

    for arch, precision in PRECISIONS.items():
        train(ACTIVATIONS, output_directory / arch, arch=arch, precision=precision, **SMALL_SETTINGS)
    train(SHIFTED_ACTIVATIONS, output_directory / "shifted", **SMALL_SETTINGS)
    train(out=output_directory / "live", model=model, layer=0, data=corpus, precision="fp32", **SMALL_SETTINGS)
    with pytest.raises(InputError, match="diverged"):
        train(ACTIVATIONS, learning_rate=1e30, **SMALL_SETTINGS)
    (output_directory / f"diverged-{distributed.get_rank()}").touch()

    launch_step = StepRunner.launch_step
    step_numbers = count(1)

    def launch_step_or_exit(self, *args):
        if next(step_numbers) == 25 and distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        launch_step(self, *args)

    StepRunner.launch_step = launch_step_or_exit
    listeners.CHECKPOINT_INTERVAL_SECONDS = 0
    listeners.MAX_CHECKPOINT_TIME_FRACTION = 1e9
    train(ACTIVATIONS, output_directory / "killed", **SMALL_SETTINGS)


if __name__ == "__main__":
    with distributed.join_process_group("cpu"):
        run_rank(*map(Path, sys.argv[1:]))
