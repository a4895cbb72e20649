"""Labelled images, from the hub or from a directory of IDX files."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sae.errors import InputError

HUB_DATASET = "ylecun/mnist"
GZIP_MAGIC = b"\x1f\x8b"
MAX_FILE_BYTES = 1 << 30  # decompressed; MNIST's largest file has 47 MB
MAX_IMAGE_PIXELS = 128 * 128  # PCA holds a square matrix of this side

Split = tuple[np.ndarray, np.ndarray]
"""Images [n, height, width] as bytes, and labels [n]."""


@dataclass(frozen=True)
class Digits:
    """Labelled training and test images of one size. Arrays and lists are converted to tensors on the CPU.

    Attributes:
        train: Training images [n, height, width], floats in [0, 1], of at most 16,384 pixels each.
        train_labels: Their integer labels [n], of at least two classes.
        test: Test images [m, height, width], floats in [0, 1].
        test_labels: Their integer labels [m].

    Raises:
        InputError: If the shapes disagree, a pixel is out of range, or the training images are all the same.
    """

    train: Tensor
    train_labels: Tensor
    test: Tensor
    test_labels: Tensor

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            dtype = torch.long if name.endswith("labels") else torch.float32
            object.__setattr__(self, name, torch.as_tensor(value).to("cpu", dtype))
        _validate_split("training", self.train, self.train_labels)
        _validate_split("test", self.test, self.test_labels)
        if self.train.shape[1:] != self.test.shape[1:]:
            raise InputError(
                f"training images are {list(self.train.shape[1:])}, test images {list(self.test.shape[1:])}"
            )
        if len(self.train_labels.unique()) < 2:
            raise InputError("train_labels has only one class; expected at least two")
        if not (self.train != self.train[0]).any():
            raise InputError("the training images are all the same")

    @classmethod
    def load(cls, directory: str | Path | None = None) -> "Digits":
        """Read MNIST.

        Args:
            directory: A directory with the four IDX files, gzipped or not. Default: download MNIST from the hub.

        Returns:
            The images, scaled to [0, 1], and their labels.

        Raises:
            InputError: If a file is missing or damaged, or the download fails.
        """
        if directory is None:
            splits = _download_splits()
        else:
            splits = [_read_split(Path(directory).expanduser(), prefix) for prefix in ("train", "t10k")]
        train, test = ((torch.tensor(images) / 255, torch.tensor(labels)) for images, labels in splits)
        return cls(*train, *test)


def require_pixel_range(images: Tensor) -> None:
    if images.numel() and not 0 <= images.min() <= images.max() <= 1:
        raise InputError(f"expected pixels in [0, 1], got {images.min():g} to {images.max():g}")


def _validate_split(name: str, images: Tensor, labels: Tensor) -> None:
    if images.ndim != 3 or not images.numel():
        raise InputError(f"expected {name} images of shape [n, height, width], got {list(images.shape)}")
    if images[0].numel() > MAX_IMAGE_PIXELS:
        raise InputError(f"the {name} images have {images[0].numel():,} pixels; the limit is {MAX_IMAGE_PIXELS:,}")
    if labels.shape != images.shape[:1]:
        raise InputError(f"there are {len(images)} {name} images but {labels.numel()} {name} labels")
    require_pixel_range(images)


def _read_split(directory: Path, prefix: str) -> Split:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; expected one with MNIST's four IDX files")
    images_path = _find_idx_file(directory, f"{prefix}-images-idx3-ubyte")
    labels_path = _find_idx_file(directory, f"{prefix}-labels-idx1-ubyte")
    images = _read_idx_file(images_path, 3)
    labels = _read_idx_file(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(f"{images_path} has {len(images):,} images but {labels_path.name} has {len(labels):,} labels")
    return images, labels


def _find_idx_file(directory: Path, name: str) -> Path:
    for path in sorted(directory.iterdir()):
        # Some archivers extract train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
        if path.is_file() and path.name.lower().removesuffix(".gz").replace(".", "-") == name:
            return path
    raise InputError(f"{directory} has no {name} or {name}.gz")


def _read_idx_file(path: Path, dimension_count: int) -> np.ndarray:
    """An array of unsigned bytes. Gzip is detected by content, since browsers decompress and keep the suffix."""
    header_size = 4 + 4 * dimension_count
    with path.open("rb") as raw_file:
        file = gzip.open(raw_file) if raw_file.peek(2)[:2] == GZIP_MAGIC else raw_file  # noqa: SIM115
        try:
            header = file.read(header_size)
            if len(header) < header_size:
                raise InputError(f"{path} is truncated: expected a header of {header_size} bytes, got {len(header)}")
            if header[:4] != bytes([0, 0, 8, dimension_count]):
                raise InputError(f"{path} is not an IDX file of {'images' if dimension_count == 3 else 'labels'}")
            shape = struct.unpack(f">{dimension_count}I", header[4:])
            expected_size = math.prod(shape)
            if expected_size > MAX_FILE_BYTES:
                raise InputError(f"{path} declares {expected_size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
            body = file.read(expected_size + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None
    if len(body) < expected_size:
        raise InputError(f"{path} is truncated: expected {expected_size:,} bytes, got {len(body):,}")
    if len(body) > expected_size:
        raise InputError(f"{path} is damaged: it holds more than the {expected_size:,} bytes that it declares")
    return np.frombuffer(body, np.uint8).reshape(shape)


def _download_splits() -> list[Split]:
    import datasets

    try:
        dataset = datasets.load_dataset(HUB_DATASET).with_format("numpy")
    except Exception as error:  # the hub's client raises many unrelated types
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"cannot download {HUB_DATASET} from the hub ({cause}); pass --data, a directory of IDX files"
        ) from None
    return [(columns["image"], columns["label"]) for columns in (dataset["train"][:], dataset["test"][:])]
