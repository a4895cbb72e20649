import datetime

import pytest
import torch

from sae import InputError
from sae.dictionary.formats.detection import read_published_dictionary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"saved": datetime.date(2024, 1, 1)}, "Python objects"),
        (torch.ones(3), "no state dict"),
        ({"state": {}}, "contains no dictionary"),
        ({"pre_bias": torch.ones(3), "activation": "Identity"}, "'Identity'"),
    ],
)
def test_unsupported_pickles_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        read_published_dictionary(tmp_path / "a.pt")


@pytest.mark.parametrize("name", ["ae.pt", "params.npz", "params.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04" + bytes(40)])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged.*download it again"):
        read_published_dictionary(tmp_path / name)
