"""Conversion and validation of the settings in a call or a file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from sae import InputError, TrainConfig
from sae.run_config import RunConfig, read_config, validate_settings


def test_values_take_the_type_of_their_setting():
    settings = {"L0": "8", "tokens": 1e6, "width": np.int64(64), "layer": " 5", "--arch": "TopK", "wandb": "false"}
    settings |= {"device": torch.device("cpu"), "out": Path("a b"), "learning-rate": np.float32(0.5), "l1": None}
    expected = {"l0": 8.0, "tokens": 10**6, "width": 64, "layer": 5, "arch": "topk", "wandb": False}
    expected |= {"device": "cpu", "out": "a b", "learning_rate": 0.5}
    assert repr(validate_settings(settings.items(), "the call")) == repr(expected)


def test_a_torch_dataset_and_a_gpu_index_are_interpreted_as_torch_does():
    batches = torch.utils.data.TensorDataset(torch.zeros(3, 8, 4))  # iterable, though it has no __iter__
    assert validate_settings([("activations", batches), ("device", 1)], "the call") == {
        "activations": batches,
        "device": "cuda:1",
    }


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("l0", "many", "a number"),
        ("l0", True, "a number"),
        ("width", [64], "a whole number"),
        ("layer", 1.5, "a whole number"),
        ("tokens", float("inf"), "a whole number"),
        ("resume", "maybe", "true or false"),
        ("artifact", None, "true or false"),
        ("site", 3, "one of resid, mlp"),
        ("model", ["gpt2"], "a name or a path"),
        ("model", torch.nn.Identity(), "a name or a path"),
        ("data", False, "a name or a path"),
        ("model", b"gpt2", "a name or a path"),
        ("column", 1.0, "a name or a path"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(name, value, expected):
    with pytest.raises(InputError, match=f"the call: {name} must be {expected}"):
        validate_settings([(name, value)], "the call")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 1.5}, "batch-size must be a whole number, got 1.5"),
        ({"arch": "gated"}, "arch must be one of l1, topk, batchtopk, jumprelu, matryoshka, got 'gated'"),
        ({"l0": "many"}, "l0 must be a number, got 'many'"),
        ({"seed": None}, "seed must be a whole number, got None"),
    ],
)
def test_train_config_names_a_value_of_the_wrong_type_in_one_line(settings, message):
    with pytest.raises(InputError) as raised:
        TrainConfig(**settings)
    assert str(raised.value) == message


def test_train_config_converts_its_values():
    config = TrainConfig(tokens=1e6, width=np.int64(64), device=torch.device("cpu"))
    assert repr([config.tokens, config.width, config.device]) == "[1000000, 64, 'cpu']"


def test_the_help_text_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "sae", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--learning-rate" in process.stdout
    assert "tyro" in imported_modules and "torch" not in imported_modules


def test_yaml_values_are_parsed_from_their_source_text(tmp_path):
    (tmp_path / "a.yml").write_text("layer: 010\ndata-config: 1.10\ncolumn: no\nout: 2024-01-01\nl1:\nwidth: ~\n")
    assert read_config(tmp_path / "a.yml") == {"layer": 10, "data_config": "1.10", "column": "no", "out": "2024-01-01"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", b"l0: 4\nl0: 8\n", "sets l0 twice"),
        ("a.yaml", b"l0 = 4\n", "settings such as"),
        ("a.yaml", b"data: [a.txt, b.txt]\n", "data holds a list"),
        ("a.yaml", b"l0: !!python/object/apply:float ['4']\n", "l0 holds a list"),
        ("a.yaml", "l0: 4\n".encode("utf-16"), "not UTF-8"),
        ("a.toml", b"[train]\nl0 = 4\n", "train holds a list or a section"),
        ("a.toml", b"data_config = 1.10\n", "data_config must be a name"),
        ("a.json", b"{}", "not a .toml"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_config(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'layer = "all"\nsite = ["resid", "MLP"]\nl0 = [16, 32]\n'),
        ("a.yaml", "layer: all\nsite:\n  - resid\n  - MLP\nL0: [16, 3.2e1]\n"),
    ],
)
def test_a_config_file_takes_the_lists_of_a_suite(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_config(tmp_path / name) == {"layer": "all", "site": ["resid", "mlp"], "l0": [16.0, 32.0]}


@pytest.mark.parametrize("layers", [[0, "1"], (0, 1), range(2), np.arange(2), torch.arange(2)], ids=repr)
def test_any_sequence_of_layers_becomes_a_list_of_integers(layers):
    assert repr(validate_settings([("layer", layers)], "the call")) == "{'layer': [0, 1]}"


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("l0", [], "distinct"),
        ("l0", [4, 4.0], "distinct"),
        ("layer", [0, None], "distinct"),
        ("layer", [0, "all"], "a whole number"),
        ("site", [["mlp"]], "one of resid"),
    ],
)
def test_an_invalid_list_is_refused(name, values, cause):
    with pytest.raises(InputError, match=f"the call: {name} must .*{cause}"):
        validate_settings([(name, values)], "the call")


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "configs").iterdir()), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    assert RunConfig(**read_config(path)).model
