"""A run inside the directory that it reads."""

import shutil

from sae.cli import main
from sae.text.corpus import Corpus


def test_a_run_inside_its_data_directory_trains_and_resumes(tmp_path, corpus, tiny_model):
    shutil.copy(corpus, tmp_path)
    fingerprint = Corpus(tmp_path).fingerprint
    run = tmp_path / "runs" / "a"
    arguments = ["train", "--model", str(tiny_model), "--layer", "0", "--data", str(tmp_path), "--out", str(run)]
    arguments += ["--tokens", "4096", "--width", "64", "--l0", "4", "--context", "32", "--no-wandb"]
    assert main(arguments) == 0
    assert (run / "eval.json").exists()
    assert Corpus(tmp_path).fingerprint == fingerprint
    assert main([*arguments, "--resume"]) == 0
