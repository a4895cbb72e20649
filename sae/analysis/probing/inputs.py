"""Validation of a probe's arguments. It needs no model, so callers can run it before they load one."""

from collections.abc import Iterable
from typing import Any, get_args

from sae.analysis.labelled import Labelled, LabelledInput
from sae.errors import InputError
from sae.flags import Pooling


def prepare_probe_inputs(
    texts: LabelledInput,
    labels: Iterable[Any] | None,
    test: LabelledInput | None,
    test_labels: Iterable[Any] | None,
    pooling: Pooling,
    seed: int,
) -> tuple[Labelled, Labelled]:
    """The training and test data that the arguments of `fit_probes` describe."""
    if pooling not in get_args(Pooling):
        raise InputError(f"pooling must be mean or max, got {pooling!r}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, got {seed}")
    if test is None and test_labels is not None:
        raise InputError("test_labels requires test, a list of texts")
    train_data = Labelled.from_input(texts, labels, "train")
    train_data.require_classes()
    if test is None:
        return train_data.split_train_test(seed)
    test_data = Labelled.from_input(test, test_labels, "test")
    test_data.encode_labels(train_data.classes)  # refuses a label that the training data lacks
    return train_data, test_data
