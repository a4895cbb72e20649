"""A file's format and compression, which its suffixes determine."""

import lzma
from pathlib import Path
from typing import IO

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
FORMAT_BY_SUFFIX = {
    ".txt": "text", ".text": "text", ".md": "text", ".csv": "csv", ".tsv": "tsv",
    ".jsonl": "json", ".ndjson": "json", ".json": "json",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow",
}  # fmt: skip


def remove_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_BY_SUFFIX else path


def get_file_format(path: Path) -> str | None:
    """The format that the suffix names, ignoring a compression suffix."""
    return FORMAT_BY_SUFFIX.get(remove_compression_suffix(path).suffix.lower())


def open_decompressed(path: Path) -> IO[bytes]:
    compression = COMPRESSION_BY_SUFFIX.get(path.suffix.lower())
    if not compression:
        return path.open("rb")
    if compression == "xz":  # pyarrow has no xz codec
        return lzma.open(path)
    import pyarrow

    return pyarrow.input_stream(path, compression)
