import gzip
import struct

import pytest
import torch
from sklearn.datasets import load_digits

from sae.mnist.data import Digits


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 8 x 8 digits, quantized to 256 grey levels."""
    dataset = load_digits()
    images = (torch.tensor(dataset.images).float() * 255 / 16).round() / 255
    labels = torch.tensor(dataset.target)
    return Digits(images[:1400], labels[:1400], images[1400:], labels[1400:])


def write_idx_file(path, array):
    content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.byte().numpy().tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def idx_directory(tmp_path, digits):
    """The training files are gzipped, and the test files are not."""
    directory = tmp_path / "idx"
    directory.mkdir()
    write_idx_file(directory / "train-images-idx3-ubyte.gz", (digits.train * 255).round())
    write_idx_file(directory / "train-labels-idx1-ubyte.gz", digits.train_labels)
    write_idx_file(directory / "t10k-images-idx3-ubyte", (digits.test * 255).round())
    write_idx_file(directory / "t10k-labels-idx1-ubyte", digits.test_labels)
    return directory
