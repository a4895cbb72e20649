"""Batches that all ranks compute together, for ranks that train different dictionaries."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from sae import distributed

T = TypeVar("T")
POLL_INTERVAL_STEPS = 100


class SharedBatches(Generic[T]):
    """An iterator over the first `step_count` items of `batches`, each read under `use_all_ranks`.

    Reading a batch may run a collective, so a rank that needs no more of them must call `serve_other_ranks`.
    """

    def __init__(self, batches: Iterator[T], step_count: int):
        self._batches = batches
        self._remaining_steps = step_count
        self._is_needed = True

    def __iter__(self) -> "SharedBatches[T]":
        return self

    def __next__(self) -> T:
        with distributed.use_all_ranks():
            is_poll_step = self._remaining_steps > 0 and self._remaining_steps % POLL_INTERVAL_STEPS == 0
            if is_poll_step and not any(distributed.all_gather_objects(self._is_needed)):
                self._remaining_steps = 0
            if not self._remaining_steps:
                raise StopIteration
            self._remaining_steps -= 1
            return next(self._batches)

    def serve_other_ranks(self) -> None:
        """Do this rank's part of the remaining batches, until no rank needs them."""
        self._is_needed = False
        with distributed.use_all_ranks():
            if distributed.get_world_size() > 1:
                for _ in self:
                    pass
