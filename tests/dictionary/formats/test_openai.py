import pytest
import torch

from sae.dictionary.formats.detection import read_published_dictionary

SHAPES = {
    "pre_bias": 12,
    "latent_bias": 48,
    "stats_last_nonzero": 48,
    "encoder.weight": (48, 12),
    "decoder.weight": (12, 48),
}
TOPK_SETTINGS = {
    "activation": "TopK",
    "activation_state_dict": {"k": 5, "postact_fn": "ReLU"},
    "activation.k": 5,
    "activation.postact_fn": "ReLU",
}


@pytest.mark.parametrize(
    ("release", "site", "is_topk"), [("resid_post_mlp_v5_32k", "resid", True), ("resid_delta_mlp_v4", "mlp", False)]
)
def test_outputs_equal_the_openai_formula(
    assert_published_outputs, get_origin_fields, tmp_path, x, release, site, is_topk
):
    state = {name: torch.randn(shape) / 2 for name, shape in SHAPES.items()}
    path = tmp_path / "gpt2-small" / release / "autoencoders" / "8.pt"
    path.parent.mkdir(parents=True)
    torch.save(state | TOPK_SETTINGS if is_topk else state, path)
    published = read_published_dictionary(path)
    assert get_origin_fields(published) == ("openai-community/gpt2", 8, site, 64)

    mean = x.mean(1, keepdim=True) if is_topk else 0
    deviation = x.std(1, keepdim=True) if is_topk else 1
    inputs = (x - mean) / (deviation + 1e-5 * is_topk) - state["pre_bias"]
    pre_activations = inputs @ state["encoder.weight"].T + state["latent_bias"]
    codes = pre_activations.relu() * (pre_activations >= pre_activations.topk(5 if is_topk else 48).values[:, -1:])
    output = (codes @ state["decoder.weight"].T + state["pre_bias"]) * deviation + mean
    assert_published_outputs(published, x, codes, output)
