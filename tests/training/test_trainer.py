"""A trainer recovers a planted dictionary at the target L0, and exports it in the units of raw activations."""

import pytest
import torch

from benchmarks.planted import PlantedDictionary
from sae import InputError, TrainConfig, train
from sae.analysis.metrics import measure
from sae.training import step_runner
from sae.training.batch import TrainingBatch
from sae.training.step_runner import StepRunner
from sae.training.trainer import Trainer

ARCHITECTURES = ["l1", "topk", "batchtopk", "jumprelu", "matryoshka"]
RECIPES = [{"arch": arch} for arch in ARCHITECTURES] + [{"recipe": "plain"}]
SMALL_SETTINGS = {"l0": 4, "width": 64, "batch_size": 128}
D = 32


@pytest.fixture(scope="module")
def planted():
    return PlantedDictionary(d=D, width=64, l0=4)


@pytest.fixture(scope="module")
def activations(planted):
    return planted.sample_activations(60_000)


def create_trainer(rows, step_count, device="cpu", **settings):
    """A new trainer, and its `step_count` batches."""
    plan = TrainConfig(tokens=128 * step_count, device=device, **SMALL_SETTINGS, **settings).create_plan(D)
    batches = [TrainingBatch.from_rows(part, D) for part in rows.to(device).split(128)[:step_count]]
    return Trainer.from_sample(plan, batches), batches


def train_batches(trainer, batches):
    for batch in batches:
        trainer.train_batch(batch)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_planted_dictionary_is_recovered_at_the_target_l0(planted, activations, recipe):
    sae = train(activations, tokens=160_000, **SMALL_SETTINGS, **recipe)
    metrics = measure(sae, [planted.sample_activations(5000)])
    assert metrics["l0"] == pytest.approx(4, rel=0.1)
    assert metrics["explained_variance"] > (0.6 if "recipe" in recipe else 0.8)
    assert planted.score_recovery(sae)["cosine"] > 0.9


@pytest.mark.parametrize("is_transcoder", [False, True])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_an_export_reproduces_the_trainer_on_raw_input(activations, recipe, is_transcoder):
    rows = 7 * activations + 3
    if is_transcoder:
        rows = torch.cat([rows, activations.flip(1).relu() / 5 - 1], 1)
    trainer, batches = create_trainer(rows, 100, precision="fp32", **recipe)
    held_out = TrainingBatch.from_rows(rows[-128:], D)
    for phase_batches in (batches[:50], batches[50:]):
        train_batches(trainer, phase_batches)
        saved_buffer = trainer.state.flat_buffer.clone()
        trainer.runner.launch_step(held_out, step_size=0.0)
        trainer.runner.synchronize_steps()
        output = trainer.runner.output
        trainer.state.flat_buffer.copy_(saved_buffer)
        if recipe.get("arch") in ("batchtopk", "matryoshka"):
            # The step selects by the batch's own cutoff and the export by the threshold, so make the two equal.
            trainer.state.threshold.fill_(0.9999 * output.codes[output.codes > 0].min())
        sae = trainer.export_dictionary()
        trainer.state.flat_buffer.copy_(saved_buffer)

        expected_errors = output.errors / trainer.scaling.scale[-1]
        rows_agree = torch.isclose(sae(held_out.inputs) - held_out.targets, expected_errors, atol=1e-3).all(1)
        assert rows_agree.float().mean() > 0.98


def test_an_export_is_unchanged_by_later_steps(activations):
    trainer, batches = create_trainer(activations, 20, arch="jumprelu")
    train_batches(trainer, batches[:10])
    sae = trainer.export_dictionary()
    expected = {name: tensor.clone() for name, tensor in sae.state_dict().items()}
    train_batches(trainer, batches[10:])
    torch.testing.assert_close(dict(sae.state_dict()), expected, atol=0, rtol=0)


def test_a_transcoder_learns_targets_that_are_a_separate_tensor(activations):
    targets = (3 * activations.flip(1) + 1).half()
    batches = [TrainingBatch(*pair) for pair in zip(activations.split(128), targets.split(128), strict=True)]
    plan = TrainConfig(tokens=128 * 400, device="cpu", **SMALL_SETTINGS).create_plan(D)
    trainer = Trainer.from_sample(plan, batches)
    train_batches(trainer, batches[:400])
    held_out = torch.cat([activations, targets], 1)[-4000:]
    assert measure(trainer.export_dictionary(), held_out)["explained_variance"] > 0.7


def test_an_autoencoder_refuses_separate_targets(activations):
    trainer, batches = create_trainer(activations, 10)
    with pytest.raises(InputError, match="expected targets to be the same tensor as inputs"):
        trainer.train_batch(TrainingBatch(batches[0].inputs, batches[1].inputs))


def test_a_few_outlier_rows_do_not_degrade_a_run(planted, activations):
    with_outliers = activations.clone()
    with_outliers[::1000] *= 100
    held_out = [planted.sample_activations(5000)]
    expected = measure(train(activations, tokens=60_000, **SMALL_SETTINGS), held_out)
    actual = measure(train(with_outliers, tokens=60_000, **SMALL_SETTINGS), held_out)
    assert actual["explained_variance"] > expected["explained_variance"] - 0.03


