"""`sae train` and `train`, from end to end."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from benchmarks.planted import PlantedDictionary
from sae import SAE, InputError, Scope, train
from sae.cli import main
from sae.dictionary.origin import Origin
from sae.files import lock_directory
from sae.harvest import batches
from sae.harvest.store import harvest
from sae.kernels.cpu import CpuKernels
from sae.kernels.reference import Kernels
from sae.pipeline import train_and_report
from sae.training import listeners
from sae.training.step_runner import StepRunner

ARCHITECTURES = ["l1", "topk", "batchtopk", "jumprelu", "matryoshka"]
SMALL_SETTINGS = {"l0": 4, "width": 48, "batch_size": 64, "tokens": 64 * 60, "wandb": False}
FLAGS = ["--l0=4", "--width=48", "--batch-size=64", "--tokens=3840", "--no-wandb"]
ACTIVATIONS = PlantedDictionary(d=16, width=32, l0=3).sample_activations(2500)


@pytest.fixture(autouse=True)
def enable_keyboard_interrupt():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def array_path(tmp_path):
    np.save(tmp_path / "x.npy", ACTIVATIONS.numpy())
    return str(tmp_path / "x.npy")


def read_weights(run):
    return (Path(run) / "sae_weights.safetensors").read_bytes()


def read_log(run):
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [{**json.loads(line), "tokens_per_second": 0} for line in lines]


def run_during_step(monkeypatch, step, action=lambda: signal.raise_signal(signal.SIGINT)):
    """Call `action` once, inside the training step with that number."""
    launch_step = StepRunner.launch_step
    step_numbers = count(1)

    def launch_step_and_act(self, *args):
        launch_step(self, *args)
        if next(step_numbers) == step:
            action()

    monkeypatch.setattr(StepRunner, "launch_step", launch_step_and_act)


@pytest.mark.parametrize(
    ("arch", "step"), [*((arch, 47) for arch in ARCHITECTURES), ("l1", 10), ("l1", 55), ("l1", 60)]
)
def test_a_run_resumed_after_ctrl_c_equals_an_uninterrupted_one(array_path, tmp_path, monkeypatch, capsys, arch, step):
    command = ["train", "--activations", array_path, "--arch", arch, *FLAGS, "--out"]
    assert main([*command, str(tmp_path / "uninterrupted")]) == 0
    run_during_step(monkeypatch, step)
    assert main([*command, str(tmp_path / "run")]) == 130
    assert "--resume" in capsys.readouterr().err
    assert SAE.load(tmp_path / "run").metadata["training"]["tokens"] == 64 * step
    assert main(["train", "--resume", "--out", str(tmp_path / "run")]) == 0
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "uninterrupted")
    assert not (tmp_path / "run" / "checkpoint.safetensors").exists()


def test_sigterm_saves_a_checkpoint_and_no_model_library_is_imported(array_path, tmp_path):
    command = ["train", "--activations", array_path, *FLAGS, "--tokens=64000", "--out"]
    code = "import sys; sys.modules.update(dict.fromkeys(['transformers', 'datasets', 'wandb', 'sae.analysis']))\n"
    code += "import sae.cli, sae.training.listeners\n"
    code += "sae.training.listeners.CHECKPOINT_INTERVAL_SECONDS = 0; sys.exit(sae.cli.main())"
    with subprocess.Popen([sys.executable, "-c", code, *command, tmp_path / "run"]) as process:
        while process.poll() is None and not (tmp_path / "run" / "checkpoint.safetensors").exists():
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 130
    assert main([*command, str(tmp_path / "run"), "--resume"]) == main([*command, str(tmp_path / "uninterrupted")]) == 0
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "uninterrupted")


@pytest.mark.parametrize("failing_write", range(1, 8))
def test_a_disk_that_fills_at_any_write_loses_nothing(array_path, tmp_path, monkeypatch, capsys, failing_write):
    command = ["train", "--activations", array_path, *FLAGS, "--out"]
    fsync = os.fsync
    write_numbers = count(1)
    monkeypatch.setattr(listeners, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(listeners, "MAX_CHECKPOINT_TIME_FRACTION", 1e9)

    def fsync_or_fail(descriptor):
        if next(write_numbers) == failing_write:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_or_fail)
    assert main([*command, str(tmp_path / "run")]) == 1
    assert capsys.readouterr().err.splitlines()[-1].endswith("No space left on device")
    assert main([*command, str(tmp_path / "run"), "--resume"]) == main([*command, str(tmp_path / "uninterrupted")]) == 0
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")


@pytest.mark.parametrize("settings", [*({"arch": arch} for arch in ARCHITECTURES), {"recipe": "plain"}], ids=str)
def test_saelens_loads_the_run_and_gives_the_same_codes(tmp_path, settings):
    sae_lens = pytest.importorskip("sae_lens")
    sae = train(5 * ACTIVATIONS + 2, tmp_path / "run", **SMALL_SETTINGS, **settings)
    saelens_sae = sae_lens.SAE.load_from_disk(str(tmp_path / "run"))
    x = 5 * ACTIVATIONS[:300] + 2
    codes = sae.encode(x)
    torch.testing.assert_close(codes.to_dense(), saelens_sae.encode(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sae.decode(codes), saelens_sae(x), atol=1e-4, rtol=1e-4)
    assert (saelens_sae.cfg.architecture() == "standard") == ("recipe" in settings)


@pytest.mark.parametrize("settings", [*({"arch": arch} for arch in ARCHITECTURES), {"site": "transcoder"}], ids=str)
def test_a_run_from_a_model_can_be_explored_probed_and_steered(tiny_model, corpus, tmp_path, settings):
    pytest.importorskip("datasets")
    train(out=tmp_path / "run", model=tiny_model, layer=1, data=corpus, **SMALL_SETTINGS, **settings)
    scope = Scope.load(tmp_path / "run")
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["explained_variance"] > 0.1
    assert (tmp_path / "run" / "dashboard" / "index.html").exists()
    feature = scope.search("bridge")[0]
    steered = scope.generate("The cat", clamp={feature.id: 20 * feature.max_activation}, seed=0)
    assert steered != scope.generate("The cat", seed=0)
    texts = [f"{subject} sees {number} stones" for number in range(20) for subject in ("The cat", "Our teacher")]
    assert scope.probe(texts, ["cat", "teacher"] * 20).predict(["The cat sees stones"])[0] == "cat"


def test_the_command_needs_only_its_required_flags(tiny_model, corpus, tmp_path, monkeypatch, capsys):
    pytest.importorskip("datasets")
    monkeypatch.setattr("sae.training.config.DEFAULT_TOKEN_COUNT", 5120)
    command = ["train", f"--model={tiny_model}", "--layer=0", f"--data={corpus}", "--json", "--out"]
    assert main([*command, str(tmp_path / "uninterrupted")]) == 0
    assert {"l0", "explained_variance", "delta_ce", "page"} <= json.loads(capsys.readouterr().out).keys()
    assert list((tmp_path / "uninterrupted" / "wandb").glob("offline-run-*"))
    run_during_step(monkeypatch, 13)
    assert main([*command, str(tmp_path / "run"), "--no-wandb"]) == 130
    assert main(["train", "--resume", "--out", str(tmp_path / "run")]) == 0
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")
    evaluation = Scope.load(tmp_path / "run").evaluate(corpus, 300, overwrite=True)
    assert train_and_report({"out": tmp_path / "run", "resume": True})[1].items() >= evaluation.items()
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["tokens"] == 300


@pytest.mark.parametrize(
    "change",
    [{"l0": 6}, {"width": 40}, {"tokens": 3000}, {"batch_size": 32}, {"learning_rate": 1e-3}, {"l1": 0.5}, {"seed": 1}],
    ids=str,
)
def test_each_setting_changes_the_dictionary(change):
    baseline = train(ACTIVATIONS, **SMALL_SETTINGS).decoder
    assert torch.equal(baseline, train(ACTIVATIONS, **SMALL_SETTINGS).decoder)
    assert not torch.equal(baseline, train(ACTIVATIONS, **SMALL_SETTINGS | change).decoder)


@pytest.mark.parametrize(
    ("settings", "expected_kernels"), [({"kernels": "plain"}, Kernels), ({"precision": "fp32"}, CpuKernels)], ids=str
)
def test_the_exact_options_train_in_fp32_and_learn_nearly_the_same_dictionary(monkeypatch, settings, expected_kernels):
    # Rounding can change the row to which a dead latent is reset.
    monkeypatch.setattr("sae.training.resampling.RESAMPLING_END_FRACTION", 0)
    default_sae = train(ACTIVATIONS, **SMALL_SETTINGS, device="cpu")
    launch_step = StepRunner.launch_step
    observed = set()
    select_fastest_method = MagicMock(return_value="fp32")

    def launch_step_and_record(self, *args):
        launch_step(self, *args)
        observed.add((type(self.kernels), self.output.inputs.dtype, select_fastest_method.called))

    monkeypatch.setattr(StepRunner, "launch_step", launch_step_and_record)
    # On some CPUs the fastest method is fp32, which would hide an ignored option.
    monkeypatch.setattr("sae.kernels.cpu.select_fastest_method", select_fastest_method)
    exact_sae = train(ACTIVATIONS, **SMALL_SETTINGS, **settings, device="cpu")
    assert observed == {(expected_kernels, torch.float32, False)}
    torch.testing.assert_close(exact_sae.decoder, default_sae.decoder, atol=0.05, rtol=0)


@pytest.mark.parametrize(("tokens", "repeats"), [(2300, False), (2600, True)])
def test_only_a_source_that_is_too_short_is_repeated(capsys, tokens, repeats):
    token_count = train(ACTIVATIONS, **SMALL_SETTINGS | {"tokens": tokens}).metadata["training"]["tokens"]
    assert abs(token_count - tokens) < 64
    assert (token_count > len(ACTIVATIONS)) == ("are repeated" in capsys.readouterr().err) == repeats


def test_any_iterable_of_batches_trains(monkeypatch):
    def yield_from_one_buffer():
        buffer = torch.empty(100, 16)
        return (buffer.copy_(batch) for batch in ACTIVATIONS.split(100))

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ACTIVATIONS), batch_size=77)
    for source in (yield_from_one_buffer(), loader, list(ACTIVATIONS.numpy().reshape(25, 100, 16))):
        assert torch.equal(train(source, **SMALL_SETTINGS).decoder, train(ACTIVATIONS, **SMALL_SETTINGS).decoder)
    monkeypatch.setattr(batches, "MAX_IN_MEMORY_VALUES", 1000)
    other_loader = torch.utils.data.DataLoader(ACTIVATIONS, batch_size=100)
    assert torch.equal(train(loader, **SMALL_SETTINGS).decoder, train(other_loader, **SMALL_SETTINGS).decoder)
    with pytest.raises(InputError, match="ended after 2,500 rows"):
        train(yield_from_one_buffer(), **SMALL_SETTINGS)
    with pytest.raises(InputError, match="texts go in `data`"):
        train(["A dog sees the city."], **SMALL_SETTINGS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "l0 = 9\nbatch-size = 64\ntokens = 3_840\nlearning_rate = 1e-3\nwandb = false\n"),
        ("b.YAML", "\ufeffL0: 9\r\nbatch_size: 64\r\n\r\ntokens: 3.84e+3\r\nlearning-rate: 1e-3\r\nwandb: no\r\n"),
    ],
)
def test_a_config_file_sets_flags_and_flags_override_it(array_path, tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    flags = ["--activations", array_path, "--width", "48", "--l0", "4", "--out", str(tmp_path / "run")]
    assert main(["train", "--config", str(tmp_path / name), *flags]) == 0
    assert torch.equal(
        SAE.load(tmp_path / "run").decoder, train(ACTIVATIONS, **SMALL_SETTINGS, learning_rate=1e-3).decoder
    )
    assert not (tmp_path / "run" / "wandb").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--width=0"], "width must be above 0"),
        (["--l0=48"], "below the width"),
        (["--l0=nan"], "l0 must be above 0"),
        (["--arch=topk", "--l0=2.5"], "whole number"),
        (["--arch=topk", "--l1=1"], "apply to --arch l1"),
        (["--width=100000000000"], "GB of memory"),
        (["--batch-size=1000000000000", "--tokens=1000000000000"], "in batches of 1,000,000,000,000 rows, needs"),
        (["--device=abacus"], "abacus"),
        (["--layer=3"], "--layer applies"),
        (["--activations=missing.npy"], "missing.npy"),
        (["--activations=flat.npy"], "all the same"),
        (["--activations=nan.npy"], "NaN"),
        (["--config=typo.toml"], "did you mean width"),
        (["--config=broken.toml"], "cannot read broken.toml"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_directory_unused(
    array_path, tmp_path, monkeypatch, capsys, flags, cause
):
    monkeypatch.chdir(tmp_path)
    np.save("flat.npy", np.ones((5000, 16)))
    np.save("nan.npy", np.full((5000, 16), np.nan))
    Path("typo.toml").write_text("widht = 3")
    Path("broken.toml").write_text("width: 3")
    command = ["train", "--activations", array_path, "--out=run", *FLAGS]
    assert main([*command, *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert main(command) == 0


def test_an_existing_run_is_never_overwritten(array_path, tmp_path, monkeypatch):
    run = tmp_path / "run"
    run_during_step(monkeypatch, 20)
    with pytest.raises(KeyboardInterrupt):
        train(array_path, run, **SMALL_SETTINGS)
    original_weights = read_weights(run)
    with pytest.raises(InputError, match="already holds a run"):
        train(array_path, run, **SMALL_SETTINGS)
    with pytest.raises(InputError, match=r"started with --l0 4\.0, not 5\.0"):
        train(out=run, resume=True, l0=5)
    with pytest.raises(InputError, match="data or the model differs"):
        train(ACTIVATIONS + 1, run, resume=True)
    with pytest.raises(InputError, match="holds no run to resume"):
        train(out=tmp_path / "mistyped", resume=True)
    with pytest.raises(InputError, match="is not empty"):
        train(array_path, tmp_path, resume=True, **SMALL_SETTINGS)
    with lock_directory(run):
        command = [sys.executable, "-m", "sae", "train", "--resume", "--out", run]
        assert "another command is writing" in subprocess.run(command, capture_output=True, text=True).stderr
    checkpoint = run / "checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged.*delete it"):
        train(out=run, resume=True)
    assert read_weights(run) == original_weights


def test_while_a_run_trains_other_commands_may_read_it_but_not_write_it(
    tiny_model, corpus, tmp_path, monkeypatch, capsys
):
    run = tmp_path / "a [1] é"
    exit_codes = []
    store = harvest(Origin(str(tiny_model), 0), corpus, tmp_path / "store", 1000).path
    monkeypatch.setattr(listeners, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `main` sets a handler, which only the main thread may

    def run_other_commands():
        commands = [["eval", run], ["features", run], ["harvest", f"--model={tiny_model}", "--layer=0", "--out", run]]
        argument_lists = [[*map(str, command), f"--data={corpus}", "--tokens=200"] for command in commands]
        with ThreadPoolExecutor(1) as executor:
            exit_codes.extend(executor.map(main, argument_lists))
        assert (run / "eval.json").exists()

    run_during_step(monkeypatch, 25, run_other_commands)
    assert torch.equal(train(store, run, **SMALL_SETTINGS).decoder, train(store, **SMALL_SETTINGS).decoder)
    assert exit_codes == [0, 1, 1]
    assert "another command is writing" in capsys.readouterr().err
    assert Scope.load(run).evaluate().items() <= json.loads((run / "eval.json").read_text()).items()


def test_a_run_that_diverges_raises_and_saves_no_dictionary(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(ACTIVATIONS, tmp_path / "run", **SMALL_SETTINGS, learning_rate=1e30)
    assert [path.name for path in tmp_path.glob("run/*.safetensors")] == ["held_out.safetensors"]


def test_a_hanging_or_failing_wandb_loses_no_run(tmp_path, monkeypatch):
    wandb = MagicMock(run=None)
    released = threading.Event()
    wandb.init().log.side_effect = OSError("no space left on device")
    wandb.init().finish.side_effect = lambda code: released.wait()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("sae.dashboards.tracking.TIMEOUT_SECONDS", 0.1)
    sae = train(ACTIVATIONS, tmp_path / "run", **SMALL_SETTINGS | {"wandb": True})
    released.set()
    assert torch.equal(sae.decoder, train(ACTIVATIONS, **SMALL_SETTINGS).decoder)
    assert read_log(tmp_path / "run")[-1]["step"] == 60


def test_a_resume_needs_disk_only_for_what_it_adds(tmp_path, monkeypatch):
    run_during_step(monkeypatch, 20)
    with pytest.raises(KeyboardInterrupt):
        train(ACTIVATIONS, tmp_path / "run", **SMALL_SETTINGS)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9 * 4 * 48 * 16))
    with pytest.raises(InputError, match="of disk, but"):
        train(ACTIVATIONS, tmp_path / "new", **SMALL_SETTINGS)
    assert train(ACTIVATIONS, tmp_path / "run", resume=True).metadata["training"]["tokens"] == SMALL_SETTINGS["tokens"]


def test_a_stopped_run_of_format_1_resumes_on_all_of_its_rows_and_says_so(tmp_path, capsys):
    fixture = Path(__file__).parent / "fixtures" / "stopped-run-v1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    assert json.loads((run / "train.json").read_text())["version"] == 1
    sae = train(fixture / "x.npy", run, resume=True)
    # Version 1's own result. The last steps differ a little, since the migration factors Adam's second moment.
    expected_decoder = torch.from_numpy(np.load(fixture / "decoder.npy"))
    assert torch.cosine_similarity(sae.decoder, expected_decoder).min() > 0.995
    stopped_decoder = SAE.load(fixture / "run").decoder
    assert (sae.decoder - expected_decoder).norm() < 0.5 * (stopped_decoder - expected_decoder).norm()
    assert [line["step"] for line in read_log(run)] == [10, 20, 30]
    assert sae.metadata["evaluation"]["held_out"] is json.loads((run / "eval.json").read_text())["held_out"] is False
    assert "not known to be of held-out data" in capsys.readouterr().err
    assert not (run / "wandb").exists()
    with pytest.raises(InputError, match="give --data"):
        Scope.load(run).evaluate()


def stop_run(monkeypatch, *args, step=25, **settings):
    run_during_step(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        train(*args, **SMALL_SETTINGS | settings)


def truncate_file(path, byte_count=9):
    path.write_bytes(path.read_bytes()[:-byte_count])


@pytest.mark.parametrize("row_index", [0, 1234, 2499])
def test_a_resume_is_refused_after_one_value_of_the_array_changes(array_path, tmp_path, monkeypatch, row_index):
    stop_run(monkeypatch, array_path, tmp_path / "run")
    changed = ACTIVATIONS.numpy().copy()
    changed[row_index, 7] += 1
    np.save(array_path, changed)
    with pytest.raises(InputError, match="differs"):
        train(out=tmp_path / "run", resume=True)


def test_a_run_keeps_its_original_rows_when_its_store_is_extended(tiny_model, corpus, tmp_path, monkeypatch):
    origin = Origin(str(tiny_model), 0, context=32)
    store = harvest(origin, corpus, tmp_path / "store", 1500).path
    expected = train(store, **SMALL_SETTINGS).decoder
    stop_run(monkeypatch, store, tmp_path / "run")
    assert harvest(origin, corpus, store, 4000).rows == 4000
    assert torch.equal(train(out=tmp_path / "run", resume=True).decoder, expected)


def test_a_resume_is_refused_after_the_model_changes(tiny_model, corpus, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    stop_run(monkeypatch, out=tmp_path / "run", model=model, layer=0, data=corpus)
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    with pytest.raises(InputError, match="other weights than when the run was started"):
        train(out=tmp_path / "run", resume=True)
    assert train(out=tmp_path / "run", resume=True, model=tiny_model).metadata["evaluation"]["held_out"]


def test_resuming_an_indexed_run_never_leaves_the_page_of_older_weights(tiny_model, corpus, tmp_path, monkeypatch):
    run = tmp_path / "run"
    page_path = run / "dashboard" / "index.html"
    stop_run(monkeypatch, out=run, model=tiny_model, layer=0, data=corpus)
    assert main(["features", str(run), f"--data={corpus}", "--tokens=20000"]) == 0
    stale_page = page_path.read_text(encoding="utf-8")
    stop_run(monkeypatch, out=run, resume=True, step=10)
    assert not page_path.exists()
    train(out=run, resume=True)
    assert page_path.read_text(encoding="utf-8") != stale_page
    assert Scope.load(run).features.token_count == 10_000
    assert not (run / "wandb").exists()  # --no-wandb is remembered


@pytest.mark.parametrize("name", ["metrics.jsonl", "held_out.safetensors", "sae_weights.safetensors"])
def test_a_resume_rebuilds_a_truncated_file(array_path, tmp_path, monkeypatch, name):
    expected = train(array_path, tmp_path / "uninterrupted", **SMALL_SETTINGS)
    stop_run(monkeypatch, array_path, tmp_path / "run")
    truncate_file(tmp_path / "run" / name)
    assert train(out=tmp_path / "run", resume=True).metadata == expected.metadata
    assert read_log(tmp_path / "run")[-4:] == read_log(tmp_path / "uninterrupted")[-4:]
    assert Scope.load(tmp_path / "run").evaluate().items() <= expected.metadata["evaluation"].items()


@pytest.mark.parametrize(
    ("name", "command", "remedy"),
    [
        ("train.json", ["train", "--resume", "--out"], "another --out"),
        ("held_out.safetensors", ["eval"], "sae train --resume"),
        ("sae_weights.safetensors", ["train", "--resume", "--out"], "restore it"),
        ("sae_weights.safetensors", ["eval"], "restore it"),
        ("sae_weights.safetensors", ["features"], "restore it"),
    ],
)
def test_a_truncated_file_is_named_with_its_remedy(array_path, tmp_path, capsys, name, command, remedy):
    train(array_path, tmp_path / "run", **SMALL_SETTINGS)
    truncate_file(tmp_path / "run" / name)
    assert main([*command, str(tmp_path / "run")]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert f"{name} is damaged" in line and remedy in line


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_resume_does_not_keep_the_checkpoint_mapped(array_path, tmp_path, monkeypatch):
    stop_run(monkeypatch, array_path, tmp_path / "run")
    mappings = []
    run_during_step(monkeypatch, 3, lambda: mappings.append(Path("/proc/self/maps").read_text()))
    train(out=tmp_path / "run", resume=True)
    assert str(tmp_path / "run" / "checkpoint.safetensors") not in mappings[0]


def test_a_run_inside_its_own_data_directory_is_not_read_as_text(tiny_model, corpus, tmp_path, monkeypatch):
    shutil.copy(corpus, tmp_path / "corpus.txt")
    run = tmp_path / "runs" / "a"
    stop_run(monkeypatch, out=run, model=tiny_model, layer=0, data=tmp_path)
    train(out=run, resume=True)
    assert Scope.load(run).evaluate(tmp_path)["held_out"]
    assert Scope.load(run).features.token_count == 10_000


def test_the_wandb_choices_are_remembered_by_a_resume(array_path, tmp_path, monkeypatch):
    from sae.dashboards import tracking

    observed_choices = []
    monkeypatch.setattr(
        tracking, "Tracker", lambda path, choices, config, group: observed_choices.append(choices) or MagicMock()
    )
    command = ["train", "--activations", array_path, *FLAGS[:-1], "--resume", "--out", str(tmp_path / "run")]
    for flags in ([], ["--upload-text"], [], ["--no-wandb"], [], ["--wandb", "--no-upload-text"], []):
        assert main([*command, *flags]) == 0
    assert [choices.enabled for choices in observed_choices] == [True, True, True, False, False, True, True]
    assert [choices.upload_text for choices in observed_choices] == [False, True, True, True, True, False, False]
