"""Extreme rows and dimensions do not keep the rest of the data from being learned."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from benchmarks.planted import PlantedDictionary
from sae import InputError, TrainConfig
from sae.analysis.metrics import measure
from sae.training.batch import TrainingBatch
from sae.training.checkpoint import deserialize_checkpoint, serialize_checkpoint
from sae.training.scaling import Scaling
from sae.training.trainer import Trainer

D = 64
BATCH_SIZE = 128
HELD_OUT_ROW_COUNT = 4000
GENERATOR = torch.Generator().manual_seed(1)
ROWS = PlantedDictionary(d=D, width=128, l0=4).sample_activations(500 * BATCH_SIZE + HELD_OUT_ROW_COUNT)
SAMPLE_KEYS = torch.rand(len(ROWS), generator=GENERATOR)
SHIFTS = torch.randn(2, D, generator=GENERATOR) / 4  # each has about the norm of a row
NOISE = torch.randn(ROWS.shape, generator=GENERATOR)
RECIPES = [{"arch": arch} for arch in ("l1", "topk", "batchtopk", "jumprelu", "matryoshka")] + [{"recipe": "plain"}]


def create_trainer(rows, step_count=500, **settings):
    config = TrainConfig(l0=6, width=192, batch_size=BATCH_SIZE, tokens=BATCH_SIZE * step_count, **settings)
    batches = [TrainingBatch.from_rows(part, D) for part in rows[HELD_OUT_ROW_COUNT:].split(BATCH_SIZE)[:step_count]]
    return Trainer.from_sample(config.create_plan(D), batches), batches


def run_training(rows, step_count=500, **settings):
    trainer, batches = create_trainer(rows, step_count, device="cpu", **settings)
    for batch in batches:
        trainer.train_batch(batch)
    return trainer


@torch.no_grad()
def compute_held_out_r2(trainer, rows, is_selected=None, columns=slice(None)):
    held_out = rows[:HELD_OUT_ROW_COUNT]
    if is_selected is not None:
        held_out = held_out[is_selected[:HELD_OUT_ROW_COUNT]]
    reconstruction = trainer.export_dictionary()(held_out)
    return r2_score(held_out[:, columns].double(), reconstruction[:, columns].double(), multioutput="variance_weighted")


def create_rows_with_both_extremes():
    rows = ROWS.clone()
    rows[:, :3] *= 30
    rows[SAMPLE_KEYS < 0.09] += 200 * SHIFTS[0]
    return rows


@pytest.fixture(scope="module")
def clean_r2():
    return compute_held_out_r2(run_training(ROWS), ROWS)


def test_ordinary_data_gets_its_mean_and_one_scale():
    rows = ROWS[:8000] * torch.linspace(1, 5, D)
    scaling = Scaling.fit(TrainingBatch(rows, rows), max_reserved_count=16)
    assert scaling.outliers is None
    torch.testing.assert_close(scaling.mean, rows.mean(0))
    torch.testing.assert_close(scaling.scale, rows.var(0, correction=0).mean().rsqrt().expand(D))


@pytest.mark.parametrize(
    ("count", "factor", "is_noise"), [(3, 32, False), (3, 1000, False), (10, 32, False), (1, 1000, True)]
)
def test_extreme_dimensions_and_the_others_are_both_learned(clean_r2, count, factor, is_noise):
    rows = ROWS.clone()
    rows[:, :count] = factor * (NOISE if is_noise else ROWS)[:, :count]
    trainer = run_training(rows)
    assert compute_held_out_r2(trainer, rows, columns=slice(count, None)) > clean_r2 - 0.03
    assert compute_held_out_r2(trainer, rows, columns=slice(count)) > clean_r2 - 0.03
    torch.testing.assert_close(trainer.export_dictionary().decoder.norm(dim=1), torch.ones(192))


@pytest.mark.parametrize("common_row", [ROWS[0], torch.zeros(D), 40 * SHIFTS[0]], ids=["typical", "zero", "distant"])
def test_a_majority_of_nearly_equal_rows_leaves_the_others_learned(clean_r2, common_row):
    is_common = SAMPLE_KEYS < 0.6
    rows = torch.where(is_common[:, None], common_row + NOISE / 1000, ROWS)
    assert compute_held_out_r2(run_training(rows), rows, ~is_common) > clean_r2 - 0.03


@pytest.mark.parametrize(
    "shifts",
    [[8 * SHIFTS[0]], [1000 * SHIFTS[0]], [60 * SHIFTS[0], -60 * SHIFTS[0], 20 * SHIFTS[1]]],
    ids=["near", "far", "three"],
)
def test_each_shifted_cluster_is_learned_like_the_other_rows(clean_r2, shifts):
    cluster_indexes = (SAMPLE_KEYS / 0.09).long().clamp_max(len(shifts))
    rows = ROWS + torch.stack([*shifts, torch.zeros(D)])[cluster_indexes]
    trainer = run_training(rows)
    for index in range(len(shifts) + 1):
        assert compute_held_out_r2(trainer, rows, cluster_indexes == index) > clean_r2 - 0.04
    sae = trainer.export_dictionary()
    assert sae.width == 192
    assert measure(sae, rows[:HELD_OUT_ROW_COUNT])["l0"] == pytest.approx(6, rel=0.05)


def test_large_rows_in_many_directions_do_not_degrade_the_others(clean_r2):
    is_large = SAMPLE_KEYS < 0.02
    rows = torch.where(is_large[:, None], 100 * ROWS, ROWS)
    assert compute_held_out_r2(run_training(rows), rows, ~is_large) > clean_r2 - 0.03


def test_a_massive_first_token_gets_one_latent_and_the_log_agrees_with_measure():
    rows = ROWS.clone()
    rows[::128] = 40 * SHIFTS[0] + NOISE[::128] / 100
    trainer = run_training(rows)
    sae = trainer.export_dictionary()
    expected = measure(sae, rows[:HELD_OUT_ROW_COUNT])
    assert expected["explained_variance_all"] > expected["explained_variance"] > 0.85
    assert trainer.compute_metrics()["explained_variance"] == pytest.approx(expected["explained_variance"], abs=0.02)
    first_token_codes = sae.encode(rows[:1]).to_dense()[0]
    assert first_token_codes[-1] > 10 * first_token_codes[:-1].sum()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_an_export_reproduces_the_trainer_with_reserved_latents_and_scaled_dimensions(recipe):
    rows = create_rows_with_both_extremes()
    trainer = run_training(rows, 50, precision="fp32", **recipe)
    assert trainer.scaling.reserved_count == 1
    assert len(trainer.scaling.scale.unique()) == 4
    held_out = rows[:BATCH_SIZE]
    if recipe.get("arch") == "topk":  # a reserved latent's code replaces another
        held_out = held_out[SAMPLE_KEYS[:BATCH_SIZE] >= 0.09]
    batch = TrainingBatch(held_out, held_out)
    saved_buffer = trainer.state.flat_buffer.clone()
    trainer.runner.launch_step(batch, step_size=0.0)
    trainer.runner.synchronize_steps()
    output = trainer.runner.output
    trainer.state.flat_buffer.copy_(saved_buffer)
    if recipe.get("arch") in ("batchtopk", "matryoshka"):
        trainer.state.threshold.fill_(0.9999 * output.codes[output.codes > 0].min())
    expected, _ = trainer.scaling.restore_outputs(batch, output.targets + output.errors)
    rows_agree = torch.isclose(trainer.export_dictionary()(held_out), expected, atol=5e-3).all(1)
    assert rows_agree.float().mean() > 0.98


def test_a_run_with_reserved_latents_resumes_to_the_same_weights():
    rows = create_rows_with_both_extremes()
    trainer, batches = create_trainer(rows, 40, device="cpu", arch="jumprelu")
    for batch in batches[:15]:
        trainer.train_batch(batch)
    tensors, metadata = serialize_checkpoint(trainer.create_checkpoint(), 0)
    checkpoint, _ = deserialize_checkpoint(tensors, metadata, trainer.plan, Path("checkpoint"))
    assert checkpoint.recipe_version == 2
    resumed = Trainer.from_checkpoint(trainer.plan, checkpoint)
    for batch in batches[15:]:
        trainer.train_batch(batch)
        resumed.train_batch(batch)
    assert resumed.export_dictionary().fingerprint == trainer.export_dictionary().fingerprint

    del tensors["scaling.outliers.duals"]
    with pytest.raises(InputError, match=r"scaling.outliers.duals: expected shape \(1, 64\), got None"):
        deserialize_checkpoint(tensors, metadata, trainer.plan, Path("checkpoint"))


def test_the_projection_has_no_host_synchronization():
    """Meta tensors hold no values, so reading one raises."""
    rows = create_rows_with_both_extremes()[:4000]
    scaling = Scaling.fit(TrainingBatch(rows, rows), max_reserved_count=2).to(torch.device("meta"))
    scaled, _ = scaling.scale_batch(TrainingBatch.from_rows(rows.to("meta"), D))
    assert scaling.reserved_count == 1
    assert scaled.inputs.is_meta
    assert all(tensor.dtype == torch.float32 for tensor in (scaling.mean, scaling.scale, *scaling.outliers))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_torchs_default_dtype_and_device_change_nothing(dtype):
    rows = create_rows_with_both_extremes()
    expected = run_training(rows, 20)
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            actual = run_training(rows, 20)
            metrics = actual.compute_metrics()
            sae = actual.export_dictionary()
    finally:
        torch.set_default_dtype(torch.float32)
    assert metrics == expected.compute_metrics()
    assert sae.fingerprint == expected.export_dictionary().fingerprint


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    row_counts=st.lists(st.sampled_from([1, 5, 40, 300]), min_size=2, max_size=4),
    magnitude=st.sampled_from([1e-12, 1, 1e12]),
    noise=st.sampled_from([0, 1e-6, 1e-2]),
)
def test_a_few_distinct_rows_get_a_finite_scaling(row_counts, magnitude, noise):
    rows = ROWS[: len(row_counts)].repeat_interleave(torch.tensor(row_counts), dim=0)
    rows = magnitude * (rows + noise * NOISE[: len(rows)])
    batch = TrainingBatch(rows, rows)
    scaling = Scaling.fit(batch, max_reserved_count=16)
    scaled, is_finite = scaling.scale_batch(batch)
    assert is_finite
    assert scaled.inputs.square().mean(1).max() <= 64.01
    assert all(tensor.isfinite().all() for tensor in scaling.outliers or ())
