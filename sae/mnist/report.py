"""The results as a text table and as an HTML page."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from sae.files import write_atomically
from sae.mnist.evaluation import FEW_SHOT_LABEL_COUNT
from sae.mnist.figures import CAPTIONS

# Each column's metric, title and format specification.
COLUMNS = [
    ("latents", "latents", "d"),
    ("test_mse", "error", ".4f"),
    ("pca_mse", "PCA's", ".4f"),
    ("lr", "LR", ".1%"),
    ("gnb", "NB", ".1%"),
    (f"lr_{FEW_SHOT_LABEL_COUNT}", f"LR {FEW_SHOT_LABEL_COUNT}", ".1%"),
    (f"gnb_{FEW_SHOT_LABEL_COUNT}", f"NB {FEW_SHOT_LABEL_COUNT}", ".1%"),
]
LEGEND = (
    "Error is the mean squared error per pixel on test images; PCA's uses as many components as the variant has active"
    " latents. LR and NB are the test accuracies of logistic regression and naive Bayes on the latents, with all labels"
    f" and with {FEW_SHOT_LABEL_COUNT}."
)


@dataclass(frozen=True)
class Report:
    """The results of `compare`. It prints as a table.

    Attributes:
        results: The object that `sae mnist --json` prints.
    """

    results: Mapping[str, Any]

    def format_table(self) -> pd.DataFrame:
        """A table of strings, with one row for the raw pixels and one per variant."""
        rows = []
        for name, metrics in {"pixels": self.results["pixels"], **self.results["variants"]}.items():
            values = metrics | metrics["accuracy"]
            cells = {title: format(values[key], spec) if key in values else "" for key, title, spec in COLUMNS}
            rows.append({"variant": name} | cells)
        return pd.DataFrame(rows)

    def format_notes(self) -> list[str]:
        """One sentence for each metric that only some variants have."""
        variants = self.results["variants"]
        notes = []
        for name, metrics in variants.items():
            if "corruptions" in metrics:
                gains = [f"{errors['gain']:.1f}x for {kind}" for kind, errors in metrics["corruptions"].items()]
                notes.append(f"{name} reduces the corrupted images' error {', '.join(gains)}")
            if name == "dropout":
                dropout_mse = metrics["mse_by_removed"]["0.25"]
                basic_mse = variants["basic"]["mse_by_removed"]["0.25"]
                notes.append(
                    f"dropout has an error of {dropout_mse:.4f} without a quarter of its latents, basic {basic_mse:.4f}"
                )
            if "l0" in metrics:
                notes.append(
                    f"{name} has {metrics['l0']:.1f} active latents per image, for a target of {metrics['l0_target']:g}"
                )
            if "negative_elbo" in metrics:
                notes.append(f"{name} has a negative ELBO of {metrics['negative_elbo']:.1f} nats on binarized images")
        return notes

    def __str__(self) -> str:
        table = self.format_table().set_index("variant").rename_axis(index=None, columns="variant")
        return "\n".join([table.to_string(col_space=7), "", *self.format_notes()]).rstrip()

    def write_page(self, path: Path, figure_paths: Mapping[str, Path]) -> None:
        """Write the HTML page to `path`, with the named PNG files embedded so that it is self-contained."""
        template = Environment(loader=PackageLoader("sae.mnist", "."), autoescape=True).get_template("report.html")
        figures = [(name, CAPTIONS[name], b64encode(file.read_bytes()).decode()) for name, file in figure_paths.items()]
        table_html = self.format_table().to_html(index=False, border=0)
        page = template.render(legend=LEGEND, table_html=table_html, notes=self.format_notes(), figures=figures)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(page, encoding="utf-8")
