"""`store.json`, which records how a store was made."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path

from sae import files
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.shards import get_shard_path, list_shard_paths, open_shard

FORMAT_VERSION = 2
MANIFEST_FILE = "store.json"


@dataclass(frozen=True)
class Manifest:
    """The field names are the keys of the file."""

    origin: Origin
    d: int
    precision: str
    weights: str
    """The model's fingerprint."""
    text: str
    """The corpus's fingerprint."""
    tokens: int
    """The requested row count."""
    rows: int | None
    """The stored row count; None until the harvest finishes."""
    earlier_tokens: list = field(default_factory=list)
    """The row counts that were requested before each extension. A shard ends at each."""
    version: int = FORMAT_VERSION


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not an activation store: it has no {MANIFEST_FILE}")
    remedy = f"restore it from a copy, or delete {directory} and harvest again"
    try:
        content = files.read_json(path)
    except InputError:
        raise InputError(f"{path} is damaged: it is not a JSON object; {remedy}") from None
    files.require_version(path, content.get("version"), FORMAT_VERSION)
    try:
        if content["version"] == 1:
            content["origin"] |= {"prepend_bos": True, "model_fingerprint": content.get("weights")}
            content["earlier_tokens"] = []
        content["origin"] = Origin(**content["origin"])
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: 'origin' is missing or invalid; {remedy}") from None
    for key, expected_type in Manifest.__annotations__.items():
        if key not in content or not isinstance(content[key], expected_type):
            raise InputError(f"{path} is damaged: '{key}' is missing or invalid; {remedy}")
    return Manifest(**{key: content[key] for key in Manifest.__annotations__})


def write_manifest(directory: Path, manifest: Manifest) -> None:
    files.write_json(directory / MANIFEST_FILE, asdict(manifest))


def find_existing_manifest(directory: Path) -> Manifest | None:
    """The manifest of a harvest's output directory, or None if it is unused. Other contents raise `InputError`."""
    if (directory / MANIFEST_FILE).exists():
        return read_manifest(directory)
    if not files.is_unused_directory(directory):
        raise InputError(f"{directory} exists and is not an activation store; choose another directory")
    return None


def list_earlier_tokens(existing: Mapping[Path, Manifest | None], token_count: int) -> list[int]:
    """The `earlier_tokens` of a harvest of `token_count` rows that continues the `existing` stores.

    Stores that share a pass need the same shard boundaries, so one without shards takes those of the others.
    """
    boundaries = {
        directory: [count for count in (*manifest.earlier_tokens, manifest.tokens) if count < token_count]
        for directory, manifest in existing.items()
        if manifest and list_shard_paths(directory)
    }
    for first, second in pairwise(boundaries):
        if boundaries[first] != boundaries[second]:
            raise InputError(
                f"{first} and {second} were extended at different token counts, so one pass cannot continue both; "
                "harvest each on its own"
            )
    return next(iter(boundaries.values()), [])


def initialize_manifests(manifests: Mapping[Path, Manifest], existing: Mapping[Path, Manifest | None]) -> None:
    """Record the start of a harvest that continues `existing`. A conflict in one store leaves all unchanged.

    The caller holds the directories' locks.
    """
    changed_directories = []
    for directory, manifest in manifests.items():
        previous = existing[directory]
        if find_existing_manifest(directory) != previous:
            raise InputError(f"another command has just written {directory}; repeat this one")
        if previous and list_shard_paths(directory):
            require_same_settings(directory, previous, manifest)
            if manifest.tokens == previous.tokens:
                continue
        changed_directories.append(directory)
    for directory in changed_directories:
        write_manifest(directory, manifests[directory])


def require_same_settings(directory: Path, existing: Manifest, requested: Manifest) -> None:
    if conflict := _describe_conflict(directory, existing, requested):
        raise InputError(f"{directory} {conflict}; choose another directory")


def _describe_conflict(directory: Path, existing: Manifest, requested: Manifest) -> str | None:
    existing_settings = asdict(existing.origin) | {"precision": existing.precision}
    requested_settings = asdict(requested.origin) | {"precision": requested.precision}
    for key in ("layer", "site", "context", "prepend_bos", "precision"):
        if existing_settings[key] != requested_settings[key]:
            return f"holds a store with {key} {existing_settings[key]}, not {requested_settings[key]}"
    if existing.weights != requested.weights:
        if existing.origin.model == requested.origin.model:
            return f"holds a store made from other weights than {existing.origin.model} has now"
        return f"holds a store made from another model ({existing.origin.model})"
    if existing.text != requested.text:
        return "holds a store made from other text"
    if requested.tokens < (existing.rows or existing.tokens) and _has_rows_beyond(directory, requested.tokens):
        return f"already holds more than {requested.tokens:,} tokens"
    return None


def _has_rows_beyond(directory: Path, row_count: int) -> bool:
    """Whether a shard may end after row `row_count`. After a gap in the shard numbers, that is assumed."""
    paths = list_shard_paths(directory)
    has_gap = paths[-1] != get_shard_path(directory, len(paths) - 1)
    return has_gap or sum(len(open_shard(path)[0]) for path in paths) > row_count
