"""Reading records from local files."""

import csv
import gzip
import json
import lzma
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae.errors import InputError
from sae.text import records
from sae.text.records import read_file, read_records
from sae.text.source import TextSource

EXPECTED_CELLS = [["NA", "007"], ["a, b; c", "null"], ["café", "1.50"]]
JSON_ROWS = '{"text": "NA", "label": "007"}', '{"text": "a, b; c", "label": "null"}', '{"Text": "café", "label": 1.50}'
CONTENT_BY_FILE_NAME = {
    "plain.csv": 'text,label\nNA,007\n"a, b; c",null\ncafé,1.50',
    "excel [1] é.CSV": '\ufeffsep=;\r\nText ;LABEL;\r\nNA;007;\r\n;;\r\n"a, b; c";null;\r\ncafé;1.50;\r\n',
    "titled.csv": 'My text, exported\n\n,label, text\n0,007, NA\n1,null, "a, b; c"\n,label, text\n2,1.50, café\n',
    "late.csv": "\n" * 5000 + "text|label\nNA|007\na, b; c|null\ncafé|1.50",
    "tabs.tsv": "text\tlabel\rNA\t007\ra, b; c\tnull\rcafé\t1.50\r",
    "quoted.tsv": '"text"\t"label"\n"NA"\t"007"\n"a, b; c"\tnull\ncafé\t1.50\n',
    "joined.csv": '\ufefftext,label\nNA,007\n\ufeff"text","label"\n"a, b; c",null\nText,Label\ncafé,1.50',
    "joined.jsonl": "".join(f"\ufeff{row}\n" for row in JSON_ROWS),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(JSON_ROWS),
    "sparse.jsonl": "{}\n" * 2000 + "\n".join(JSON_ROWS),
    "array.json": "[\n" + ",\n".join(JSON_ROWS) + "\n]",
}


def write_file(directory, name, content):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def read_cells(data, columns=("text", "label"), **options):
    return [row for _, row in read_records(data, columns, **options)]


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_every_file_format_gives_the_exact_cells(tmp_path, name):
    assert read_cells(write_file(tmp_path, name, CONTENT_BY_FILE_NAME[name])) == EXPECTED_CELLS