def test_a_fixed_coefficient_sets_the_sparsity(activations):
    l0_by_coefficient = {
        l1: measure(train(activations, tokens=40_000, l1=l1, **SMALL_SETTINGS), [activations[:2000]])["l0"]
        for l1 in (0.3, 3)
    }
    assert l0_by_coefficient[0.3] > 1.5 * l0_by_coefficient[3]


def test_a_batch_with_too_many_pairs_is_split_in_halves(activations, monkeypatch):
    expected = measure(train(activations, tokens=12_800, **SMALL_SETTINGS), [activations[:2000]])
    run_step = StepRunner._run_step
    row_counts = []

    def run_step_and_record(self, batch):
        row_counts.append(batch.row_count)
        return run_step(self, batch)

    monkeypatch.setattr(step_runner, "MAX_PAIR_COUNT", 400)
    monkeypatch.setattr(StepRunner, "_run_step", run_step_and_record)
    actual = measure(train(activations, tokens=12_800, **SMALL_SETTINGS), [activations[:2000]])
    assert min(row_counts) <= 64
    assert actual["explained_variance"] > expected["explained_variance"] - 0.02


def test_overflowing_the_capacity_changes_no_result(activations):
    reference_trainer, batches = create_trainer(activations, 30)
    train_batches(reference_trainer, batches)
    trainer, _ = create_trainer(activations, 30)
    trainer.runner.kernels.supports_cuda_graphs = True  # only such kernels have their capacity resized
    trainer.runner.capacity = 64
    train_batches(trainer, batches)
    assert trainer.runner.capacity > 64
    assert torch.equal(trainer.export_dictionary().encoder, reference_trainer.export_dictionary().encoder)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("is_transcoder", [False, True])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_cuda_graph_gives_the_weights_of_eager_steps_on_the_last_gpu(activations, recipe, is_transcoder):
    rows = torch.cat([activations, activations.flip(1)], 1) if is_transcoder else activations
    encoders = []
    for uses_cuda_graph in (True, False):
        trainer, batches = create_trainer(rows, 50, device=f"cuda:{torch.cuda.device_count() - 1}", **recipe)
        trainer.runner.uses_cuda_graph &= uses_cuda_graph
        train_batches(trainer, batches)
        encoders.append(trainer.export_dictionary().encoder)
    assert torch.equal(*encoders)


def test_a_nan_late_in_the_data_stops_the_run_before_it_reaches_the_weights(activations):
    rows = activations.clone()
    rows[20_000, 3] = torch.nan
    trainer, batches = create_trainer(rows, 400)
    with pytest.raises(InputError, match="NaN"):
        train_batches(trainer, batches)
    assert all(tensor.isfinite().all() for tensor in trainer.state.gather_tensors().values())


def test_dead_latents_are_resampled():
    # More planted features than latents, so that every latent is useful.
    rows = PlantedDictionary(d=D, width=200, l0=4).sample_activations(60_000)
    trainer, batches = create_trainer(rows, 468)
    trainer.state.b_enc[:20] -= 30
    train_batches(trainer, batches)
    assert measure(trainer.export_dictionary(), [rows[:5000]])["dead_fraction"] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_train_like_fp32(activations, dtype):
    expected = measure(train(activations, tokens=76_800, **SMALL_SETTINGS), [activations[:4000]])
    actual = measure(train(activations.to(dtype), tokens=76_800, **SMALL_SETTINGS), [activations[:4000]])
    assert actual["explained_variance"] == pytest.approx(expected["explained_variance"], abs=0.02)


@pytest.mark.parametrize(("l0", "width"), [(16, 128), (64, 128)])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_high_l0_is_reached(recipe, l0, width):
    rows = PlantedDictionary(d=16, width=32, l0=3).sample_activations(20_000)
    sae = train(rows[2000:], l0=l0, width=width, batch_size=64, tokens=64 * 600, **recipe)
    metrics = measure(sae, rows[:2000])
    assert metrics["l0"] == pytest.approx(l0, rel=0.1)
    assert metrics["explained_variance"] > 0.9


@pytest.mark.parametrize("arch", ["l1", "jumprelu"])
def test_the_logged_dead_fraction_is_that_of_measure_on_as_many_tokens(activations, arch):
    plan = TrainConfig(l0=4, width=512, batch_size=128, tokens=128 * 400, arch=arch, device="cpu").create_plan(D)
    batches = [TrainingBatch(rows, rows) for rows in activations.split(128)[:400]]
    trainer = Trainer.from_sample(plan, batches)
    train_batches(trainer, batches)
    metrics = trainer.compute_metrics()
    expected = measure(trainer.export_dictionary(), activations[-metrics["dead_fraction_tokens"] :])["dead_fraction"]
    assert expected > 0.3
    assert metrics["dead_fraction"] == pytest.approx(expected, abs=0.06)
