"""Labelled texts from a file, the hub or lists, validated before any model runs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any
from unicodedata import normalize

from sae.errors import InputError
from sae.progress import log_message
from sae.text.columns import normalize_name
from sae.text.records import read_records

MAX_CLASSES = 256
TEXTS_PER_TEST_TEXT = 5
UNLABELLED = "\0unlabelled"  # marks a ClassLabel of -1, which is skipped, while an empty label is an error


@dataclass(frozen=True)
class Labelled:
    """Texts with one label each.

    Attributes:
        texts: The texts.
        labels: A string or number per text.
        source: The name of the file, dataset or list, for error messages.
        row_numbers: Each text's row in the source, for error messages.
    """

    texts: list[str]
    labels: list[Any]
    source: str
    row_numbers: list[int]

    def __post_init__(self) -> None:
        if not self.texts:
            raise InputError(f"{self.source} has no labelled rows")
        if not any(self.texts):
            raise InputError(f"{self.source} has labels, but every text is empty")
        for row_number, text, label in zip(self.row_numbers, self.texts, self.labels, strict=True):
            if not isinstance(text, str):
                raise InputError(f"{self.source}, row {row_number}: the text is {type(text).__name__}, not a string")
            if not isinstance(label, str | int | float | None):
                raise InputError(f"{self.source}, row {row_number}: the label {label!r} is not a string or a number")
            is_nan = isinstance(label, float) and math.isnan(label)
            if label is None or is_nan or not str(label).strip():
                raise InputError(f"{self.source}, row {row_number}: the label is missing")

    @classmethod
    def read(
        cls,
        data: str | Path,
        text_column: str = "text",
        label_column: str = "label",
        split: str = "train",
        config: str | None = None,
    ) -> "Labelled":
        """Read labelled texts. Labels stay strings (`NA`, `007`), and whitespace around a cell is stripped.

        Args:
            data: A CSV, TSV, JSON Lines or Parquet file, a directory of them, or a hub dataset.
            text_column: The column of texts. Default "text".
            label_column: The column of labels. Default "label".
            split: The split of a hub dataset or a directory. Default "train".
            config: The hub dataset's configuration. Default None.

        Returns:
            The rows that have a text or a label. A `datasets.ClassLabel` column gives its class names, and its
            unlabelled rows (-1) are skipped.

        Raises:
            InputError: A column or a label is missing, or one class is spelled in two ways.
        """
        if text_column.casefold() == label_column.casefold():
            raise InputError(f"the texts and the labels cannot both be the column '{text_column}'")
        texts = []
        labels = []
        row_numbers = []
        first_spellings: dict[str, tuple[str, int]] = {}
        unlabelled_count = 0
        for row_number, cells in read_records(data, [text_column, label_column], split, config, UNLABELLED):
            text, label = ((cell or "").strip() for cell in cells)
            if label == UNLABELLED:
                unlabelled_count += 1
                continue
            label = normalize("NFC", label)
            class_key = _normalize_label(label)
            first_spelling, first_row_number = first_spellings.setdefault(class_key, (label, row_number))
            if label != first_spelling:
                raise InputError(
                    f"{data}, row {row_number}: the label {label!r} is {first_spelling!r} in row {first_row_number}; "
                    "use one spelling per class, and class names that differ in more than case, a final full stop "
                    "or trailing decimal zeros"
                )
            if text or label:
                texts.append(text)
                labels.append(label)
                row_numbers.append(row_number)
        if unlabelled_count:
            log_message(f"{data}: skipped {unlabelled_count:,} unlabelled rows, whose '{label_column}' is -1")
        dataset = cls(texts, labels, str(data), row_numbers)
        empty_rows = [row_number for row_number, text in zip(row_numbers, texts, strict=True) if not text]
        if empty_rows:
            log_message(
                f"{data}: {len(empty_rows)} labelled rows have no text, from row {empty_rows[0]}; their codes are zero"
            )
        return dataset

    @classmethod
    def from_input(cls, texts: "LabelledInput", labels: Iterable[Any] | None, split: str) -> "Labelled":
        """Accept any form of labelled input.

        Args:
            texts: A `Labelled`, a file or dataset with `text` and `label` columns, or strings.
            labels: A label per string, or None for the other forms.
            split: The split to read. It also names a list in error messages.

        Returns:
            The validated texts and labels.
        """
        if isinstance(texts, Labelled | str | Path):
            if labels is not None:
                raise InputError("labels require a list of texts; a file or dataset has its own label column")
            return texts if isinstance(texts, Labelled) else cls.read(texts, split=split)
        if labels is None or isinstance(labels, str):
            raise InputError("a list of texts needs a list of labels")
        texts = list(texts)
        # Convert numpy, pandas and torch scalars to Python values.
        labels = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        if len(texts) != len(labels):
            raise InputError(f"there are {len(texts)} texts but {len(labels)} labels")
        return cls(texts, labels, f"the {split} list", list(range(len(texts))))

    @property
    def classes(self) -> list[Any]:
        """The distinct labels, sorted, with numbers before strings."""
        return sorted(set(self.labels), key=lambda label: (isinstance(label, str), label))

    def encode_labels(self, classes: Sequence[Any]) -> list[int]:
        """Convert the labels to class indexes.

        Args:
            classes: The training data's classes.

        Returns:
            Each label's index in `classes`.

        Raises:
            InputError: A label is not in `classes`.
        """
        class_indexes = {label: index for index, label in enumerate(classes)}
        for row_number, label in zip(self.row_numbers, self.labels, strict=True):
            if label not in class_indexes:
                class_list = ", ".join(map(_format_label, classes[:10])) + (", ..." if len(classes) > 10 else "")
                raise InputError(
                    f"{self.source}, row {row_number}: the label {_format_label(label)} "
                    f"is not in the training data ({class_list})"
                )
        return [class_indexes[label] for label in self.labels]

    def require_classes(self) -> None:
        """Raise `InputError` unless there are 2 to 256 classes."""
        classes = self.classes
        if len(classes) == 1:
            raise InputError(
                f"{self.source} has only one class: rows {self.row_numbers[0]} to {self.row_numbers[-1]} "
                f"all have the label {_format_label(classes[0])}, and a probe needs two"
            )
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"{self.source} has {len(classes)} different labels, such as {_format_label(self.labels[0])} in row "
                f"{self.row_numbers[0]}; a probe takes at most {MAX_CLASSES} classes"
            )

    def split_train_test(self, seed: int) -> tuple["Labelled", "Labelled"]:
        """Hold out a fifth of each class's distinct texts, rounded up. Duplicates of a text stay on one side.

        Args:
            seed: Selects the test texts.

        Returns:
            The training rows, which include every class, and the test rows.

        Raises:
            InputError: No class has two distinct texts.
        """
        test_texts = self._sample_test_texts(seed)
        rows = list(zip(self.texts, self.labels, strict=True))
        # A text with conflicting labels may be the only one of a class, which must stay in the training rows.
        train_classes = {label for text, label in rows if text not in test_texts}
        test_texts -= {text for text, label in rows if label not in train_classes}
        if not test_texts:
            raise InputError(f"{self.source} leaves nothing to test on: no class has two distinct texts")
        train = self._select_rows([text not in test_texts for text in self.texts])
        test = self._select_rows([text in test_texts for text in self.texts])
        return train, test

    def _sample_test_texts(self, seed: int) -> set[str]:
        # Class by class: StratifiedGroupKFold takes seconds on thousands of distinct texts, and StratifiedKFold
        # refuses, or leaves untested, classes of fewer than five.
        from numpy.random import MT19937, RandomState
        from sklearn.model_selection import train_test_split

        first_labels: dict[str, Any] = {}
        for text, label in zip(self.texts, self.labels, strict=True):
            first_labels.setdefault(text, label)
        texts_by_class = defaultdict(list)
        for text, label in first_labels.items():
            texts_by_class[label].append(text)
        random_state = RandomState(MT19937(seed))
        test_texts = set()
        for texts in texts_by_class.values():
            if len(texts) > 1:
                test_size = math.ceil(len(texts) / TEXTS_PER_TEST_TEXT)
                test_texts.update(train_test_split(texts, test_size=test_size, random_state=random_state)[1])
        return test_texts

    def _select_rows(self, mask: list[bool]) -> "Labelled":
        texts = list(compress(self.texts, mask))
        labels = list(compress(self.labels, mask))
        return Labelled(texts, labels, self.source, list(compress(self.row_numbers, mask)))


LabelledInput = Labelled | str | Path | Iterable[str]


def _normalize_label(label: str) -> str:
    """The form that the spellings of one class share: `Spam.` and `spam`, or `1.0` and `1`."""
    name = normalize_name(label)
    if match := re.fullmatch(r"([+-]?\d+)[.,](\d*?)0*", name):
        name = f"{match[1]}.{match[2]}"
    return name.rstrip(".") or name


def _format_label(label: Any) -> str:
    return repr(label[:40] if isinstance(label, str) else label)
