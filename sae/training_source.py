"""Opening the data that the settings of runs name, and checking it against the records of resumed ones."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.batches import create_batch_stream
from sae.harvest.hook_point_lists import resolve_origins
from sae.harvest.live import create_live_group, list_group_hook_points
from sae.harvest.stream import Stream, create_array_stream, open_activations
from sae.harvest.stream_group import StreamGroup
from sae.model_loader import has_recorded_weights
from sae.models.language_model import LanguageModel
from sae.run_config import RunConfig
from sae.runs.record import RunRecord
from sae.text.corpus import Corpus
from sae.text.source import TextSource

MISSING_SOURCE_MESSAGE = "give --model, --layer and --data, or else --activations"


def open_training_streams(
    configs: Sequence[RunConfig], records: Sequence[RunRecord | None]
) -> tuple[StreamGroup, list[Stream]]:
    """The group of the distinct streams that `configs` name, and the stream of each config.

    A run's record fixes the extent, the model's revision and the BOS convention.
    """
    if configs[0].activations is None:
        return _open_live_streams(configs, next(filter(None, records), None))
    if len(configs) == 1:  # its data may be in memory
        stream = _open_activation_stream(configs[0], records[0])
        return StreamGroup([stream]), [stream]
    streams_by_path = {}
    # A store's runs share the extent of one that has started.
    started_records = {config.activations: record for config, record in zip(configs, records, strict=True) if record}
    for config in configs:
        if config.activations not in streams_by_path:
            record = started_records.get(config.activations)
            streams_by_path[config.activations] = _open_activation_stream(config, record)
    return StreamGroup(list(streams_by_path.values())), [streams_by_path[config.activations] for config in configs]


def _open_activation_stream(config: RunConfig, record: RunRecord | None) -> Stream:
    for name in ("model", "layer", "data", "site", "context", "split", "data_config", "column"):
        if getattr(config, name) != getattr(RunConfig, name):
            raise InputError(f"--{name.replace('_', '-')} applies to training from a model, not with --activations")
    source: Any = config.activations
    if isinstance(source, str | Path):
        return open_activations(source, record.extent if record else None)
    if isinstance(source, Tensor | np.ndarray):
        return create_array_stream(source)
    # Copied, so that the caller's stream keeps the rows that the run holds out.
    return copy(source) if isinstance(source, Stream) else create_batch_stream(source)


def _open_live_streams(configs: Sequence[RunConfig], record: RunRecord | None) -> tuple[StreamGroup, list[Stream]]:
    """`configs` differ only in their hook point and L0, so any one's `record` holds for all."""
    config = configs[0]
    if config.model is None or config.layer is None or config.data is None:
        raise InputError(MISSING_SOURCE_MESSAGE)
    data: Any = config.data
    if isinstance(data, str | Path):
        data = TextSource(str(data), config.split, config.data_config, config.column)
    Corpus(data)  # reports missing data before the model loads
    origin = Origin(config.model, config.layer, config.site, config.context)
    if record is not None:
        recorded = record.origin or {"prepend_bos": True}  # version 1 always prepended one
        is_same_location = config.model == record.settings.get("model")
        origin = replace(
            origin,
            prepend_bos=recorded.get("prepend_bos"),
            revision=recorded.get("revision") if is_same_location else None,
            model_fingerprint=recorded.get("model_fingerprint"),
        )
    config_origins = [replace(origin, layer=cast(int, config.layer), site=config.site) for config in configs]
    origins = list(dict.fromkeys(config_origins))
    extent = record.extent if record else None
    hook_points = list_group_hook_points(origins, extent)
    model = LanguageModel.load(origin.model, config.device, config.precision, hook_points, revision=origin.revision)
    if not has_recorded_weights(model, origin):
        raise InputError(
            f"{model.name} has other weights than when the run was started; "
            "give the original's location with --model, or train again with another --out"
        )
    token_count = config.create_plan(model.hidden_size).config.tokens or 0
    group = create_live_group(model, resolve_origins(model, origins), data, token_count, extent)
    return group, [group.streams[origins.index(origin)] for origin in config_origins]


def format_source(source: Any) -> str | None:
    """An absolute path, a hub id, or None for data in memory."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    return str(path.resolve() if path.exists() else source)
