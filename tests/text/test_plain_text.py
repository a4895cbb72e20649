"""A plain text file is one document, as it was saved."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.errors import InputError
from sae.text import plain_text
from sae.text.source import TextSource

SOURCE_CODE = "  # sign\ndef get_sign(x):\n\tif x < 0:  \n\t\treturn -1\n\n\treturn 1\n"
WRAPPED_BOOK = ("one line of a paragraph that a typesetter has broken at about seventy\n" * 5 + "\n") * 9 + "End.\n"


def read_documents(directory, content):
    (directory / "a.txt").write_bytes(content.encode())
    return list(TextSource(directory / "a.txt"))


@pytest.mark.parametrize("text", [SOURCE_CODE, WRAPPED_BOOK, "no final line break"])
def test_line_breaks_and_indents_are_kept(tmp_path, text):
    assert read_documents(tmp_path, text) == [text]
    assert read_documents(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == [text]


@settings(deadline=None, derandomize=True, database=None)
@given(lines=st.lists(st.from_regex(r" {0,2}[ab語]{1,30}( [ab]{1,3}){0,9}\n{1,2}", fullmatch=True), max_size=8))
def test_a_long_file_is_cut_without_loss_and_trailing_blank_lines_change_nothing(tmp_path_factory, lines):
    directory = tmp_path_factory.getbasetemp()
    text = "".join(lines) + "end\n"
    with patch.object(plain_text, "MAX_DOCUMENT_CHARACTERS", 20):
        documents = read_documents(directory, text)
        assert read_documents(directory, text + "\n \n\n") == documents
    assert max(map(len, documents)) <= 21
    assert "".join("".join(documents).split()) == "".join(text.split())


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_long_file_is_cut_between_lines_or_words(tmp_path, separator):
    words = [f"w{index}" for index in range(60_000)]
    documents = read_documents(tmp_path, separator.join(words))
    assert "".join(documents) == separator.join(words)
    assert max(map(len, documents)) <= plain_text.MAX_DOCUMENT_CHARACTERS
    assert [word for document in documents for word in document.split()] == words


def test_a_zero_byte_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match="line 40001 holds a zero byte"):
        read_documents(tmp_path, "ab\n" * 40_000 + "\0")
