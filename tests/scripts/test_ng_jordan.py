import runpy
from pathlib import Path

import numpy as np
import pytest

SCRIPT_PATH = Path(__file__).parents[2] / "scripts" / "ng_jordan.py"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT_PATH))


@pytest.fixture
def data_directory(script, tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(20) % 4
    for file_name, _ in script["TASKS"].values():
        rows = np.column_stack([rng.normal(50 * y), y])
        np.savetxt(tmp_path / file_name, rows, delimiter=",", header="x,label", comments="")
    return tmp_path


@pytest.mark.filterwarnings("ignore:Data has no positive values")
def test_prints_a_table_per_task_and_draws_the_figure(script, data_directory, capsys):
    script["main"](data_directory, data_directory / "figure.png", splits=2)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if row[:1] == ["6"]] == [["6", "0.000", "0.000", "0.000"]] * 7
    assert (data_directory / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_missing_files_are_named(script, tmp_path):
    with pytest.raises(SystemExit, match=r"lacks adult\.csv"):
        script["main"](tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"), [("x;label\n1;0\n", "comma-separated"), ("x,label\n1,1\n2,2\n", "labels 0 and 1")]
)
def test_an_invalid_file_is_named_with_the_cause(script, data_directory, content, cause):
    (data_directory / "pima.csv").write_text(content)
    with pytest.raises(SystemExit, match=rf"pima\.csv .*{cause}"):
        script["main"](data_directory, data_directory / "figure.png")
