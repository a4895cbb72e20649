"""Asynchronous execution of steps: sizing the pair buffers, capturing a CUDA graph, and retrying halted steps."""

from typing import NamedTuple

import torch

from sae import distributed
from sae.errors import InputError
from sae.kernels.reference import Kernels
from sae.training.batch import TrainingBatch
from sae.training.rules import Rule
from sae.training.scaling import Scaling
from sae.training.step import NON_FINITE_SENTINEL, StepOutput, StepValidator, run_step

MAX_PAIR_COUNT = 1 << 23  # about 400 MB; a batch with more pairs is split in halves
CAPACITY_HEADROOM = 1.25


class CapturedStep(NamedTuple):
    key: tuple
    """Everything that the graph holds constant."""
    graph: torch.cuda.CUDAGraph
    static_batch: TrainingBatch
    output: StepOutput


class StepRunner:
    """Launches steps without waiting for the device; `synchronize_steps` then retries those that were halted."""

    def __init__(self, rule: Rule, scaling: Scaling, kernels: Kernels):
        device = scaling.mean.device
        self.rule = rule
        self.scaling = scaling
        self.kernels = kernels
        self.capacity = MAX_PAIR_COUNT
        self.uses_cuda_graph = (
            kernels.supports_cuda_graphs and device.type == "cuda" and distributed.get_world_size() == 1
        )
        self.output: StepOutput | None = None
        """Of the latest step; valid after `synchronize_steps`."""
        self._validator = StepValidator(device)
        self._step_size = torch.zeros((), device=device)
        self._pending_steps: list[tuple[TrainingBatch, float]] = []
        self._captured: CapturedStep | None = None
        if kernels.supports_cuda_graphs:
            self._set_capacity(2 * rule.plan.batch_size * rule.plan.config.l0)

    @torch.no_grad()
    def launch_step(self, batch: TrainingBatch, step_size: float) -> None:
        """Start a step. `batch` must stay unchanged until the next `synchronize_steps`, which may retry it."""
        self._pending_steps.append((batch, step_size))
        self._step_size.fill_(step_size)
        key = self.rule, self.capacity, batch.inputs.shape, batch.inputs.dtype, batch.targets.dtype
        if self._captured is not None and self._captured.key == key:
            for static_tensor, tensor in zip(self._captured.static_batch.tensors, batch.tensors, strict=True):
                static_tensor.copy_(tensor)
            self._captured.graph.replay()
            self.output = self._captured.output
            return
        # This eager step also compiles the kernels, which a capture cannot do.
        self.output = self._run_step(batch)
        self._captured = None
        if self.uses_cuda_graph and batch.row_count == self.rule.plan.batch_size:
            self._captured = self._capture_step(key, batch)

    def synchronize_steps(self) -> None:
        """Wait until every launched step has been applied."""
        while self._pending_steps:
            completed_count, pair_count = self._validator.pop_counters()
            halted_steps = self._pending_steps[completed_count:]
            self._pending_steps = []
            if pair_count == NON_FINITE_SENTINEL:
                raise InputError("the activations hold NaN or infinite values")
            if pair_count > MAX_PAIR_COUNT:
                batch, step_size = halted_steps[0]
                if batch.row_count == 1:
                    raise InputError(f"one token has over {MAX_PAIR_COUNT:,} active latents")
                halted_steps[:1] = [(half, step_size) for half in batch.split_halves()]
            is_capacity_suitable = self.capacity / CAPACITY_HEADROOM**2 <= pair_count <= self.capacity
            if self.kernels.supports_cuda_graphs and not is_capacity_suitable:
                self._set_capacity(CAPACITY_HEADROOM * pair_count)
            for batch, step_size in halted_steps:
                self.launch_step(batch, step_size)

    def _capture_step(self, key: tuple, batch: TrainingBatch) -> CapturedStep:
        graph = torch.cuda.CUDAGraph()
        static_batch = batch.map_tensors(torch.clone)
        # torch's default capture stream may be on another GPU, or be the data loader's: streams come from a
        # round-robin pool of 32 per priority.
        stream = torch.cuda.Stream(batch.inputs.device, priority=-1)
        with (
            torch.cuda.device_of(batch.inputs),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            output = self._run_step(static_batch)
        return CapturedStep(key, graph, static_batch, output)

    def _set_capacity(self, pair_count: float) -> None:
        self.capacity = min(MAX_PAIR_COUNT, (int(pair_count) // 4096 + 1) * 4096)

    def _run_step(self, batch: TrainingBatch) -> StepOutput:
        return run_step(batch, self._step_size, self.capacity, self.rule, self.scaling, self.kernels, self._validator)
