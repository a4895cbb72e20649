"""Real kills and failed writes during harvest, training and indexing.

Run as a script, this file imports everything once and forks each command to be killed, which takes milliseconds.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
from itertools import count
from pathlib import Path

import pytest

from sae.cli import main

resource = pytest.importorskip("resource")
KILL_COUNT = 50
FULL_DISK_COUNT = 6
JOBS = ["harvest", "train", "features"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, tiny_model, corpus):
    directory = tmp_path_factory.mktemp("crashes")
    fork_safe_settings = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue"}
    env = os.environ | fork_safe_settings | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, __file__, tiny_model, corpus]
    process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads((directory / "outcomes.json").read_text())


@pytest.mark.parametrize("job", JOBS)
def test_after_fifty_kills_the_last_state_opens_and_the_final_files_are_the_same(outcomes, job):
    assert outcomes[job]["kills"] == KILL_COUNT and outcomes[job]["faults"] == []
    assert outcomes[job]["opened"] > 0


@pytest.mark.parametrize("job", JOBS)
def test_after_a_write_that_fails_half_way_the_final_files_are_the_same(outcomes, job):
    assert outcomes[job]["full"] == [[1, True]] * FULL_DISK_COUNT


def run_in_fork(command, timeout_seconds=0.0, max_file_size=resource.RLIM_INFINITY):
    """The command's exit code. SIGALRM has no handler, so it ends the process at once, as SIGKILL does."""
    if not (child_pid := os.fork()):
        try:
            sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
            sys.stderr = sys.stdout
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
            signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
            os._exit(main(command))
        finally:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def read_files(directory):
    """Every file but the lock. The log's speeds, which the page repeats, differ from run to run."""
    files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    files.pop(".lock", None)
    if "dashboard/index.html" in files:
        files["dashboard/index.html"] = re.sub(rb'"tokens_per_second": *[0-9.e+]+', b"", files["dashboard/index.html"])
    lines = files.pop("metrics.jsonl", b"").splitlines()
    return files | {"log": [json.loads(line) | {"tokens_per_second": 0} for line in lines]}


def inject_faults(command, initial_directory, verify_output):
    """`command` writes `out`, initially a copy of `initial_directory`. `verify_output` opens it after each fault."""
    output_directory = Path("out")
    generator = random.Random(0)

    def reset_output():
        shutil.rmtree(output_directory, ignore_errors=True)
        shutil.copytree(initial_directory, output_directory)

    reset_output()
    assert main(command) == 0  # in this process, so that the forks inherit the loaded kernels
    expected = read_files(output_directory)
    reset_output()
    start_time = time.monotonic()
    assert run_in_fork(command) == 0
    duration = time.monotonic() - start_time
    results = {"kills": 0, "opened": 0, "faults": [], "full": []}

    def find_differences():
        actual = read_files(output_directory)
        return [name for name in actual.keys() | expected.keys() if actual.get(name) != expected.get(name)]

    reset_output()
    for attempt in count():  # each attempt continues from the previous one's output, until the command completes
        exit_code = run_in_fork(command, generator.uniform(0, duration) * (results["kills"] < KILL_COUNT))
        if exit_code == -signal.SIGALRM:
            results["kills"] += 1
            results["opened"] += verify_output(output_directory)
            continue
        faults = find_differences() if exit_code == 0 else [exit_code]
        results["faults"] += [f"attempt {attempt}: {fault}" for fault in faults]
        duration *= 0.95  # in case the measured duration was too long
        reset_output()
        if results["kills"] == KILL_COUNT:
            break
    largest_size = max(map(len, expected.values()))
    for exponent in range(FULL_DISK_COUNT):
        exit_code = run_in_fork(command, max_file_size=largest_size // 3**exponent - 1)
        verify_output(output_directory)
        results["full"].append([exit_code, run_in_fork(command) == 0 and not find_differences()])
        reset_output()
    return results


def run_jobs(model, corpus):
    from sae import SAE
    from sae.analysis.features.index import FeatureIndex
    from sae.harvest import sequences
    from sae.harvest.store import Store
    from sae.models.language_model import LanguageModel
    from sae.training import listeners

    load_model = LanguageModel.load
    models = {}

    def load_cached_model(*args, **kwargs):
        key = repr((args, kwargs))
        if key not in models:
            models[key] = load_model(*args, **kwargs)
        return models[key]

    LanguageModel.load = load_cached_model  # so that the kills occur during the job, not during loading
    sequences.CHUNK_ROWS = 200
    listeners.CHECKPOINT_INTERVAL_SECONDS = 0
    listeners.MAX_CHECKPOINT_TIME_FRACTION = 1e9
    Path("empty").mkdir()
    results = {}

    def verify_store(output_directory):
        return any(output_directory.glob("shard-*")) and sum(map(len, Store.open(output_directory).read())) > 0

    harvest_command = ["harvest", "--model", model, "--layer=0", "--context=32", "--data", corpus]
    harvest_command += ["--tokens=1000", "--out=out"]
    results["harvest"] = inject_faults(harvest_command, "empty", verify_store)
    assert main(harvest_command) == 0
    Path("out").rename("store")

    def verify_dictionary(output_directory):
        return (output_directory / "sae_weights.safetensors").exists() and SAE.load(output_directory).width == 48

    train_command = ["train", "--activations=store", "--l0=4", "--width=48", "--batch-size=64", "--tokens=2560"]
    train_command += ["--no-wandb", "--resume", "--out=out"]
    results["train"] = inject_faults(train_command, "empty", verify_dictionary)

    def verify_index(output_directory):
        page = (output_directory / "dashboard" / "index.html").read_text(encoding="utf-8")
        referenced_directories = [data for data in (output_directory / "dashboard").glob("data-*") if data.name in page]
        assert FeatureIndex.open(output_directory).token_count in (300, 1000) and len(referenced_directories) == 1
        return True

    features_command = ["features", "out", "--data=store", "--no-wandb"]
    assert main(train_command) == main([*features_command, "--tokens=300", "--overwrite"]) == 0
    Path("out").rename("run")
    results["features"] = inject_faults(features_command, "run", verify_index)
    Path("outcomes.json").write_text(json.dumps(results))


if __name__ == "__main__":
    run_jobs(*sys.argv[1:])
