"""Every speed and memory figure beside its peer, from one run on a CPU, as a Markdown table.

python -m benchmarks.speed --store STORE --held-out STORE --text TEXT.parquet [--only step shapes]

The stores are GPT-2's block 5, from `sae harvest`: two million tokens to train on, and 100,000 of other text.
"""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import tyro
from torch import Tensor

from benchmarks import peers
from benchmarks.step import LIBRARY_NAME, PEER_LABELS, StepShape, compare_step_times
from benchmarks.timing import measure_python_process, measure_train_command, time_call, time_interleaved
from sae import TrainConfig, train
from sae.analysis.metrics import measure
from sae.harvest.stream import create_array_stream, open_activations
from sae.pipeline import train_and_report
from sae.progress import log_message
from sae.training.batch import TrainingBatch
from sae.training.scaling import Scaling
from sae.training.trainer import SAMPLE_ROW_COUNT

CPU = torch.device("cpu")
# d, width, batch size and L0: three widths, then the extreme cases.
SHAPES = [(768, width, 2048, 32) for width in (4096, 16384, 65536)]
SHAPES += [(512, 4096, 1024, 128), (512, 4096, 8192, 16), (2304, 4096, 1024, 128), (2304, 16384, 4096, 64)]
PEER_MEMORY_SCRIPT = """
import torch
from benchmarks import peers
from sae import TrainConfig
plan = TrainConfig(width=65536, batch_size=4096).create_plan(768)
train_batch = peers.create_saelens_step(peers.create_saelens_trainer(plan, 1e-3, "cpu"))
for _ in range(2):
    train_batch(torch.randn(4096, 768))
"""


class TableRow(NamedTuple):
    label: str
    value: float
    peer_label: str = ""
    peer_value: float | None = None
    unit: str = "ms"

    def __str__(self) -> str:
        cells = [self.label, self._format_value(self.value), self.peer_label, "", ""]
        if self.peer_value is not None:
            cells[3:] = [self._format_value(self.peer_value), f"{self.peer_value / self.value:.1f}x"]
        return f"| {' | '.join(cells)} |"

    def _format_value(self, value: float) -> str:
        decimal_count = 1 if value < 20 else 0
        return f"{value:,.{decimal_count}f} {self.unit}"


def create_timing_rows(label: str, seconds: dict[str, float]) -> Iterator[TableRow]:
    for name, peer_seconds in seconds.items():
        if name != LIBRARY_NAME:
            yield TableRow(label, 1000 * seconds[LIBRARY_NAME], PEER_LABELS.get(name, name), 1000 * peer_seconds)


def read_rows(store: str, row_count: int) -> Tensor:
    return torch.cat(list(islice(open_activations(store).batches(1000), math.ceil(row_count / 1000))))[:row_count]


@dataclass(frozen=True)
class Options:
    store: str
    held_out: str
    text: str
    only: tuple[str, ...] = ("step", "topk", "shapes", "race", "command", "encode", "memory", "start")
    race_tokens: int = 2_000_000
    command_tokens: int = 1_000_000


def benchmark_l1_step(options: Options) -> Iterator[TableRow]:
    peer_names = ("fp32", "autocast", "compiled", "product")
    seconds = compare_step_times(open_activations(options.store), StepShape(), peer_names, CPU)
    return create_timing_rows("L1 step", seconds)


def benchmark_topk_step(options: Options) -> Iterator[TableRow]:
    seconds = compare_step_times(open_activations(options.store), StepShape(arch="topk"), ("sparsify",), CPU)
    return create_timing_rows("TopK step", seconds)


def benchmark_shapes(options: Options) -> Iterator[TableRow]:
    """Rows of another d are GPT-2's, truncated or concatenated."""
    x = read_rows(options.store, 400_000)
    for d, width, batch_size, l0 in SHAPES:
        concatenated = torch.cat([x.roll(index * 1001, 0) for index in range(math.ceil(d / x.shape[1]))], 1)
        stream = create_array_stream(concatenated[:, :d].contiguous())
        seconds = compare_step_times(stream, StepShape(width, batch_size, l0), ("compiled",), CPU)
        yield from create_timing_rows(f"L1 step: d {d}, width {width:,}, batch {batch_size}, L0 {l0}", seconds)


