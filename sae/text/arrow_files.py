"""Reading Parquet and Arrow (stream or Feather) files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sae.text.columns import Record, convert_class_labels, find_column_index, select_columns

FEATHER_MAGIC = b"ARROW1"


def read_arrow_file(
    path: Path, file_format: str, columns: Sequence[str], unlabelled_value: str | None
) -> Iterator[Record]:
    """Yield one record per row. `file_format` is "parquet" or "arrow"."""
    from pyarrow import ipc, parquet

    def resolve_columns(names: list[str]) -> list[str]:
        return list({names[find_column_index(path, names, column)] for column in columns})

    with path.open("rb") as file:
        if file_format == "parquet":
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            schema = reader.schema_arrow
            batches = reader.iter_batches(256, columns=resolve_columns(schema.names), use_threads=False)
        elif file.peek().startswith(FEATHER_MAGIC):
            reader = ipc.open_file(file)
            schema = reader.schema
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
            schema = batches.schema
        selected_names = resolve_columns(schema.names)
        rows = (row for batch in batches for row in batch.select(selected_names).to_pylist())
        rows_with_names = convert_class_labels(rows, _read_class_names(schema, selected_names), unlabelled_value)
        yield from select_columns(path, enumerate(rows_with_names, 1), columns)


def _read_class_names(schema: Any, columns: Sequence[str]) -> dict[str, list[str]]:
    """The class names of each ClassLabel column, which `datasets` saves in the schema's metadata."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features") or {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if column in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
