"""The local page: index.html, and the index in shards. A `file:` page may load only scripts, so each shard is one."""

import base64
import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader
from numpy.typing import NDArray
from safetensors.numpy import save

from sae.analysis.features.feature import TOKENS_BEFORE_FOCUS, compute_bin_width
from sae.analysis.features.index import LATENT_ARRAY_NAMES, FeatureIndex
from sae.escaping import escape_control_characters
from sae.runs.directory import RunDirectory

PAGE_DIRECTORY = Path("dashboard")
FEATURES_PER_SHARD = 128
MAX_CURVE_POINTS = 300
DATA_LAYOUT_VERSION = 3  # part of the data directory's name, so incrementing it invalidates existing shards


def write_page(index: FeatureIndex) -> Path:
    """Write RUN/dashboard and return its index.html. An existing page stays valid until the new one is complete."""
    directory = RunDirectory(index.run)
    data_directory = PAGE_DIRECTORY / f"data-{DATA_LAYOUT_VERSION}-{index.fingerprint}"
    page_path = PAGE_DIRECTORY / "index.html"
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    html = environment.get_template("page.html").render(manifest=_create_manifest(index, directory, data_directory))
    with directory.lock():
        _write_data_files(index, directory, data_directory)
        with directory.write_file(page_path) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")
        for path in list((directory.path / PAGE_DIRECTORY).glob("data-*-" + "[0-9a-f]" * 16)):
            if path.name != data_directory.name:
                directory.remove_directory(PAGE_DIRECTORY / path.name)
    return index.run / page_path


def _create_manifest(index: FeatureIndex, directory: RunDirectory, data_directory: Path) -> dict[str, Any]:
    """The values that index.html embeds, for the template and for page.js."""
    density_counts, density_edges = index.compute_density_histogram()
    log = directory.read_metrics_log()
    point_indexes = np.unique(np.linspace(0, len(log) - 1, min(MAX_CURVE_POINTS, len(log)), dtype=int))
    return {
        "runName": escape_control_characters(index.run.resolve().name),
        "origin": index.origin,
        "tokenCount": index.token_count,
        "width": len(index),
        "liveCount": len(index.live_ids),
        "initialId": int(index.suggested_ids[0]),
        "dictionaryFingerprint": index.dictionary_fingerprint[:8],
        "metrics": _select_numbers(directory.read_evaluation()),
        "otherEvaluation": _describe_other_evaluation(directory),
        "trainingLog": [log[point_index] for point_index in point_indexes],
        "density": {"counts": density_counts.tolist(), "edges": density_edges.tolist()},
        "dataDirectory": data_directory.name,
        "featuresPerShard": FEATURES_PER_SHARD,
        "focusIndex": TOKENS_BEFORE_FOCUS,
    }


def _select_numbers(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The other entries of an evaluation name local paths and quote the corpus."""
    return {name: value for name, value in evaluation.items() if isinstance(value, int | float)}


def _describe_other_evaluation(directory: RunDirectory) -> dict[str, Any] | None:
    """The evaluation on other data that is shown below the held-out one, if the run has both."""
    evaluations = directory.read_evaluations()
    record = evaluations.main
    if record is None or record.held_out or evaluations.held_out is None:
        return None
    data_name = escape_control_characters(Path(record.data or "other data").name)
    return {"dataName": data_name, "metrics": _select_numbers(record.metrics)}


def _write_data_files(index: FeatureIndex, directory: RunDirectory, data_directory: Path) -> None:
    def write_arrays(name: str, arrays: dict[str, NDArray]) -> None:
        payload = base64.b64encode(gzip.compress(save(arrays), compresslevel=1, mtime=0))
        with directory.write_file(data_directory / f"{name}.js") as temporary_path:
            temporary_path.write_bytes(b'receiveData("%s","%s")' % (name.encode(), payload))

    marks = {"is_outlier": index.is_outlier.astype(np.uint8), "is_positional": index.is_positional.astype(np.uint8)}
    for shard_index, start in enumerate(range(0, len(index), FEATURES_PER_SHARD)):
        if not _is_complete_data_file(directory.path / data_directory / f"{shard_index}.js"):
            latents = slice(start, min(start + FEATURES_PER_SHARD, len(index)))
            shard = {name: index.read_array(name, latents) for name in LATENT_ARRAY_NAMES}
            shard["bin_widths"] = compute_bin_width(shard["max_activations"])
            write_arrays(str(shard_index), shard | {name: mark[latents] for name, mark in marks.items()})
    texts = json.dumps([escape_control_characters(text.replace("\n", "↵")) for text in index.texts])
    write_arrays("texts", {"texts": np.frombuffer(texts.encode(), np.uint8)})
    list_arrays = {name: index.read_array(name) for name in ("counts", "max_activations", "tokens", "promoted")}
    write_arrays("list", list_arrays | marks | {"suggested": index.suggested_ids})


def _is_complete_data_file(path: Path) -> bool:
    """Whether the script ends with its closing characters, which its base64 payload cannot contain."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2, 0))
        return file.read() == b'")'
