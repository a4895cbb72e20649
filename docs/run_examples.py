"""Run the Python examples of the README and the docs, on a small dictionary of the real GPT-2: `make examples`.

This downloads the model, so it is not among the tests. Given a directory, it runs the manual of that checkout.
"""

import os
import re
import struct
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from scipy.ndimage import zoom
from sklearn.datasets import load_digits

from sae import train


def write_digits(directory: Path) -> None:
    """Write scikit-learn's digits at MNIST's size and in its file format."""
    digits = load_digits()
    images = zoom(digits.images * 255 / 16, (1, 3.5, 3.5), order=1)
    directory.mkdir()
    for split, rows in ("train", slice(1400)), ("t10k", slice(1400, None)):
        for kind, array in ("images", images[rows]), ("labels", digits.target[rows]):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (directory / f"{split}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.astype("uint8").tobytes())


def run_examples(root: Path) -> None:
    paths = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    pages = {path: path.read_text(encoding="utf-8") for path in paths}
    os.environ["WANDB_MODE"] = "offline"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_digits(Path("mnist"))
        paragraphs = [paragraph for text in pages.values() for paragraph in text.split("\n\n")]
        train(model="openai-community/gpt2", layer=5, data=paragraphs, tokens=20_000, width=1024, out="runs/gpt2")
        for path, text in pages.items():
            namespace = {}
            for code in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
                exec(compile(code, str(path), "exec"), namespace)
                print(f"ran an example of {path.name}", flush=True)


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else Path(__file__).resolve().parents[1])
