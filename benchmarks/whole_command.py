"""`sae train` from process start to exit: for every block beside SAELens, or for one block beside another checkout.

python -m benchmarks.whole_command suite TEXT.parquet [--model EleutherAI/pythia-70m-deduped] [--tokens 1000000]
python -m benchmarks.whole_command release TEXT.parquet CHECKOUT [--tokens 1000000]

Ours also evaluates, indexes, writes the pages and logs to wandb offline.
A short run first fills the compilation caches.
"""

from contextlib import chdir
from pathlib import Path

import torch
import tyro

from benchmarks.timing import ProcessCost, measure_python_process, measure_train_command
from sae.models.precision import list_fast_precisions

WARM_UP_FLAGS = ("--tokens=32768", "--width=256", "--layer=0")  # the fewest tokens that compile every kernel


def print_comparison(cost: ProcessCost, peer_costs: dict[str, ProcessCost]) -> None:
    for name, (seconds, peak_mebibytes) in ({"sparsescope": cost} | peer_costs).items():
        print(f"{name:<28}{seconds:8.1f} s {seconds / cost.seconds:6.2f}x {peak_mebibytes:8,.0f} MiB", flush=True)


def compare_suite(text: str, /, model: str = "EleutherAI/pythia-70m-deduped", tokens: int = 1_000_000) -> None:
    """Every block, against SAELens in fp32, and with autocast where the CPU has bf16 instructions."""
    source_flags = ("--model", model, "--data", text)
    measure_train_command(*source_flags, *WARM_UP_FLAGS)
    cost = measure_train_command(*source_flags, "--layer=all", f"--tokens={tokens}")
    peer_flags: dict[str, list[str]] = {"SAELens, fp32": []}
    if list_fast_precisions(torch.device("cpu")):
        peer_flags["SAELens, autocast"] = ["--autocast"]
    peer_arguments = ("-m", "benchmarks.multi_runner", text, model, str(tokens))
    print_comparison(
        cost, {name: measure_python_process(*peer_arguments, *flags) for name, flags in peer_flags.items()}
    )


def compare_release(text: Path, checkout: Path, /, tokens: int = 1_000_000) -> None:
    """The README's command, against the same command in `checkout`."""
    source_flags = ("--model=openai-community/gpt2", "--data", str(text.resolve()))
    costs = []
    for directory in (Path(__file__).parents[1], checkout):
        with chdir(directory):  # `python -m sae` imports from the working directory
            measure_train_command(*source_flags, *WARM_UP_FLAGS)
            costs.append(measure_train_command(*source_flags, "--layer=5", f"--tokens={tokens}"))
    print_comparison(costs[0], {"the other checkout": costs[1]})


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"suite": compare_suite, "release": compare_release}, description=__doc__)
