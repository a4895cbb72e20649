import pytest

from sae.errors import InputError
from sae.mnist.config import MnistConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("variants", ["gan"]),
        ("variants", []),
        ("corruptions", "blur"),
        ("latents", 0),
        ("latents", 10**6),
        ("epochs", -1),
        ("l0", 2000),
        ("width", 10**9),
        ("seed", -1),
    ],
)
def test_an_invalid_setting_is_rejected_by_name(name, value):
    with pytest.raises(InputError, match=name):
        MnistConfig(**{name: value})


def test_variants_are_deduplicated_and_ordered_and_dropout_implies_basic():
    assert MnistConfig(variants=["vae", "dropout", "vae"]).variants == ("basic", "dropout", "vae")
