"""The cost of each command but `train` and `harvest`, and of its Python call, at a small size and at ten times that.

python -m benchmarks.commands RUN TEXT LABELLED MNIST [--only eval probe]
"""

import csv
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmarks.timing import measure_python_process, time_call
from sae import Scope, import_run
from sae.mnist.family import compare
from sae.text.records import read_records
from sae.text.source import TextSource

SMALL_SIZES = {
    "eval": (1200, "tokens"),
    "features": (6000, "tokens"),
    "search": (20, "words"),
    "steer": (20, "new tokens"),
    "sweep": (3, "new tokens"),
    "probe": (150, "texts"),
    "import": (2048, "tokens"),
    "mnist": (1, "epochs"),
}
PROMPT = "I went to"
FEATURE_ID = 1
CLAMP_VALUE = 10.0
OUTPUT_DIRECTORIES = map("out-{}".format, count())


class Workload(NamedTuple):
    """A command's arguments, and the equivalent Python call."""

    arguments: list[object]
    function: Callable[[], object]


def create_workload(name: str, size: int, scope: Scope, text: Path, labelled: Path, mnist: Path) -> Workload:
    run = scope.run
    steer_arguments = ["steer", run, "--prompt", PROMPT, "--max-new-tokens", size]
    match name:
        case "eval":
            return Workload(["eval", run, "--data", text, "--tokens", size], lambda: scope.evaluate(text, size))
        case "features":
            return Workload(["features", run, "--data", text, "--tokens", size], lambda: scope.index(text, size))
        case "search":
            query = " ".join(islice((word for document in TextSource(str(text)) for word in document.split()), size))
            return Workload(["features", run, f"--search={query}"], lambda: scope.search(query))
        case "steer":  # greedy, so that the text does not end early
            generate_text = partial(scope.generate, PROMPT, max_new_tokens=size, temperature=0)
            return Workload(
                [*steer_arguments, "--clamp", f"{FEATURE_ID}={CLAMP_VALUE}", "--temperature", 0],
                lambda: [generate_text({FEATURE_ID: CLAMP_VALUE}), generate_text()],
            )
        case "sweep":
            return Workload(
                [*steer_arguments, "--sweep", FEATURE_ID, "--strengths", CLAMP_VALUE],
                lambda: scope.sweep(FEATURE_ID, PROMPT, [CLAMP_VALUE], max_new_tokens=size),
            )
        case "probe":
            rows = (cells for _, cells in islice(read_records(labelled, ["text", "label"]), size))
            with Path("texts.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["text", "label"], *rows])
            return Workload(["probe", run, "--train", "texts.csv"], lambda: scope.probe("texts.csv"))
        case "import":
            return Workload(
                ["import", run, "--out", next(OUTPUT_DIRECTORIES), "--tokens", size],
                lambda: import_run(run, next(OUTPUT_DIRECTORIES), tokens=size),
            )
        case _:
            return Workload(
                ["mnist", "--out", next(OUTPUT_DIRECTORIES), "--data", mnist, "--variants", "vae", "--epochs", size],
                lambda: compare(next(OUTPUT_DIRECTORIES), mnist, wandb=False, variants=["vae"], epochs=size),
            )


def measure_workload(workload: Workload) -> list[str]:
    """The command's seconds and peak MiB, and the call's seconds, formatted."""
    cost = measure_python_process("-m", "sae", *map(str, workload.arguments))
    return [f"{cost.seconds:,.1f}", f"{cost.peak_mebibytes:,.0f}", f"{time_call(workload.function):,.2f}"]


def main(run: Path, text: Path, labelled: Path, mnist: Path, /, only: tuple[str, ...] = tuple(SMALL_SIZES)) -> None:
    """RUN has an index, and is only read. LABELLED has `text` and `label`, and MNIST is a directory of IDX files."""
    run = run.resolve()
    data_paths = [path.resolve() for path in (text, labelled, mnist)]
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])
    print("| | input | command, s | its peak, MiB | Python call, s |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        shutil.copytree(run, "run", ignore=shutil.ignore_patterns("wandb", "dashboard"))
        scope = Scope.load("run")
        for name in only:
            size, unit = SMALL_SIZES[name]
            small_workload = create_workload(name, size, scope, *data_paths)
            small_workload.function()  # loads the model and compiles the kernels
            small_results = measure_workload(small_workload)
            large_results = measure_workload(create_workload(name, 10 * size, scope, *data_paths))
            cells = [f"{small} / {large}" for small, large in zip(small_results, large_results, strict=True)]
            print(f"| {name} | {size:,} / {10 * size:,} {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
