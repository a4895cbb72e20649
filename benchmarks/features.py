"""The feature index: its cost beside harvesting and SAEDashboard, and opening it at width 65,536.

python -m benchmarks.features speed RUN DATA [--tokens 65536] [--peer DIRECTORY]
python -m benchmarks.features wide RUN DATA [--tokens 10000]

SAEDashboard needs older versions of transformers and TransformerLens, so it runs in a separate process, with `--peer`
as its PYTHONPATH. docs/features.md says how to install them there. RUN is only read.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import tyro

from benchmarks.timing import time_call
from sae import SAE, Scope
from sae.analysis.features.index import FeatureIndex
from sae.dashboards.publish import log_features, publish
from sae.dashboards.tracking import tracked
from sae.dictionary.formats.saelens import CONFIG_FILE, WEIGHTS_FILE
from sae.harvest.sequences import iterate_sequences, split_into_chunks
from sae.harvest.store import harvest
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.text.corpus import Corpus

LARGE_WIDTH = 65_536
PEER_LATENTS_PER_BATCH = 256
PEER_TOKENS_FILE = "tokens.pt"
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def benchmark_indexing(run: Path, data: str, /, tokens: int = 65_536, peer: str | None = None) -> None:
    """Index from text and from a store, beside a harvest of the same tokens."""
    scope = Scope.load(copy_dictionary(run), device="cpu")
    scope.index(["warm up " * 200])
    origin = scope.language_model.resolve_origin(scope.sae.origin)
    store_directory = scope.run / "store"
    # `harvest` also loads the model, which the other timings exclude.
    load_seconds = time_call(
        lambda: LanguageModel.load(origin.model, "cpu", hook_points=[HookPoint.from_origin(origin)])
    )
    harvest_seconds = time_call(lambda: harvest(origin, data, store_directory, tokens, "cpu")) - load_seconds
    store_index_seconds = time_call(lambda: scope.index(store_directory))
    index_seconds = time_call(lambda: scope.index(data, tokens))
    page_seconds = time_call(lambda: publish(scope))

    def log_to_wandb() -> None:
        with tracked(scope.run) as tracker:
            log_features(scope.features, tracker)

    print(f"{tokens:,} tokens, width {scope.sae.width:,}, model in {scope.language_model.precision}")
    print(f"harvest {harvest_seconds:.1f} s, index {index_seconds:.1f} s: {index_seconds / harvest_seconds:.2f}x")
    print(
        f"index from the store {store_index_seconds:.1f} s, page {page_seconds:.1f} s, "
        f"wandb offline {time_call(log_to_wandb):.1f} s",
        flush=True,
    )
    if peer:
        compare_with_saedashboard(scope, data, tokens, peer, index_seconds)


def compare_with_saedashboard(
    scope: Scope, data: str, token_count: int, peer_directory: str, index_seconds: float
) -> None:
    model = scope.language_model
    origin = model.resolve_origin(scope.sae.origin)
    context = origin.context
    # SAEDashboard takes rows of one length, so it gets the same tokens concatenated, without padding.
    chunks = split_into_chunks(iterate_sequences(model, Corpus(data), origin, token_count), token_count)
    token_ids = torch.cat([torch.from_numpy(sequence.token_ids[1:]) for chunk in chunks for sequence in chunk]).long()
    rows = token_ids.unfold(0, context - 1, context - 1)
    torch.save(torch.nn.functional.pad(rows, (1, 0), value=model.bos_token_id), scope.run / PEER_TOKENS_FILE)
    command = [sys.executable, "-m", "benchmarks.features", "saedashboard", str(scope.run), model.name]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": peer_directory}, text=True)
    uncached_seconds, cached_seconds = map(float, output.split()[-2:])
    batch_count = scope.sae.width / PEER_LATENTS_PER_BATCH
    print(
        f"SAEDashboard, {PEER_LATENTS_PER_BATCH} latents: {uncached_seconds:.1f} s, "
        f"then {cached_seconds:.1f} s with its activation cache"
    )
    total_seconds = {
        "by default": batch_count * uncached_seconds,
        "with its cache": uncached_seconds + (batch_count - 1) * cached_seconds,
    }
    for name, seconds in total_seconds.items():
        print(f"  all latents {name}, extrapolated: {seconds:.0f} s, {seconds / index_seconds:.1f}x ours")


def benchmark_saedashboard(run: Path, name: str, /) -> None:
    """Seconds for one batch of latents that runs the model, and for another that reads the cached activations."""
    import sae_lens
    from sae_dashboard.sae_vis_data import SaeVisConfig
    from sae_dashboard.sae_vis_runner import SaeVisRunner
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = sae_lens.HookedSAETransformer.from_pretrained_no_processing(
        name.split("/")[-1],
        device="cpu",
        hf_model=AutoModelForCausalLM.from_pretrained(name),
        tokenizer=AutoTokenizer.from_pretrained(name),
    )
    sae = sae_lens.SAE.load_from_disk(run)
    token_ids = torch.load(run / PEER_TOKENS_FILE, weights_only=True)

    def visualize_latents(first_id: int) -> None:
        latent_ids = list(range(first_id, first_id + PEER_LATENTS_PER_BATCH))
        config = SaeVisConfig(sae.cfg.metadata.hook_name, latent_ids, cache_dir=run / "cache")
        SaeVisRunner(config).run(sae, model, token_ids)

    for first_id in (0, PEER_LATENTS_PER_BATCH):
        print(time_call(partial(visualize_latents, first_id)))


def benchmark_wide_index(run: Path, data: str, /, tokens: int = 10_000) -> None:
    """The run's latents, repeated with noise up to width 65,536."""
    from playwright.sync_api import sync_playwright

    run = copy_dictionary(run)
    widen_dictionary(SAE.load(run)).save(run)
    scope = Scope.load(run)
    index_seconds = time_call(lambda: scope.index(data, tokens))
    print(f"index {index_seconds:.0f} s, page {time_call(lambda: publish(scope)):.1f} s")
    page_path = run / "dashboard" / "index.html"
    index_bytes = scope.features.path.stat().st_size
    page_bytes = sum(path.stat().st_size for path in page_path.parent.rglob("*.js"))
    print(f"{scope.features}: {index_bytes / 1e6:.0f} MB, page {page_bytes / 1e6:.0f} MB")
    print(f"open and print a feature: {time_call(lambda: str(FeatureIndex.open(run)[LARGE_WIDTH - 1])):.2f} s")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_path.as_uri(), wait_until="commit")
        for name, selector in (("first feature", ".example"), ("list", ".row")):
            milliseconds = page.wait_for_function(f"document.querySelector('{selector}') && performance.now()")
            print(f"page, {name}: {milliseconds.json_value() / 1000:.2f} s after navigation")


@torch.no_grad()
def widen_dictionary(sae: SAE) -> SAE:
    source_ids = torch.arange(LARGE_WIDTH) % sae.width
    noise = torch.randn(LARGE_WIDTH, sae.d_in) * 0.3 / sae.d_in**0.5
    encoder_noise = noise * sae.encoder.norm(dim=1)[source_ids, None]
    encoder = sae.encoder[source_ids] + encoder_noise
    b_enc = sae.b_enc[source_ids] - encoder_noise @ sae.b_dec
    return SAE(encoder, b_enc, sae.decoder[source_ids] + noise, sae.b_dec, origin=sae.origin)


def copy_dictionary(run: Path) -> Path:
    """Copy the run's dictionary to the temporary directory, and return that."""
    directory = Path(TEMPORARY_DIRECTORY.name)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        shutil.copy(run / name, directory)
    return directory


if __name__ == "__main__":
    with TEMPORARY_DIRECTORY:
        os.environ.update(WANDB_MODE="offline", WANDB_DATA_DIR=TEMPORARY_DIRECTORY.name)
        tyro.extras.subcommand_cli_from_dict(
            {"speed": benchmark_indexing, "wide": benchmark_wide_index, "saedashboard": benchmark_saedashboard}
        )
