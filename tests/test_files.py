import os

import pytest
import torch

from sae import files


def test_two_writers_of_one_file_each_write_it_whole(tmp_path):
    path = tmp_path / "eval.json"
    with files.write_atomically(path) as first, first.open("w") as file:
        file.write("the first")
        files.write_json(path, {"second": 2})
        assert files.read_json(path) == {"second": 2}
        file.write(" writer")
    assert path.read_text() == "the first writer" and list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    files.write_json(path := tmp_path / "a.json", {"a": 1})
    with pytest.raises(KeyboardInterrupt), files.write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert files.read_json(path) == {"a": 1} and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_tensor_files_follow_the_umask_in_a_world_writable_directory(tmp_path, umask, expected_mode):
    tmp_path.chmod(0o777)
    previous_umask = os.umask(umask)
    try:
        files.write_tensors(tmp_path / "weights.safetensors", {"x": torch.ones(1)})
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "weights.safetensors").stat().st_mode & 0o777 == expected_mode
