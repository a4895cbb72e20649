"""Timing of interleaved calls and of whole processes."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

ROUND_COUNT = 3
MIN_ROUND_SECONDS = 1.0
# A child's peak memory starts at its parent's size, so this small process launches the measured one.
LAUNCHER_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(f"\\n{usage.ru_maxrss}")
sys.exit(status != 0)
"""


class ProcessCost(NamedTuple):
    seconds: float
    peak_mebibytes: float


def time_call(function: Callable[[], object], repeat_count: int = 1) -> float:
    """The mean seconds per call."""
    _synchronize_cuda()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    _synchronize_cuda()
    return (time.perf_counter() - start_time) / repeat_count


def time_interleaved(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median seconds of each warmed-up function. Interleaving exposes all of them to the same machine load."""
    repeat_counts = {name: math.ceil(MIN_ROUND_SECONDS / time_call(function)) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            samples[name].append(time_call(function, repeat_counts[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def measure_python_process(*arguments: str) -> ProcessCost:
    """The wall-clock time and peak resident memory of `python *arguments`."""
    command = [sys.executable, "-Sc", LAUNCHER_SCRIPT, sys.executable, *arguments]
    start_time = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"WANDB_MODE": "offline"})
    if result.returncode:
        sys.exit(result.stderr[-2000:])
    return ProcessCost(time.perf_counter() - start_time, int(result.stdout.split()[-1]) / 1024)


def measure_train_command(*flags: str) -> ProcessCost:
    """The cost of `sae train *flags` on the CPU."""
    with tempfile.TemporaryDirectory() as run_directory:
        return measure_python_process("-m", "sae", "train", "--device=cpu", "--out", run_directory, *flags)


def _synchronize_cuda() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