def benchmark_time_to_error(options: Options) -> Iterator[TableRow]:
    """SAELens's time excludes its hyperparameter search, data loading and compilation. Ours is one whole call."""
    held_out = [read_rows(options.held_out, 100_000)]
    stream = open_activations(options.store)
    plan = TrainConfig(tokens=options.race_tokens).create_plan(stream.d)
    _, plain_metrics = train_and_report(
        {"activations": options.store, "tokens": options.race_tokens, "recipe": "plain"}
    )
    trainer = peers.create_saelens_trainer(plan, 4e-3, "cpu", 0.85 * plain_metrics["l1"])
    train_batch = peers.create_saelens_step(trainer, compiled=True)
    scaling = Scaling.fit(TrainingBatch.from_rows(read_rows(options.store, SAMPLE_ROW_COUNT), stream.d))
    peer_step_seconds = [
        time_call(partial(train_batch, peers.scale_rows(scaling, rows)))
        for rows in islice(stream.batches(plan.batch_size), plan.step_count)
    ]
    peer_metrics = measure(peers.export_saelens_dictionary(trainer, scaling), held_out)
    log_message(f"SAELens, {options.race_tokens:,} tokens: {peer_metrics}")
    for exponent in range(-14, 1):
        token_count = round(options.race_tokens * 2 ** (exponent / 4), -3)
        start_time = time.perf_counter()
        sae = train(options.store, tokens=token_count, l0=0.98 * peer_metrics["l0"], device="cpu")
        seconds = time.perf_counter() - start_time
        metrics = measure(sae, held_out)
        log_message(f"ours, {token_count:,.0f} tokens, {seconds:.1f} s: {metrics}")
        if metrics["explained_variance"] >= peer_metrics["explained_variance"] and metrics["l0"] <= peer_metrics["l0"]:
            label = f"time to SAELens's error on {options.race_tokens:,} tokens; ours needs {token_count:,.0f}"
            yield TableRow(label, seconds, PEER_LABELS["compiled"], sum(peer_step_seconds[1:]), "s")
            return
    raise SystemExit(f"sparsescope did not reach SAELens's error within {options.race_tokens:,} tokens")


def benchmark_train_command(options: Options) -> Iterator[TableRow]:
    """Ours also evaluates, indexes, writes the page and logs to wandb. SAELens has its default batch size."""
    source_flags = ("--model=openai-community/gpt2", "--layer=5", "--data", options.text)
    measure_peer = partial(measure_python_process, "-m", "benchmarks.runner", options.text)
    # These two short runs fill the compilation caches.
    measure_train_command(*source_flags, "--tokens=4096")
    measure_peer("4096", "4096", "--tuned")
    cost = measure_train_command(*source_flags, f"--tokens={options.command_tokens}")
    label = f"text to dictionary, {options.command_tokens:,} tokens"
    for peer_label, flags in (("SAELens's runner", []), ("SAELens's runner, autocast and compiled", ["--tuned"])):
        peer_cost = measure_peer(str(options.command_tokens), "4096", *flags)
        yield TableRow(label, cost.seconds, peer_label, peer_cost.seconds, "s")


def benchmark_encoding(options: Options) -> Iterator[TableRow]:
    import sae_lens

    def reconstruct_rows(sae: Any, x: Tensor, autocast: bool = False) -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            sae.decode(sae.encode(x))

    sae = train(options.store, width=12288, l0=40, tokens=200_000, device="cpu")
    x = read_rows(options.held_out, 4096).float()
    with tempfile.TemporaryDirectory() as directory:
        sae.save(directory)
        peer_fp32 = sae_lens.SAE.load_from_disk(directory, "cpu", "float32")
        peer_bf16 = sae_lens.SAE.load_from_disk(directory, "cpu", "bfloat16")
    for size_label, batch in (("4,096 tokens", x), ("1 token", x[:1])):
        reconstruct_rows(sae, batch)
        functions = {
            LIBRARY_NAME: partial(reconstruct_rows, sae, batch),
            "fp32": partial(reconstruct_rows, peer_fp32, batch),
            "autocast": partial(reconstruct_rows, peer_fp32, batch, autocast=True),
            "SAELens, bf16 weights": partial(reconstruct_rows, peer_bf16, batch),
        }
        yield from create_timing_rows(f"encode and decode {size_label}", time_interleaved(functions))


def benchmark_memory(options: Options) -> Iterator[TableRow]:
    cost = measure_train_command("--activations", options.store, "--width=65536", "--batch-size=4096", "--tokens=81920")
    peer_cost = measure_python_process("-c", PEER_MEMORY_SCRIPT)
    label = "peak memory at width 65,536"
    yield TableRow(label, cost.peak_mebibytes, PEER_LABELS["autocast"], peer_cost.peak_mebibytes, "MiB")


def benchmark_startup(options: Options) -> Iterator[TableRow]:
    """Warm-up is the time that a tiny run adds to a process that only imports."""

    def measure_min_seconds(*arguments: str) -> float:
        return min(measure_python_process(*arguments).seconds for _ in range(3))

    help_seconds = measure_min_seconds("-m", "sae", "--help")
    peer_help_seconds = measure_min_seconds("-m", "sae_lens.llm_sae_training_runner", "--help")
    yield TableRow("`--help`", 1000 * help_seconds, "SAELens's runner", 1000 * peer_help_seconds)
    import_script = "import torch, sae.pipeline"
    train_script = f"{import_script}; sae.train(torch.randn(512, 64), l0=4, tokens=2560, device='cpu')"
    warmup_seconds = measure_min_seconds("-c", train_script) - measure_min_seconds("-c", import_script)
    yield TableRow("a second run's kernel warm-up", warmup_seconds, unit="s")


BENCHMARKS = {
    "step": benchmark_l1_step,
    "topk": benchmark_topk_step,
    "shapes": benchmark_shapes,
    "race": benchmark_time_to_error,
    "command": benchmark_train_command,
    "encode": benchmark_encoding,
    "memory": benchmark_memory,
    "start": benchmark_startup,
}


def main(options: Options) -> None:
    print("| what | ours | peer | theirs | ratio |\n|---|--:|---|--:|--:|")
    for name in options.only:
        with redirect_stdout(sys.stderr):  # the peers print to stdout
            rows = list(BENCHMARKS[name](options))
        print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
