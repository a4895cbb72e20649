import pytest

from sae.dictionary.formats.names import format_hook_names, parse_hook_point, resolve_model_alias
from sae.dictionary.origin import Origin


@pytest.mark.parametrize(
    ("hook", "target_hook", "hook_point"),
    [
        ("blocks.12.hook_resid_pre", None, (11, "resid")),
        ("layers.12", None, (12, "resid")),
        ("model.language_model.layers.12.output", None, (12, "resid")),
        ("transformer.h.3.attn", None, (3, "attn")),
        ("layers.3.attention", None, (3, "attn")),
        ("model.layers.3.post_feedforward_layernorm.output", None, (3, "mlp")),
        ("layers.3.pre_feedforward_layernorm.output", "layers.3.post_feedforward_layernorm.output", (3, "transcoder")),
        ("blocks.3.hook_resid_mid", None, None),
        ("blocks.3.attn.hook_z", None, None),
        ("blocks.3.mlp.hook_post", None, None),
        ("blocks.3.mlp.hook_in", None, None),
        ("layers.3.self_attn.o_proj.input", None, None),
        ("layers.3.mlp.down_proj", None, None),
        ("hook_embed", None, None),
        ("blocks.3.hook_mlp_in", "blocks.3.hook_mlp_out", None),
        ("blocks.3.ln2.hook_normalized", "blocks.3.hook_mlp_out", None),
        ("blocks.3.mlp.hook_in", "blocks.4.hook_mlp_out", None),
        ("layers.3.input", "layers.3", None),
    ],
)
def test_a_hook_name_parses_to_its_site_or_none(hook, target_hook, hook_point):
    assert parse_hook_point(hook, target_hook) == hook_point


@pytest.mark.parametrize("hook_point", [(-1, "resid"), (0, "resid"), (10, "mlp"), (2, "attn"), (2, "transcoder")])
def test_formatted_hook_names_round_trip(hook_point):
    assert parse_hook_point(*format_hook_names(Origin("m", *hook_point)).values()) == hook_point


def test_short_model_names_become_hub_ids():
    names = ["gpt2-small", "gemma-2-2b", "pythia-70m-deduped", "me/gemma-2"]
    expected = ["openai-community/gpt2", "google/gemma-2-2b", "EleutherAI/pythia-70m-deduped", "me/gemma-2"]
    assert list(map(resolve_model_alias, names)) == expected