def test_parquet_and_compressed_files_give_the_same_cells(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table(
        {"Text": [row[0] for row in EXPECTED_CELLS] + [None], "label": [row[1] for row in EXPECTED_CELLS] + ["x"]}
    )
    parquet.write_table(table, tmp_path / "a[x].parquet")
    assert read_cells(tmp_path / "a[x].parquet") == [*EXPECTED_CELLS, [None, "x"]]
    assert (
        read_cells(write_file(tmp_path, "a.csv.gz", gzip.compress(CONTENT_BY_FILE_NAME["plain.csv"].encode())))
        == EXPECTED_CELLS
    )
    assert read_cells(write_file(tmp_path, "A.CSV.GZ", (tmp_path / "a.csv.gz").read_bytes())) == EXPECTED_CELLS
    for name in ("a[x].parquet", "a.csv.gz"):
        with pytest.raises(InputError, match="cannot read"):
            read_cells(write_file(tmp_path, name, (tmp_path / name).read_bytes()[:-12]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(*[st.text('ab,;\t|"\n é', max_size=6).map("x{}".format)] * 2), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_the_output_of_the_csv_module_round_trips(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
    assert read_cells(path) == list(map(list, rows))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(rows=st.lists(st.tuples(*[st.text('a"\n ', max_size=6).map("x{}".format)] * 2), max_size=5))
def test_quoted_cells_of_a_tsv_file_may_hold_line_breaks_or_tabs(tmp_path_factory, rows):
    rows = [*rows, ("a\tb", "c")]
    path = tmp_path_factory.getbasetemp() / "written.tsv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t").writerows([("text", "label"), *rows])
    assert read_cells(path) == list(map(list, rows))


def test_unquoted_tabs_and_single_columns_keep_their_punctuation(tmp_path):
    assert read_cells(write_file(tmp_path, "a.tsv", 'text\tlabel\n"No," he said\t1\n')) == [['"No," he said', "1"]]
    assert read_cells(write_file(tmp_path, "a.csv", 'text\na, b; c\n"d\ne"\n'), ["text"]) == [["a, b; c"], ["d\ne"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body,label\nx,1\n", "no column 'text'; it has 'body', 'label'"),
        ("a.csv", "body,kind\nlabel,text\nx,y\n", "no column 'text'; it has 'body', 'kind'"),
        ("a.csv", "text,label\nx,y,1\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'text,label\nx,1\n"open,1\ny,2\n', "line 3: .*quotation"),
        ("a.csv", "text,text,label\nx,y,1\n", "2 columns named 'text'"),
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text,label\nx,1\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", '{"body": "x", "label": 1}\n', "no column 'text'"),
        ("a.jsonl", '{"text": [1], "label": 1}\n', "holds a list"),
        ("a.jsonl", '"x"\n', "expected an object"),
        ("a.jsonl", json.dumps({"text": "x" * 300}), "at most 200 characters"),
        (
            "a.jsonl",
            '{"text": "x", "label": 1}\n{"body": "y", "label": 1}\n',
            "row 2 has no column 'text'; it has 'body'",
        ),
        ("a.json", '[\n{"text": "x", "label": 1},\n]', "line [23]: not JSON"),
        ("a.csv", "text,label\nx,1\nlabel,text\n2,y\n", "line 3: a second header"),
        ("a.tsv", 'text\tlabel\n"two\nlines"\t1\n"open\n', "line 4: .*quotation"),
        ("a.csv.xz", b"not compressed", "cannot read"),
        ("a.csv.xz", lzma.compress(b"text,label\nx,1\n")[:-12], "cannot read"),
        ("a.txt", "x\n", "plain text"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 200)
    with pytest.raises(InputError, match=message):
        read_cells(write_file(tmp_path, name, content))


@pytest.mark.parametrize(
    "name", ["absent.txt", "data/absent.jsonl.gz", "./absent", "/absent", "a/b/c", "a b", "text", "json"]
)
def test_a_missing_file_is_not_treated_as_a_hub_dataset(name):
    with pytest.raises(InputError, match="no such file"):
        read_cells(name)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(texts=st.lists(st.text('a" ,', max_size=6).filter(lambda text: text.count('"') % 2), max_size=6))
def test_unbalanced_quotation_marks_in_a_tsv_file_are_text(tmp_path_factory, texts):
    rows = [[text, str(index)] for index, text in enumerate(texts)]
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert read_cells(write_file(tmp_path_factory.getbasetemp(), "quotes.tsv", content)) == rows


@pytest.mark.parametrize(("name", "content"), [("a.json", '["one", "2"]'), ("a.jsonl", '"one"\n"2"\n')])
def test_json_strings_are_documents(tmp_path, name, content):
    assert list(TextSource(write_file(tmp_path, name, content))) == ["one", "2"]


def test_json_numbers_are_not_documents(tmp_path):
    with pytest.raises(InputError, match="row 1: expected an object"):
        list(TextSource(write_file(tmp_path, "a.json", "[464, 13]")))


@pytest.mark.parametrize(
    ("name", "writer"), [("a.arrow", "new_stream"), ("a.arrow", "new_file"), ("a.feather", "new_file")]
)
def test_arrow_streams_and_feather_files_give_the_same_cells(tmp_path, name, writer):
    import pyarrow.ipc

    table = pyarrow.Table.from_pylist([{"text": text, "label": label} for text, label in EXPECTED_CELLS])
    with getattr(pyarrow.ipc, writer)(tmp_path / name, table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert read_cells(tmp_path / name) == EXPECTED_CELLS


def test_a_file_without_a_known_suffix_is_refused_if_it_may_be_structured(tmp_path):
    with pytest.raises(InputError, match="starts with a JSON object"):
        list(TextSource(write_file(tmp_path, "shard-1", '{"text": "x"}\n')))
    with pytest.raises(InputError, match="has no column 'text'"):
        TextSource(write_file(tmp_path, "shard-2", "id,text\n1,x\n"), column="text")
    assert list(TextSource(write_file(tmp_path, "a.txt", '{"text": "x"}\n'))) == ['{"text": "x"}\n']
    assert list(TextSource(write_file(tmp_path, "a.c", "{ return; }\n"))) == ["{ return; }\n"]


def test_a_long_cell_is_read_without_changing_process_state(tmp_path):
    path = write_file(tmp_path, "a.csv.gz", gzip.compress(b"text\n" + b"x" * 200_000))
    script = f"""
import csv, os
state = csv.field_size_limit(), dict(os.environ)
from sae.text.source import TextSource
for text in TextSource({str(path)!r}):
    assert len(text) > state[0]
    assert (csv.field_size_limit(), os.environ) == state
    print(len(text))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "200000"


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("label,text\n0,    return x\n", "    return x"),
        ("text,label\n    return x,0\n", "    return x"),
        ('label,text\n"a, ""b""",    return x\n', "    return x"),
        ("label, text\n0, return x\n", "return x"),
        ('label,text\n0, "a, b"\n', "a, b"),
    ],
)
def test_the_leading_spaces_of_a_csv_cell_are_text_unless_they_pad_the_delimiter(tmp_path, content, expected_text):
    (tmp_path / "code.csv").write_text(content)
    assert [cells for _, cells in read_file(tmp_path / "code.csv", ["text"])] == [[expected_text]]
