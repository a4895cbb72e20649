import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.mnist.corruptions import CORRUPTIONS, corrupt_batch, drop_pixels, mask_squares
from sae.mnist.seeding import use_seed


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 30)] * 3), st.lists(st.sampled_from(list(CORRUPTIONS)), min_size=1, unique=True))
def test_corruption_gives_valid_images_and_does_not_mutate_its_input(shape, corruption_names):
    images = torch.rand(shape)
    original_images = images.clone()
    corrupted = corrupt_batch(images, corruption_names)
    clean_count = shape[0] // 8
    assert corrupted.shape == shape
    assert 0 <= corrupted.min() <= corrupted.max() <= 1
    assert images.equal(original_images)
    assert corrupted[:clean_count].equal(images[:clean_count])


def test_masked_pixels_form_whole_squares_of_4_by_4():
    mask = 1 - mask_squares(torch.ones(50, 28, 28))[:, None]
    corners = (F.avg_pool2d(mask, 4, stride=1) == 1).float()
    assert mask.any()
    assert mask.equal(F.max_pool2d(F.pad(corners, [3] * 4), 4, stride=1))


@pytest.mark.parametrize("corrupt_images", [drop_pixels, mask_squares])
def test_masking_zeroes_half_of_the_central_pixels(corrupt_images):
    with use_seed(0):
        assert corrupt_images(torch.ones(500, 28, 28))[:, 4:24, 4:24].mean() == pytest.approx(0.5, abs=0.03)
