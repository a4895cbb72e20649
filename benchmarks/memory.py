"""The peak memory of `sae train` on a CPU, at 1x and 10x the tokens.

python -m benchmarks.memory ACTIVATIONS [--data TEXT]
"""

import tyro

from benchmarks.timing import measure_train_command


def main(activations: str, /, data: str | None = None) -> None:
    """With `data`, also measure training from text, at GPT-2's first block."""
    sources = {"stored": ["--activations", activations]}
    if data:
        sources["live"] = ["--model=openai-community/gpt2", "--layer=0", "--data", data]
    for name, flags in sources.items():
        for token_count in (100_000, 1_000_000):
            cost = measure_train_command(*flags, f"--tokens={token_count}", "--batch-size=1024", "--no-wandb")
            print(f"{name:<8}{token_count:>10,} tokens{cost.peak_mebibytes:8,.0f} MiB", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
