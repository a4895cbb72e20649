"""The time of a training step beside its peers, from one run.

python -m benchmarks.step ACTIVATIONS [--width 12288] [--arch l1]

Our time is that of the loop in `sae train --activations`, reading and shuffling included. The peers get a batch that
is already loaded and scaled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice

import torch
import tyro
from torch import Tensor

from benchmarks import peers
from benchmarks.timing import time_call, time_interleaved
from sae import TrainConfig
from sae.devices import select_device
from sae.harvest.stream import Stream, open_activations
from sae.progress import log_message
from sae.training.batch import TrainingBatch
from sae.training.config import TrainingPlan
from sae.training.loop import TrainerGroup
from sae.training.trainer import SYNC_INTERVAL_STEPS, initialize_trainers

LIBRARY_NAME = "sparsescope"
PEER_LABELS = {
    "fp32": "SAELens, fp32",
    "autocast": "SAELens, autocast",
    "compiled": "SAELens, autocast and compiled",
    "sparsify": "sparsify",
    "dense": "a bare dense step, compiled",
    "product": "one int8 product",
}
# The plan must outlast the timing, which takes several seconds on any device.
CPU_PLAN_STEPS = 4000
GPU_PLAN_STEPS = 40_000


@dataclass(frozen=True)
class StepShape:
    width: int = 12288
    batch_size: int = 4096
    l0: int = 40
    arch: str = "l1"


def create_peer_step(peer: str, plan: TrainingPlan, x: Tensor) -> Callable[[], object]:
    device = str(x.device)
    if peer == "product":
        rows = torch.randint(-99, 99, (len(x), plan.d), dtype=torch.int8, device=device)
        weight = torch.randint(-99, 99, (plan.width, plan.d), dtype=torch.int8, device=device)
        return partial(torch._int_mm, rows, weight.T, out=rows.new_empty(len(x), plan.width, dtype=torch.int32))
    if peer == "dense":
        return partial(peers.create_dense_step(plan, device), x)
    if peer == "sparsify":
        return partial(peers.create_sparsify_step(plan, device), x)
    trainer = peers.create_saelens_trainer(plan, 1e-3, device, autocast=peer != "fp32")
    return partial(peers.create_saelens_step(trainer, compiled=peer == "compiled"), x)


def compare_step_times(
    stream: Stream, shape: StepShape, peer_names: tuple[str, ...], device: torch.device
) -> dict[str, float]:
    """Seconds per step, under `LIBRARY_NAME` and under each of `peer_names`, which are keys of `PEER_LABELS`."""
    is_cuda = device.type == "cuda"
    token_count = (GPU_PLAN_STEPS if is_cuda else CPU_PLAN_STEPS) * shape.batch_size
    plan = TrainConfig(**vars(shape), tokens=token_count, device=str(device)).create_plan(stream.d)
    functions = {}
    peak_bytes = {}

    def reset_peak_memory() -> int:
        """Returns the bytes that are already allocated."""
        if not is_cuda:
            return 0
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def warm_up_function(name: str, baseline_bytes: int, function: Callable[[], object], call_count: int) -> None:
        time_call(function, 8 * call_count if is_cuda else call_count)
        functions[name] = function
        if is_cuda:
            peak_bytes[name] = torch.cuda.max_memory_allocated() - baseline_bytes

    baseline_bytes = reset_peak_memory()
    row_batches = stream.batches(plan.batch_size, device=device)
    (trainer,), batches = initialize_trainers([plan], ([TrainingBatch.from_rows(rows, plan.d)] for rows in row_batches))
    group = TrainerGroup([trainer])

    def train_one_interval() -> None:
        for step_batches in islice(batches, SYNC_INTERVAL_STEPS):
            group.train_batches(step_batches)
        if group.failures:
            raise group.failures[0]

    warm_up_function(LIBRARY_NAME, baseline_bytes, train_one_interval, 4)
    scaled_batch, _ = trainer.scaling.to(device).scale_batch(next(batches)[0])
    torch.compiler.reset()
    for peer in peer_names:
        if find_spec("sae_lens") or not PEER_LABELS[peer].startswith("SAELens"):
            baseline_bytes = reset_peak_memory()
            warm_up_function(peer, baseline_bytes, create_peer_step(peer, plan, scaled_batch.inputs), 1)

    step_seconds = time_interleaved(functions)
    step_seconds[LIBRARY_NAME] /= SYNC_INTERVAL_STEPS
    if trainer.step > plan.step_count:
        raise SystemExit(
            f"timing took {trainer.step:,} steps, but the plan has {plan.step_count:,}; use a larger shape"
        )
    log_message(f"d {plan.d}, {shape}, measured L0 {trainer.compute_metrics()['l0']:.1f}")
    for name, seconds in step_seconds.items():
        ratio = seconds / step_seconds[LIBRARY_NAME]
        peak = f"  peak {peak_bytes[name] / 2**20:6.0f} MiB" if is_cuda else ""
        log_message(f"  {PEER_LABELS.get(name, name):<32}{1000 * seconds:9.2f} ms {ratio:6.2f}x{peak}")
    return step_seconds


def main(
    activations: str,
    /,
    shape: tyro.conf.OmitArgPrefixes[StepShape],
    against: tuple[str, ...] = ("fp32", "autocast", "compiled", "product"),
    device: str | None = None,
) -> None:
    """`against` takes SAELens's settings (fp32, autocast, compiled), `sparsify`, `dense` and `product`."""
    compare_step_times(open_activations(activations), shape, against, select_device(device))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
