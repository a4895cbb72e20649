"""The description of a corpus that users pass as `data`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sae import flags
from sae.errors import InputError
from sae.text.file_formats import get_file_format
from sae.text.records import read_records


# The repr of a hub source is part of stored fingerprints, so the class and its fields must keep their names.
@dataclass(frozen=True)
class TextSource:
    """A corpus on disk or on the hub. Iterating over it yields its non-empty documents in order.

    Attributes:
        data: A file or directory (text, JSON Lines, CSV, Parquet), a hub dataset as OWNER/NAME or
            OWNER/NAME@REVISION, or "self" for text that the model generates.
        split: The split of a hub dataset, or of a directory that has splits ("all" is every file). With "self", each
            split is different text. Default "train".
        config: The configuration of a hub dataset. Default None, the dataset's own default.
        column: The column that holds the text. Default None, which means "text".

    Raises:
        InputError: If `column` is given for a file whose suffix names no format.
    """

    data: flags.Data
    split: flags.Split = "train"
    config: flags.DataConfig = None
    column: flags.Column = None

    def __post_init__(self) -> None:
        path = Path(self.data)
        if self.column and not get_file_format(path) and path.expanduser().is_file():
            raise InputError(
                f"{path} has no column '{self.column}': its suffix names no format, so it is plain text; "
                "add .jsonl, .csv, .tsv or .parquet to its name"
            )

    @property
    def columns(self) -> list[str]:
        """The name of the text column, as a list of one."""
        return [self.column or "text"]

    def __iter__(self) -> Iterator[str]:
        if self.data == "self":
            raise InputError("data 'self' is text that a model generates, so it cannot be read without a model")
        for _, (text,) in read_records(self.data, self.columns, self.split, self.config):
            if text and not text.isspace():
                yield text


TextInput = str | Path | TextSource | Iterable[str]


def resolve_text_source(data: TextInput, default_split: str = "train") -> Iterable[str]:
    """Wrap a name or a path in a `TextSource` of `default_split`. Any other input already yields documents."""
    if isinstance(data, Path):
        data = str(data.expanduser().absolute())
    return TextSource(data, default_split) if isinstance(data, str) else data
