"""Harvest beside a plain hooked forward pass, its peak memory, and the cost of a training batch from its store."""

import json
import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tyro
from transformers import AutoModelForCausalLM

from benchmarks.timing import measure_python_process, time_call
from sae.dictionary.origin import Origin
from sae.harvest.sequences import iterate_token_batches
from sae.harvest.store import harvest
from sae.harvest.stream import open_activations
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.sites import find_blocks
from sae.models.text_generation import sample_sequences
from sae.text.corpus import Corpus

CONTEXT = 128
ROWS_PER_SEQUENCE = CONTEXT - 1  # the BOS gives no row


@dataclass(frozen=True)
class Options:
    data: str
    """A corpus; `self` times the model's text generation instead."""
    model: str = "openai-community/gpt2"
    layer: int = 5
    tokens: int = 100_000
    memory: bool = False
    """Instead of speed, the command's peak memory at `tokens` and at ten times as many (Linux)."""
    tokenization: bool = False
    """Instead of speed, the CPU time of reading, tokenizing and batching `tokens` on one thread, without the model."""


def benchmark_speed(options: Options, directory: Path) -> dict[str, float]:
    """Our time includes loading the model, reading, tokenizing and writing. The baseline's is its passes only."""
    baseline_model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    start_time = time.perf_counter()
    store = harvest(Origin(options.model, options.layer), options.data, directory, options.tokens, "cpu")
    harvest_rate = store.rows / (time.perf_counter() - start_time)

    token_ids = next(store.read()).tokens
    captured_outputs = []
    _, blocks = find_blocks(baseline_model)
    blocks[options.layer].register_forward_hook(lambda module, args, output: captured_outputs.append(output))
    baseline_rate = 0.0
    with torch.inference_mode():
        for batch_size in (4, 16):  # the baseline's fastest pass at either batch size counts
            run_pass = partial(baseline_model, token_ids[: batch_size * CONTEXT].view(-1, CONTEXT), use_cache=False)
            seconds = min(time_call(run_pass) for _ in range(4))
            baseline_rate = max(baseline_rate, batch_size * ROWS_PER_SEQUENCE / seconds)

    batches = open_activations(directory).batches(4096)
    start_time = time.perf_counter()
    batch_count = sum(1 for _ in islice(batches, 400))
    return {
        "harvest_tokens_per_second": harvest_rate,
        "plain_tokens_per_second": baseline_rate,
        "ratio": harvest_rate / baseline_rate,
        "ms_per_stored_batch_of_4096": 1000 * (time.perf_counter() - start_time) / batch_count,
    }


def benchmark_memory(options: Options, directory: Path) -> dict[str, float]:
    def measure_peak(token_count: int) -> float:
        source_flags = [f"--model={options.model}", f"--layer={options.layer}", f"--data={options.data}"]
        flags = [*source_flags, f"--tokens={token_count}", f"--out={directory / str(token_count)}"]
        return measure_python_process("-m", "sae", "harvest", *flags).peak_mebibytes

    small_peak = measure_peak(options.tokens)
    large_peak = measure_peak(10 * options.tokens)
    return {"peak_mb": small_peak, "peak_mb_at_10x": large_peak, "ratio": large_peak / small_peak}


def benchmark_generation(options: Options) -> dict[str, float]:
    model = LanguageModel.load(options.model, "cpu", hook_points=[HookPoint(options.layer)])
    start_time = time.perf_counter()
    sequences = sample_sequences(model, min(CONTEXT, model.max_positions) - 1, "train 0")
    token_count = sum(map(len, islice(sequences, options.tokens // ROWS_PER_SEQUENCE)))
    return {"written_tokens_per_second": token_count / (time.perf_counter() - start_time)}


class TimedBackend:
    """A tokenizer's Rust backend, with the CPU time of its batch calls, which it can divide among threads."""

    def __init__(self, backend: Any):
        self._backend = backend
        self.seconds = 0.0

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._backend, name)
        return partial(self._time_batch_call, attribute) if name.startswith("encode_batch") else attribute

    def _time_batch_call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        start_time = time.process_time()
        encodings = method(*args, **kwargs)
        self.seconds += time.process_time() - start_time
        return encodings


def benchmark_tokenization(options: Options) -> dict[str, float]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    model = LanguageModel.load(options.model, "cpu", "fp32", [HookPoint(0)])
    origin = Origin(options.model, options.layer, context=CONTEXT)
    backend = TimedBackend(model.tokenizer.backend_tokenizer)
    with patch.object(model.tokenizer, "_tokenizer", backend):
        start_time = time.process_time()
        batches = iterate_token_batches(model, Corpus(options.data), origin, options.tokens)
        token_count = sum(int(batch.attention_mask.numpy()[:, 1:].sum()) for batch in batches)
        seconds = time.process_time() - start_time
    return {
        "tokens": token_count,
        "tokens_per_cpu_second": token_count / seconds,
        "parallel_microseconds_per_token": 1e6 * backend.seconds / token_count,
        "serial_microseconds_per_token": 1e6 * (seconds - backend.seconds) / token_count,
    }


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as directory:
        if options.memory:
            results = benchmark_memory(options, Path(directory))
        elif options.tokenization:
            results = benchmark_tokenization(options)
        elif options.data == "self":
            results = benchmark_generation(options)
        else:
            results = benchmark_speed(options, Path(directory))
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))


if __name__ == "__main__":
    main(tyro.cli(Options))
