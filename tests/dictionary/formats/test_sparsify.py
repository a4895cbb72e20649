import json

import pytest
import torch

from sae import InputError
from sae.dictionary.formats.detection import read_published_dictionary


def save_sparse_coder(directory, **settings):
    sparsify = pytest.importorskip("sparsify")
    coder = sparsify.SparseCoder(12, sparsify.SparseCoderConfig(expansion_factor=4, k=6, **settings))
    for parameter in coder.requires_grad_(False).parameters():
        parameter.normal_()
    coder.save_to_disk(directory)
    return coder


@pytest.mark.parametrize(
    ("module", "transcode", "site"),
    [("layers.6", False, "resid"), ("h.6.mlp/seed1", False, "mlp"), ("layers.6.mlp", True, "transcoder")],
)
def test_outputs_equal_sparsify(assert_published_outputs, get_origin_fields, tmp_path, x, module, transcode, site):
    coder = save_sparse_coder(tmp_path / module, transcode=transcode)
    (tmp_path / "config.json").write_text(json.dumps({"model": "a/b", "ctx_len": 512}))
    published = read_published_dictionary(tmp_path / module / "sae.safetensors")
    assert get_origin_fields(published) == ("a/b", 6, site, 512)
    values, latents, _ = coder.encode(x)
    codes = torch.zeros(40, 48).scatter(1, latents, values)
    assert_published_outputs(published, x, codes, codes @ coder.W_dec + coder.b_dec)


@pytest.mark.parametrize(("key", "value"), [("activation", "groupmax"), ("skip_connection", True)])
def test_variants_other_than_topk_are_refused(tmp_path, key, value):
    save_sparse_coder(tmp_path, **{key: value})
    with pytest.raises(InputError, match=f"{key} is"):
        read_published_dictionary(tmp_path / "sae.safetensors")
