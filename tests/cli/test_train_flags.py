"""The flags of `sae train` that take lists."""

import pytest

from sae import InputError
from sae.cli.shell import parse_options
from sae.cli.train import Options


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], None),
        (["--layer", "None"], None),
        (["--layer=-1"], -1),
        (["--layer", "-1", "2"], [-1, 2]),
        (["--layer", "all"], "all"),
    ],
)
def test_layer_takes_one_index_several_or_all(args, expected):
    assert parse_options(Options, "train", args).layer == expected


@pytest.mark.parametrize(
    ("words", "cause"), [(["0-3"], "expected integers or 'all', got '0-3'"), ([], "expected at least one value")]
)
def test_an_invalid_layer_gets_the_expected_form(words, cause):
    with pytest.raises(InputError, match=cause):
        parse_options(Options, "train", ["--layer", *words])
