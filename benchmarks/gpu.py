"""The CUDA tests and every GPU benchmark, with no network, no `datasets` and no `wandb`.

python -m benchmarks.gpu [--no-tests]

Steps run on a planted dictionary, and the model is a randomly initialized GPT-2.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.planted import PlantedDictionary
from benchmarks.step import StepShape, compare_step_times
from benchmarks.timing import time_call
from sae import Scope, train
from sae.harvest.stream import create_array_stream

TEST_PATHS = ["tests/kernels/test_kernels.py", "tests/training/test_step.py", "tests/training/test_trainer.py"]
VOCABULARY = [f"w{index}" for index in range(50_257)]
TRAINING_TOKENS = 2_000_000


def print_throughput(label: str, token_count: int, function: Callable[[], object]) -> None:
    print(f"  {label:<44}{token_count / time_call(function):12,.0f} tokens/s", flush=True)


def save_random_gpt2(directory: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    special_token = VOCABULARY[-1]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, special_token))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=special_token, eos_token=special_token)
    tokenizer.save_pretrained(directory)
    GPT2LMHeadModel(GPT2Config()).save_pretrained(directory)


def benchmark_commands(directory: Path) -> None:
    model_directory = directory / "model"
    run_directory = directory / "run"
    save_random_gpt2(model_directory)
    sequences = (50_000 ** torch.rand(4000, 600)).long().tolist()  # Zipf's law
    texts = [" ".join(VOCABULARY[token_id] for token_id in sequence) for sequence in sequences]
    labels = [sequence[0] > 200 for sequence in sequences[:200]]
    print("a randomly initialized GPT-2, block 5, width 6144")
    print_throughput(
        "train from text, with evaluation and index",
        TRAINING_TOKENS,
        lambda: train(
            out=run_directory, model=model_directory, layer=5, data=texts, tokens=TRAINING_TOKENS, wandb=False
        ),
    )
    scope = Scope.load(run_directory)
    scope.generate(texts[0][:40], max_new_tokens=2)  # loads the model
    print_throughput("evaluate", 200_000, lambda: scope.evaluate(texts, tokens=200_000))
    print_throughput("probe", 120_000, lambda: scope.probe(texts[:200], labels))
    print_throughput(
        "generate with a clamp, one prompt", 100, lambda: scope.generate("w1", clamp={0: 5.0}, max_new_tokens=100)
    )


def benchmark_steps(device: torch.device) -> None:
    planted = PlantedDictionary(768, 16_384, 40, hard=True, device="cuda")
    # On the host, like a store. Reading rows from the GPU would synchronize with the queued steps.
    stream = create_array_stream(planted.sample_activations(1 << 20).half().cpu())
    del planted
    for width in (12288, 65536):
        compare_step_times(stream, StepShape(width), ("autocast", "compiled", "dense", "product"), device)
    for arch in ("topk", "batchtopk", "jumprelu", "matryoshka"):
        compare_step_times(stream, StepShape(arch=arch), ("autocast",), device)


def run_cuda_tests() -> None:
    command = [sys.executable, "-m", "pytest", "-q", *(["-n", "8"] if find_spec("xdist") else [])]
    for selection in (TEST_PATHS, ["-k", "cuda or gpu"]):
        subprocess.run([*command, *selection], cwd=Path(__file__).parents[1], check=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    if "--no-tests" not in sys.argv:
        run_cuda_tests()
    device = torch.device("cuda", 0)
    print(torch.cuda.get_device_name(device), "torch", torch.__version__)
    benchmark_steps(device)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_commands(Path(directory))


if __name__ == "__main__":
    main()
