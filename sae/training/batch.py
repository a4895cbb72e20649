"""The input of one training step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class TrainingBatch(NamedTuple):
    """Raw activations. An autoencoder's `targets` is the same tensor object as its `inputs`; a transcoder's is not."""

    inputs: Tensor
    """[n, d]: what the encoder reads."""
    targets: Tensor
    """[n, d]: what the decoder reconstructs."""

    @classmethod
    def from_rows(cls, rows: Tensor, d: int) -> "TrainingBatch":
        """Views of a stream's `rows`: [n, d], or for a transcoder [n, 2d] with the inputs first."""
        return cls(rows, rows) if rows.shape[1] == d else cls(rows[:, :d], rows[:, d:])

    @property
    def is_transcoder(self) -> bool:
        return self.targets is not self.inputs

    @property
    def row_count(self) -> int:
        return len(self.inputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The distinct tensors: one for an autoencoder, two for a transcoder."""
        return (self.inputs, self.targets) if self.is_transcoder else (self.inputs,)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "TrainingBatch":
        """Apply `function` once to each distinct tensor."""
        results = [function(tensor) for tensor in self.tensors]
        return TrainingBatch(results[0], results[-1])

    def split_halves(self) -> tuple["TrainingBatch", "TrainingBatch"]:
        middle = -(-self.row_count // 2)
        return self.map_tensors(lambda rows: rows[:middle]), self.map_tensors(lambda rows: rows[middle:])
