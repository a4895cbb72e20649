import pytest

from sae import InputError
from sae.analysis.result_directory import lock_result_directory

FILE_NAMES = ("sweep.json", "sweep.png")


def test_an_interrupt_removes_the_result_files_and_keeps_others(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(KeyboardInterrupt), lock_result_directory(tmp_path, FILE_NAMES) as directory:
        (directory / "sweep.png").touch()
        raise KeyboardInterrupt
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"notes.txt"}


def test_an_existing_result_file_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "sweep.png").write_text("existing")
    with pytest.raises(InputError, match="already holds a sweep"), lock_result_directory("~", FILE_NAMES):
        pass
    assert (tmp_path / "sweep.png").read_text() == "existing"
