import json
import math
import re

import pytest
import torch
from sklearn.decomposition import PCA

from sae import SAE, InputError
from sae.cli import main
from sae.mnist.family import compare
from sae.mnist.figures import CAPTIONS
from sae.mnist.models import load
from sae.mnist.report import Report

MINIMAL_FLAGS = ["--variants", "basic", "--epochs", "1", "--latents", "3"]


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory, digits):
    directory = tmp_path_factory.mktemp("mnist")
    compare(directory, digits, latents=8, epochs=16, l0=8, width=128, wandb=False, device="cpu")
    return directory


@pytest.fixture(scope="module")
def results(comparison_directory):
    return json.loads((comparison_directory / "results.json").read_text())


def compute_reconstruction_mse(model, images):
    return (model.decode(model.encode(images)) - images).square().mean()


def test_each_variant_improves_the_metric_that_it_optimizes(results):
    variants = results["variants"]
    assert variants["basic"]["test_mse"] < variants["pca"]["test_mse"]
    assert variants["dropout"]["mse_by_removed"]["0.25"] < variants["basic"]["mse_by_removed"]["0.25"]
    assert variants["sparse"]["l0"] == pytest.approx(8, rel=0.3)  # 1,400 images are few enough to overfit
    for name in "denoising", "denoising_conv":
        assert min(errors["gain"] for errors in variants[name]["corruptions"].values()) > 2
    assert variants["vae"]["loss"][-1] < variants["vae"]["loss"][0]
    assert variants["vae"]["negative_elbo"] < 64 * math.log(2)


def test_the_saved_weights_reproduce_the_reported_errors(comparison_directory, results, digits):
    assert len(results["variants"]) == 9
    for name, metrics in results["variants"].items():
        mse = compute_reconstruction_mse(load(comparison_directory / name), digits.test)
        assert mse == pytest.approx(metrics["test_mse"])


@torch.no_grad()
def test_the_sparse_directory_is_an_ordinary_run_compared_with_pca_at_its_l0(comparison_directory, results, digits):
    sae = SAE.load(comparison_directory / "sparse")
    metrics = results["variants"]["sparse"]
    pixels = digits.test.flatten(1)
    assert len(sae.encode(pixels).values) / len(pixels) == metrics["l0"]
    assert compute_reconstruction_mse(sae, pixels) == pytest.approx(metrics["test_mse"], rel=1e-4)
    pca = PCA(math.ceil(metrics["l0"])).fit(digits.train.flatten(1).numpy())
    pca_errors = pca.inverse_transform(pca.transform(pixels.numpy())) - pixels.numpy()
    assert (pca_errors**2).mean() == pytest.approx(metrics["pca_mse"], rel=1e-3)


def test_the_page_contains_every_figure_and_variant(comparison_directory, results):
    page = re.sub(r">\s+<", "><", (comparison_directory / "report.html").read_text())
    assert {path.stem for path in (comparison_directory / "figures").glob("*.png")} == set(CAPTIONS)
    assert page.count("data:image/png") == len(CAPTIONS)
    for name, metrics in results["variants"].items():
        assert f"<td>{name}</td><td>{metrics['latents']}</td><td>{metrics['test_mse']:.4f}" in page


def test_the_printed_table_has_one_row_per_variant(results):
    header, pixel_row, *rows = (line.split() for line in str(Report(results)).splitlines())
    assert header[:3] == ["variant", "latents", "error"]
    assert pixel_row[:3] == ["pixels", "64", f"{results['pixels']['accuracy']['lr']:.1%}"]
    for index, (name, metrics) in enumerate(results["variants"].items()):
        assert rows[index][:3] == [name, str(metrics["latents"]), f"{metrics['test_mse']:.4f}"]


def test_the_command_prints_json_and_logs_curves_and_images_to_wandb(idx_directory, tmp_path, capsys):
    pytest.importorskip("wandb")
    output_directory = tmp_path / "out"
    assert main(["mnist", "--data", str(idx_directory), "--out", str(output_directory), "--json", *MINIMAL_FLAGS]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((output_directory / "results.json").read_text())
    assert [(name, metrics["latents"]) for name, metrics in printed["variants"].items()] == [("pca", 3), ("basic", 3)]
    assert list(output_directory.glob("wandb/**/reconstructions*.png"))
    assert b"basic/loss" in next(output_directory.glob("wandb/**/*.wandb")).read_bytes()


def test_earlier_results_are_replaced_only_with_overwrite_and_valid_data(idx_directory, tmp_path, capsys):
    output_directory = tmp_path / "out"
    command = ["mnist", "--out", str(output_directory), "--no-wandb", *MINIMAL_FLAGS, "--data"]
    assert main([*command, str(idx_directory)]) == 0
    assert "pixels" in capsys.readouterr().out
    assert not (output_directory / "wandb").exists()
    (output_directory / "notes.txt").write_text("user file")
    assert main([*command, str(idx_directory)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, str(tmp_path), "--overwrite"]) == 1
    assert load(output_directory / "basic").latent_count == 3
    (output_directory / "sparse").mkdir()  # the user's directory: the earlier comparison had no such variant
    assert main([*command, str(idx_directory), "--overwrite", "--variants", "sparse"]) == 1
    assert main([*command, str(idx_directory), "--overwrite", "--variants", "vae"]) == 0
    assert all((output_directory / name).exists() for name in ("vae", "notes.txt", "sparse"))
    assert not (output_directory / "basic").exists()


def test_user_files_are_never_replaced(digits, tmp_path):
    (tmp_path / "figures").mkdir()
    with pytest.raises(InputError, match="did not write it"):
        compare(tmp_path, digits, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["figures"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_variants_trained_on_cuda_load_on_the_cpu(digits, tmp_path):
    report = compare(tmp_path, digits, latents=8, epochs=2, l0=8, width=128, wandb=False, device="cuda")
    for name, metrics in report.results["variants"].items():
        mse = compute_reconstruction_mse(load(tmp_path / name), digits.test)
        assert mse == pytest.approx(metrics["test_mse"], rel=0.01)
