import gzip
import struct

import datasets
import pytest
import torch
from PIL import Image

from sae.errors import InputError
from sae.mnist.data import Digits

GZIPPED_IMAGES = "train-images-idx3-ubyte.gz"
RAW_IMAGES = "t10k-images-idx3-ubyte"
RAW_LABELS = "t10k-labels-idx1-ubyte"


def assert_digits_equal(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


def test_idx_files_load_gzipped_or_not(idx_directory, digits):
    assert_digits_equal(Digits.load(idx_directory), digits)


def test_files_decompressed_or_renamed_by_browsers_and_archivers_load(idx_directory, digits):
    (idx_directory / GZIPPED_IMAGES).write_bytes(gzip.decompress((idx_directory / GZIPPED_IMAGES).read_bytes()))
    (idx_directory / RAW_IMAGES).rename(idx_directory / "t10k-images.idx3-ubyte")
    (idx_directory / RAW_LABELS).rename(idx_directory / RAW_LABELS.upper())
    assert_digits_equal(Digits.load(idx_directory), digits)


@pytest.mark.parametrize(
    ("file_name", "modify_content", "expected_message"),
    [
        (RAW_IMAGES, lambda content: b"", "truncated"),
        (RAW_IMAGES, lambda content: content[:9], "truncated"),
        (RAW_IMAGES, lambda content: content[:-1], "truncated"),
        (RAW_IMAGES, lambda content: content + b"\0", "holds more than"),
        (RAW_IMAGES, lambda content: b"<html>Forbidden</html>", "not an IDX file of images"),
        (RAW_IMAGES, lambda content: struct.pack(">4I", 0x803, 2**31, 28, 28), "the limit is"),
        (GZIPPED_IMAGES, lambda content: content[: len(content) // 2], "truncated"),
        (GZIPPED_IMAGES, lambda content: content[:-4], "truncated"),
        (GZIPPED_IMAGES, lambda content: content[:500] + bytes(50) + content[550:], "damaged"),
        (RAW_LABELS, lambda content: struct.pack(">2I", 0x801, 3) + bytes(3), "397 images but .* 3 labels"),
    ],
)
def test_an_invalid_file_raises_one_line_with_its_name(idx_directory, file_name, modify_content, expected_message):
    path = idx_directory / file_name
    path.write_bytes(modify_content(path.read_bytes()))
    with pytest.raises(InputError, match=expected_message) as error:
        Digits.load(idx_directory)
    assert file_name in str(error.value)
    assert "\n" not in str(error.value)


def test_a_missing_file_or_directory_is_named(idx_directory):
    (idx_directory / RAW_LABELS).unlink()
    with pytest.raises(InputError, match=f"has no {RAW_LABELS}"):
        Digits.load(idx_directory)
    with pytest.raises(InputError, match="is not a directory"):
        Digits.load(idx_directory / RAW_IMAGES)


@pytest.mark.parametrize(
    ("field", "modify_tensor", "expected_message"),
    [
        ("test", lambda x: x[:, :7], r"\[8, 8\], test images \[7, 8\]"),
        ("test", lambda x: x[:0], "shape"),
        ("train", lambda x: x[:1].repeat(1, 32, 32), "65,536 pixels; the limit is"),
        ("test", lambda x: x * 255, r"pixels in \[0, 1\]"),
        ("train", lambda x: x * torch.nan, r"pixels in \[0, 1\]"),
        ("train", lambda x: x * 0, "all the same"),
        ("train_labels", lambda y: y * 0, "one class"),
        ("train_labels", lambda y: y[1:], "1400 training images but 1399"),
    ],
)
def test_invalid_arrays_are_rejected(digits, field, modify_tensor, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Digits(**vars(digits) | {field: modify_tensor(getattr(digits, field))})


def test_arrays_of_any_float_type_become_fp32_tensors(digits):
    arrays = (
        digits.train.double().numpy(),
        digits.train_labels.numpy(),
        digits.test.double(),
        digits.test_labels.tolist(),
    )
    assert_digits_equal(Digits(*arrays), digits)


def test_the_hub_gives_the_same_images_as_the_files(digits, monkeypatch):
    def create_split(images, labels):
        pil_images = [Image.fromarray(image) for image in (images * 255).round().byte().numpy()]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        return datasets.Dataset.from_dict({"image": pil_images, "label": labels.tolist()}, features)

    expected = Digits(*(tensor[:50] for tensor in vars(digits).values()))
    dataset = datasets.DatasetDict(
        train=create_split(expected.train, expected.train_labels),
        test=create_split(expected.test, expected.test_labels),
    )
    monkeypatch.setattr(datasets, "load_dataset", {"ylecun/mnist": dataset}.get)
    assert_digits_equal(Digits.load(), expected)


def test_a_failed_download_suggests_the_data_flag(monkeypatch):
    def raise_connection_error(name):
        raise ConnectionError("no route\nsecond line")

    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    with pytest.raises(InputError, match=r"\(no route\); pass --data"):
        Digits.load()
