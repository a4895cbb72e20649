"""The activation store: a directory of a manifest and numbered shards."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import overload

from sae import distributed, files
from sae.dictionary.origin import Origin
from sae.errors import InputError, require_positive
from sae.fingerprint import compute_fingerprint
from sae.harvest import version_1
from sae.harvest.arrays import SHARD_REMEDY, ArrayFile
from sae.harvest.hook_point_lists import list_hook_points, resolve_origins
from sae.harvest.manifest import MANIFEST_FILE as MANIFEST_FILE
from sae.harvest.manifest import (
    Manifest,
    find_existing_manifest,
    initialize_manifests,
    list_earlier_tokens,
    read_manifest,
    require_same_settings,
    write_manifest,
)
from sae.harvest.rows import ActivationRows, get_row_width
from sae.harvest.sequences import TokenSequence, iterate_sequences, split_into_chunks
from sae.harvest.shards import (
    get_shard_path,
    list_shard_paths,
    open_shard,
    read_shard,
    require_shard_space,
    write_shards,
)
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.progress import log_message
from sae.side_effects import use_default_tensor_settings
from sae.text.corpus import Corpus
from sae.text.source import TextInput

TYPICAL_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Store:
    """Activations that `harvest` wrote to disk.

    Attributes:
        path: The store's directory.
        origin: The model, layer, site and context of the activations.
        d: The model's hidden size. A transcoder's rows have 2d values.
        shards: The shard files, in order.
        fingerprint: A hash of the stored rows.
        corpus_fingerprint: A hash of the text that they came from.
    """

    path: Path
    origin: Origin
    d: int
    shards: list[ArrayFile]
    fingerprint: str
    corpus_fingerprint: str

    @classmethod
    def open(cls, path: str | Path, row_count: int | None = None) -> "Store":
        """Open a store. An interrupted harvest opens with the shards that it finished.

        Args:
            path: The store's directory.
            row_count: The `rows` of an earlier `Store`, to omit what was added since. Default None: all rows.

        Returns:
            The store. Only the files' headers have been read.

        Raises:
            InputError: If `path` is not a store, or is damaged or empty.
        """
        path = Path(path).expanduser()
        manifest = read_manifest(path)
        expected_rows = row_count or manifest.rows
        shards: list[ArrayFile] = []
        digests = []
        actual_rows = 0
        while actual_rows != expected_rows and (shard_path := get_shard_path(path, len(shards))).exists():
            shard, digest = open_shard(shard_path)
            shards.append(shard)
            digests.append(digest)
            actual_rows += len(shard)
        store = cls(path, manifest.origin, manifest.d, shards, compute_fingerprint([" ".join(digests)]), manifest.text)
        if expected_rows not in (None, actual_rows):
            if actual_rows == manifest.rows:
                raise InputError(f"{path} is not the store that was read before, which had {row_count:,} rows")
            raise InputError(
                f"{path} is damaged: expected {expected_rows:,} rows, got {actual_rows:,} "
                f"before {shard_path.name}; {SHARD_REMEDY}"
            )
        if not shards:
            raise InputError(f"{path} holds no activations yet; run its harvest again")
        width = get_row_width(store.origin, store.d)
        for shard in shards:
            if shard.shape[1] != width or shard.dtype != shards[0].dtype:
                raise InputError(
                    f"{shard.path} does not belong to this store: expected width {width} and {shards[0].dtype}, "
                    f"got {shard.shape[1]} and {shard.dtype}"
                )
        if expected_rows is None:
            log_message(f"{path} is unfinished: it has {store.rows:,} of {manifest.tokens:,} tokens")
        return store

    @property
    def rows(self) -> int:
        """The number of stored rows, one per token."""
        return sum(map(len, self.shards))

    def read(self) -> Iterator[ActivationRows]:
        """Read the shards in order, memory-mapped.

        Returns:
            An iterator with one item per shard: `.x` [n, d] in the stored dtype, `.tokens` [n] and `.positions` [n].

        Raises:
            InputError: On reaching a shard whose checksums do not match.
        """
        return (read_shard(shard.path) for shard in self.shards)


def find_stores(directory: str | Path) -> list[Path]:
    """The stores that are subdirectories of `directory`, by layer and site. Empty for any other path, or a store."""
    directory = Path(directory).expanduser()
    if (directory / MANIFEST_FILE).exists():
        return []
    hook_points = {}
    for path in sorted(manifest_path.parent for manifest_path in directory.glob(f"[!.]*/{MANIFEST_FILE}")):
        try:
            hook_points[path] = HookPoint.from_origin(read_manifest(path).origin)
        except InputError:
            if list_shard_paths(path):  # otherwise it is another program's file of that name, as in a corpus
                raise
    return sorted(hook_points, key=hook_points.__getitem__)


@overload
def harvest(
    origin: Origin,
    data: TextInput,
    out: str | Path,
    tokens: float = ...,
    device: str | None = ...,
    precision: str = ...,
) -> Store: ...


@overload
def harvest(
    origin: Sequence[Origin],
    data: TextInput,
    out: str | Path,
    tokens: float = ...,
    device: str | None = ...,
    precision: str = ...,
) -> list[Store]: ...


@use_default_tensor_settings()
def harvest(
    origin: Origin | Sequence[Origin],
    data: TextInput,
    out: str | Path,
    tokens: float = 1_000_000,
    device: str | None = None,
    precision: str = "auto",
) -> Store | list[Store]:
    """Run a language model over text and store its activations. A second call resumes, repairs or extends the store.

    Args:
        origin: The model, layer, site and context. Or a sequence of origins that differ only in layer and site, which
            one pass serves.
        data: A path, a hub dataset, "self", a `TextSource`, or an iterable of strings.
        out: The store's directory. For a sequence of origins, the parent of their stores: `resid-5` and so on.
        tokens: The number of rows to store, sampled from all of `data`. Default 1,000,000.
        device: The model's device. Default None: CUDA if it is available, else the CPU.
        precision: "fp32", "bf16" or "fp16" for the model's matrix products. Default "auto": the precision of the
            existing store, else the fastest accurate one.

    Returns:
        The store, or a list with the store of each origin. A store has fewer than `tokens` rows if `data` is shorter.

    Raises:
        InputError: If the model or the data cannot be read, `out` holds anything but a store with the same settings,
            another process is writing it, or the disk is too small.
    """
    require_positive(tokens=tokens)
    token_count = math.ceil(tokens)  # 1e6 is stored as an int
    out = Path(out).expanduser()
    origins = [origin] if isinstance(origin, Origin) else list(origin)
    hook_points = list_hook_points(origins)
    if isinstance(origin, Origin):
        directories = [out]
    else:
        _require_parent_of_stores(out)
        directories = [out / hook_point.name for hook_point in hook_points]
    corpus = Corpus(data)
    with distributed.join_process_group(device):
        existing = {directory: find_existing_manifest(directory) for directory in directories}
        if precision == "auto":
            precision = next((manifest.precision for manifest in existing.values() if manifest), precision)
        model = LanguageModel.load(origins[0].model, device, precision, hook_points, revision=origins[0].revision)
        earlier_tokens = list_earlier_tokens(existing, token_count)
        manifests = {}
        for directory, resolved in zip(directories, resolve_origins(model, origins), strict=True):
            manifest = Manifest(
                resolved,
                model.hidden_size,
                model.precision,
                str(resolved.model_fingerprint),
                corpus.fingerprint,
                token_count,
                rows=None,
                earlier_tokens=earlier_tokens,
            )
            if (previous := existing[directory]) and previous.version == 1 and list_shard_paths(directory):
                _require_reusable_version_1_store(directory, previous, manifest, model, corpus)
            else:
                manifests[directory] = manifest
        if manifests:
            _write_stores(model, corpus, out, manifests, existing)
        stores = [Store.open(directory) for directory in directories]
    return stores[0] if isinstance(origin, Origin) else stores


def _require_parent_of_stores(out: Path) -> None:
    if (out / MANIFEST_FILE).exists():
        raise InputError(f"{out} holds the store of a single hook point; choose another directory")
    # A harvest that stops before it writes a manifest leaves unused subdirectories.
    has_other_content = out.is_file() or not all(map(files.is_unused_directory, out.glob("[!.]*")))
    if has_other_content and not find_stores(out):
        raise InputError(f"{out} exists and is not a directory of activation stores; choose another directory")


def _write_stores(
    model: LanguageModel,
    corpus: Corpus,
    out: Path,
    manifests: dict[Path, Manifest],
    existing: dict[Path, Manifest | None],
) -> None:
    """Write the missing shards of the stores of `manifests`, which differ only in their hook points."""
    directories = {HookPoint.from_origin(manifest.origin): directory for directory, manifest in manifests.items()}
    first_manifest = next(iter(manifests.values()))
    origin = first_manifest.origin
    token_count = first_manifest.tokens
    chunks = _split_into_shards(iterate_sequences(model, corpus, origin, token_count), first_manifest)
    chunks = chain([next(chunks)], chunks)  # invalid text fails here, before anything is written
    expected_rows = token_count
    if corpus.character_count is not None:
        expected_rows = min(token_count, corpus.character_count // TYPICAL_CHARACTERS_PER_TOKEN)

    with ExitStack() as stack:
        setup_error = None
        if distributed.get_rank() == 0:
            try:
                require_shard_space(model, directories, out, expected_rows)
                for directory in manifests:
                    stack.enter_context(files.lock_directory(directory))
                initialize_manifests(manifests, existing)
            except (InputError, OSError) as error:
                setup_error = error
        if setup_error := distributed.all_gather_objects(setup_error)[0]:  # every rank raises rank 0's error
            raise setup_error

        try:
            row_count = write_shards(model, origin.context, chunks, directories, expected_rows)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"interrupted; the same command continues {out}") from None
        distributed.wait_for_all_ranks()
        if distributed.get_rank() == 0:
            for directory, manifest in manifests.items():
                write_manifest(directory, replace(manifest, rows=row_count))
        distributed.wait_for_all_ranks()
    if row_count < token_count:
        log_message(f"{corpus.name} has only {row_count:,} tokens, of the {token_count:,} requested")


def _split_into_shards(sequences: Iterator[TokenSequence], manifest: Manifest) -> Iterator[list[TokenSequence]]:
    """Each extension starts a new shard, so that a run which reads the existing shards is not affected."""
    for start, end in pairwise([0, *manifest.earlier_tokens, manifest.tokens]):
        yield from split_into_chunks(sequences, end - start)


def _require_reusable_version_1_store(
    directory: Path, existing: Manifest, requested: Manifest, model: LanguageModel, corpus: Corpus
) -> None:
    """The store must be intact and as requested, since its order of tokens cannot be reproduced to add to it."""
    requested = replace(requested, origin=replace(requested.origin, prepend_bos=existing.origin.prepend_bos))
    if model.matches_fingerprint(existing.weights):
        requested = replace(requested, weights=existing.weights)
    if version_1.matches_corpus(corpus, existing.text):
        requested = replace(requested, text=existing.text)
    require_same_settings(directory, existing, requested)
    is_whole_corpus = existing.rows is not None and existing.rows < existing.tokens
    if existing.rows == requested.tokens or is_whole_corpus:
        with suppress(InputError):
            sum(map(len, Store.open(directory).read()))  # verifies the checksums
            return
    raise InputError(
        f"{directory} has format version 1, whose tokens are in another order, so it cannot be resumed, extended or "
        "repaired; it is unchanged, so train on it as it is, or harvest into another directory"
    )
