import pytest
import torch

from sae import SAE


@pytest.fixture
def x():
    return 2 * torch.randn(40, 12) + 0.7


@pytest.fixture(scope="session")
def assert_published_outputs(assert_outputs):
    def convert_and_assert_outputs(published, x, expected_codes, expected_output):
        assert_outputs(SAE.from_weights(published.convert_to_raw_units(None)), x, expected_codes, expected_output)

    return convert_and_assert_outputs


@pytest.fixture(scope="session")
def get_origin_fields():
    return lambda published: (published.model, published.layer, published.site, published.context)
