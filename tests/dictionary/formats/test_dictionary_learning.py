import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sae import InputError
from sae.dictionary.formats.detection import read_published_dictionary

FIXTURES = Path(__file__).parents[2] / "fixtures" / "dictionary_learning"


def load_expected_outputs(trainer):
    """The input, then the codes and the output that the library gave for it."""
    expected = load_file(FIXTURES / "expected.safetensors")
    return expected["x"], expected[f"{trainer}.codes"], expected[f"{trainer}.output"]


@pytest.mark.parametrize("trainer", ["standard", "gdm", "jumprelu", "top_k", "batch_top_k", "matryoshka_batch_top_k"])
def test_outputs_equal_dictionary_learning(assert_published_outputs, get_origin_fields, trainer):
    published = read_published_dictionary(FIXTURES / trainer / "ae.pt")
    assert get_origin_fields(published) == ("EleutherAI/pythia-70m", 3, "resid", None)
    assert_published_outputs(published, *load_expected_outputs(trainer))


def test_two_linear_layers_do_not_subtract_b_dec(assert_published_outputs, get_origin_fields, tmp_path, x):
    layers = torch.nn.ModuleDict({"encoder": torch.nn.Linear(12, 48), "decoder": torch.nn.Linear(48, 12)})
    path = tmp_path / "mlp_out_layer2" / "ae.pt"
    path.parent.mkdir()
    torch.save(layers.state_dict(), path)
    published = read_published_dictionary(path)
    codes = layers.encoder(x).relu()
    assert get_origin_fields(published) == (None, 2, "mlp", None)
    assert_published_outputs(published, x, codes, layers.decoder(codes))


def test_an_unfinished_run_is_rescaled(assert_published_outputs, tmp_path):
    shutil.copy(FIXTURES / "batch_top_k" / "config.json", tmp_path)
    state = torch.load(FIXTURES / "batch_top_k" / "ae.pt", weights_only=True)
    state |= {name: state[name] / 7.5 for name in ("encoder.bias", "b_dec", "threshold")}
    torch.save({"step": 9, "ae": state, "norm_factor": 7.5}, tmp_path / "ae.pt")
    assert_published_outputs(read_published_dictionary(tmp_path / "ae.pt"), *load_expected_outputs("batch_top_k"))


@pytest.mark.parametrize(
    ("class_name", "message"), [(None, "TopK or BatchTopK"), ("BatchTopKSAE", "set a threshold"), ("Novel", "'Novel'")]
)
def test_an_undetermined_architecture_is_refused(tmp_path, class_name, message):
    state = torch.load(FIXTURES / "batch_top_k" / "ae.pt", weights_only=True)
    torch.save(state | {"threshold": torch.tensor(-1.0)}, tmp_path / "ae.pt")
    (tmp_path / "config.json").write_text(json.dumps({"trainer": {"dict_class": class_name}}))
    with pytest.raises(InputError, match=message):
        read_published_dictionary(tmp_path / "ae.pt")


def test_a_dictionary_of_a_module_input_has_no_site(get_origin_fields, tmp_path):
    shutil.copytree(FIXTURES / "top_k", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"buffer": {"io": "in", "ctx_len": 64}}))
    published = read_published_dictionary(tmp_path / "ae.pt")
    assert get_origin_fields(published) == ("EleutherAI/pythia-70m", None, None, 64)
