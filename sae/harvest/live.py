"""Training streams whose activations are computed on demand."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sae.dictionary.origin import Origin
from sae.fingerprint import compute_fast_fingerprint
from sae.harvest import version_1
from sae.harvest.held_out import HeldOutData
from sae.harvest.hook_point_lists import list_hook_points, resolve_origins
from sae.harvest.live_source import LiveSource
from sae.harvest.shuffle_buffer import ShuffleBuffer, gather_batches
from sae.harvest.stream import Stream
from sae.harvest.stream_group import StreamGroup
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.text.source import TextInput


class LiveStream(Stream):
    """One hook point of a `LiveSource`. The streams of a source share its buffer and its held-out split."""

    origin: Origin

    def __init__(self, source: LiveSource, origin: Origin):
        self._source = source
        self._index = source.hook_points.index(HookPoint.from_origin(origin))
        self.model = source.model
        self.corpus = source.corpus
        self.origin = origin
        self.d = source.model.hidden_size
        if len(source.group_hook_points) > 1:
            self.extent = {"hook_points": [[point.layer, point.site] for point in source.group_hook_points]}

    @property
    def rows(self) -> int | None:  # type: ignore[override]
        return self._source.rows

    @property
    def corpus_fingerprint(self) -> str:  # type: ignore[override]
        return self.corpus.fingerprint

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return f"{self._compute_data_fingerprint()}:{self.origin.model_fingerprint}"

    def matches_fingerprint(self, stored: str) -> bool:
        data_fingerprint, _, model_fingerprint = stored.partition(":")
        if not model_fingerprint:
            return stored == version_1.compute_live_fingerprint(self.model, self.origin, self.corpus)
        is_same_data = data_fingerprint == self._compute_data_fingerprint()
        return is_same_data and self.model.matches_fingerprint(model_fingerprint)

    def _compute_data_fingerprint(self) -> str:
        origin = self.origin
        settings = (origin.layer, origin.site, origin.context, origin.prepend_bos)
        return compute_fast_fingerprint([repr(settings), self.corpus.fingerprint])

    def hold_out_rows(self) -> HeldOutData:
        return self._source.hold_out_rows()

    def _iterate_buffers(
        self, batch_size: int, seed: int, skipped_rows: int, device: torch.device
    ) -> Iterator[ShuffleBuffer]:
        def select_tensor(buffer: ShuffleBuffer) -> ShuffleBuffer:
            return buffer._replace(tensors=[buffer.tensors[self._index]])

        # Unlike a generator, `map` keeps no reference to the previous buffer.
        return map(select_tensor, self._source.iterate_buffers(batch_size, seed, skipped_rows, device))


class _LiveGroup(StreamGroup):
    def __init__(self, source: LiveSource, origins: Sequence[Origin]):
        super().__init__([LiveStream(source, origin) for origin in origins])
        self._source = source

    def batches(
        self, batch_size: int, seed: int = 0, start: int = 0, device: str | torch.device = "cpu"
    ) -> Iterator[list[Tensor]]:
        log_repetition = self.streams[0]._log_repetition
        return gather_batches(self._source.iterate_buffers, log_repetition, batch_size, seed, start, device)

    def estimate_buffer_bytes(self) -> int:
        return self._source.estimate_buffer_bytes()


def create_live_group(
    model: LanguageModel,
    origins: Sequence[Origin],
    data: TextInput,
    token_count: int,
    extent: Mapping[str, Any] | None = None,
) -> StreamGroup:
    """A `LiveStream` for each of `origins`, all from one pass, for a run of about `token_count` rows.

    With the `extent` of a member of an earlier group, `origins` get the batches that they had in that group, provided
    that `model` has the same precision: load it with the hook points of `list_group_hook_points`.
    """
    hook_points = list_hook_points(origins)
    if not all(origin.model_fingerprint for origin in origins):
        origins = resolve_origins(model, origins)
    source = LiveSource(model, origins[0], hook_points, list_group_hook_points(origins, extent), data, token_count)
    return _LiveGroup(source, origins)


def list_group_hook_points(origins: Sequence[Origin], extent: Mapping[str, Any] | None) -> list[HookPoint]:
    """The hook points that determine the buffer's size and the model's precision: those of `extent`, if it is given."""
    if extent is None:
        return list_hook_points(origins)
    return [HookPoint(layer, site) for layer, site in extent["hook_points"]]
