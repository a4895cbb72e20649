"""sparsescope inside another program. Each scenario needs a process whose global state no other test has touched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_scenario(name, *args):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    for variable in ("WANDB_ERROR_REPORTING", "WANDB_SERVICE", "DISABLE_SAFETENSORS_CONVERSION"):
        environment.pop(variable, None)
    command = [sys.executable, __file__, name, *map(str, args)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_encodes_after_its_parent_has():
    run_scenario("encode_in_forked_workers")


def test_a_whole_session_ignores_torch_defaults_and_changes_no_global_state(tiny_model, corpus, tmp_path):
    run_scenario("run_session_under_other_defaults", tiny_model, corpus, tmp_path)


def test_outside_linux_the_kernels_load_no_second_openmp_runtime():
    run_scenario("encode_as_on_macos")


def test_training_ignores_the_callers_autocast():
    import torch

    from sae import train

    x = torch.randn(2000, 16, generator=torch.Generator().manual_seed(0))
    expected = train(x, l0=4, width=32, tokens=4000)
    with torch.autocast("cpu", torch.bfloat16):
        assert train(x, l0=4, width=32, tokens=4000).W_dec.equal(expected.W_dec)


def create_dictionary_and_inputs():
    import torch

    from sae import SAE

    torch.manual_seed(0)
    weight = torch.randn(512, 64)
    return SAE(weight, torch.full((512,), -16.0), weight, torch.zeros(64)).requires_grad_(False), torch.randn(2000, 64)


def reconstruct_inputs(_):
    sae, x = create_dictionary_and_inputs()
    return sae(x).numpy()


def encode_in_forked_workers():
    import multiprocessing

    expected = reconstruct_inputs(None)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (actual,) = pool.map_async(reconstruct_inputs, [None]).get(timeout=400)
    assert expected.any() and abs(actual - expected).max() <= 1e-5 * abs(expected).max()


def encode_as_on_macos():
    import numba

    import sae.jit

    sae.jit.sys = type("System", (), {"platform": "darwin"})
    assert reconstruct_inputs(None).any()
    assert numba.threading_layer() == "workqueue"
    assert numba.config.THREADING_LAYER == "default"


def run_session_under_other_defaults(model_directory, corpus_path, output_directory):
    import csv
    import random

    import numba
    import numpy as np
    import rich.style  # noqa: F401 - importing these libraries draws a random number, or sets environment variables
    import sklearn  # noqa: F401
    import torch
    import transformers.models.gpt2.modeling_gpt2

    def read_global_state():
        return {
            "environment": dict(os.environ),
            "csv": csv.field_size_limit(),
            "threads": (torch.get_num_threads(), numba.get_num_threads()),
            "random": random.getstate(),
            "numpy.random": np.random.get_state()[1].tolist(),
            "torch.random": torch.get_rng_state().tolist(),
            "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
            "logging": transformers.logging.get_verbosity(),
        }

    def run_session(name):
        from sae import Scope, train

        run = Path(output_directory) / name
        train(model=model_directory, layer=0, data=table_path, context=32, tokens=6000, width=64, l0=4, out=run)
        scope = Scope.load(run)
        feature = scope.search("the cat")[0].id
        with scope.splice_reconstruction():
            logits = scope.model(torch.tensor([[0, 5, 9]], device="cpu")).logits
        return [
            scope.sae.W_dec.tolist(),
            logits.tolist(),
            scope.evaluate(texts[:20]),
            list(scope.inspect(texts[0])),
            scope.generate("The", clamp={feature: 3.0}, seed=0, max_new_tokens=4),
            scope.attribute("The cat sees", " the"),
            scope.probe(texts[:40], [len(text) % 2 for text in texts[:40]]).results,
        ]

    texts = Path(corpus_path).read_text(encoding="utf-8").splitlines()
    table_path = Path(output_directory) / "corpus.csv"
    with table_path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    numba.get_num_threads()
    torch.set_num_threads(1)
    initial_state = read_global_state()
    expected = run_session("default")
    for name, value in read_global_state().items():
        assert value == initial_state[name], name
    for dtype, device in ((torch.float16, "meta"), (torch.float64, "cpu")):
        torch.set_default_dtype(dtype)
        torch.set_default_device(device)
        assert run_session(str(dtype)) == expected
        assert torch.get_default_dtype() == dtype


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
