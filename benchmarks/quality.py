"""Our dictionaries beside SAELens's, at the same tokens, width, batch size and held-out L0.

python -m benchmarks.quality --train TEXT --held-out TEXT [--layer 5] [--l0 16 32] [--also topk] >> results.jsonl
python -m benchmarks.frontier results.jsonl frontier.png

SAELens gets our centered and scaled rows and our schedule. For each of its learning rates, its coefficient is
searched until its L0 is near the target, and the best rate is kept. Ours is then trained for the L0 that it reached.
"""

import json
import math
from dataclasses import dataclass
from itertools import islice, product
from statistics import linear_regression
from typing import Any, NamedTuple

import torch
import tyro

from benchmarks import peers
from sae import SAE, TrainConfig
from sae.analysis.metrics import evaluate_dictionaries, measure
from sae.dictionary.origin import Origin, Site
from sae.harvest.live import create_live_group
from sae.harvest.rows import harvest_rows
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.pipeline import train_and_report
from sae.progress import log_message
from sae.training.batch import TrainingBatch
from sae.training.config import TrainingPlan
from sae.training.scaling import Scaling
from sae.training.trainer import SAMPLE_ROW_COUNT

MAX_COEFFICIENT_TRIALS = 4
LOG_L0_TOLERANCE = 0.25


@dataclass(frozen=True)
class Options:
    train: str
    held_out: str
    model: str = "openai-community/gpt2"
    layer: int = 5
    site: Site = "resid"
    l0: tuple[float, ...] = (32,)
    also: tuple[str, ...] = ()
    """Architectures besides L1, at the first L0."""
    width: int = 6144
    tokens: int = 1_000_000
    rates: tuple[float, ...] = (2e-3, 4e-3, 8e-3)
    """SAELens's learning rates. The best in the first comparison is used for the rest."""
    held_out_tokens: int = 100_000
    loss_tokens: int = 50_000
    """Held-out tokens for the cross-entropy."""


class TrainingResult(NamedTuple):
    sae: SAE
    metrics: dict[str, Any]


class QualityBenchmark:
    """Holds one hook point's training and held-out rows in memory."""

    def __init__(self, options: Options):
        self.options = options
        self.learning_rates = options.rates
        self.model = LanguageModel.load(options.model, hook_points=[HookPoint(options.layer, options.site)])
        self.origin = self.model.resolve_origin(Origin(options.model, options.layer, options.site))
        (stream,) = create_live_group(self.model, [self.origin], options.train, options.tokens).streams
        x = torch.cat(list(islice(stream.batches(1000, device=self.model.device), math.ceil(options.tokens / 1000))))
        self.train_rows = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
        held_out_rows = harvest_rows(self.model, self.origin, options.held_out, options.held_out_tokens)
        self.held_out_batches = [rows.x.clone() for rows in held_out_rows]

    def compare_libraries(self, arch: Any, l0: float) -> dict[str, Any]:
        options = self.options
        result = self._train_sparsescope(arch=arch, l0=l0, recipe="plain" if arch == "l1" else "default")
        config = TrainConfig(l0=l0, width=options.width, tokens=options.tokens, arch=arch)
        plan = config.create_plan(self.model.hidden_size)
        peer_metrics = self._complete_metrics(self._tune_saelens(plan, result.metrics["coefficient"]))
        self.learning_rates = (peer_metrics["learning_rate"],)
        baselines = {"saelens": peer_metrics}
        if arch == "l1":
            baselines["plain"] = result.metrics
        l0_ratio = peer_metrics["l0"] / result.metrics["l0"]
        if arch == "l1" or abs(l0_ratio - 1) > 0.015:
            result = self._train_sparsescope(arch=arch, l0=l0 * l0_ratio)
        return vars(options) | {"arch": arch, "l0": l0, "ours": self._complete_metrics(result)} | baselines

    def _train_sparsescope(self, **settings: Any) -> TrainingResult:
        common_settings = {"activations": self.train_rows, "width": self.options.width, "tokens": self.options.tokens}
        sae, training_metrics = train_and_report(common_settings | settings)
        sae = sae.to(self.train_rows.device)
        return TrainingResult(sae, measure(sae, self.held_out_batches) | {"coefficient": training_metrics["l1"]})

    def _tune_saelens(self, plan: TrainingPlan, our_coefficient: float) -> TrainingResult:
        """The result of the best learning rate, preferring those whose L0 is within the tolerance."""

        def compute_sort_key(result: TrainingResult) -> tuple[bool, float]:
            l0_ratio = _compute_l0_ratio(result, plan)
            # The error is roughly proportional to L0 ** -0.3, which makes results at nearby L0s comparable.
            adjusted_error = (1 - result.metrics["explained_variance"]) * l0_ratio**0.3
            return abs(math.log(l0_ratio)) > LOG_L0_TOLERANCE, adjusted_error

        results = [self._search_coefficient(plan, rate, our_coefficient) for rate in self.learning_rates]
        return min(results, key=compute_sort_key)

    def _search_coefficient(self, plan: TrainingPlan, learning_rate: float, our_coefficient: float) -> TrainingResult:
        coefficient = 0.85 * our_coefficient * (4e-3 / learning_rate) ** 0.55  # a higher rate needs a smaller one
        log_l0_ratios = []
        log_coefficients = []
        for trial in range(MAX_COEFFICIENT_TRIALS):
            result = self._train_saelens(plan, learning_rate, coefficient)
            l0_ratio = _compute_l0_ratio(result, plan)
            if plan.config.arch not in ("l1", "jumprelu") or abs(math.log(l0_ratio)) < LOG_L0_TOLERANCE:
                break
            log_l0_ratios.append(math.log(l0_ratio))
            log_coefficients.append(math.log(coefficient))
            slope = linear_regression(log_l0_ratios, log_coefficients).slope if trial else -0.35
            coefficient *= min(max(l0_ratio, 0.2), 5) ** -slope
        return result

    def _train_saelens(self, plan: TrainingPlan, learning_rate: float, coefficient: float) -> TrainingResult:
        device = self.train_rows.device
        scaling = Scaling.fit(TrainingBatch.from_rows(self.train_rows[:SAMPLE_ROW_COUNT].cpu(), plan.d))
        device_scaling = scaling.to(device)
        trainer = peers.create_saelens_trainer(plan, learning_rate, str(device), coefficient)
        train_batch = peers.create_saelens_step(trainer)
        for rows in self.train_rows.split(plan.batch_size):
            train_batch(peers.scale_rows(device_scaling, rows))
        sae = peers.export_saelens_dictionary(trainer, scaling).to(device)
        metrics = measure(sae, self.held_out_batches) | {"learning_rate": learning_rate, "coefficient": coefficient}
        log_message(f"SAELens {plan.config.arch}: {metrics}")
        return TrainingResult(sae, metrics)

    @torch.no_grad()
    def _complete_metrics(self, result: TrainingResult) -> dict[str, Any]:
        """Add the metrics that only the final dictionaries need."""
        sae = result.sae
        sae.origin = self.origin
        [evaluation] = evaluate_dictionaries(self.model, [sae], self.options.held_out, self.options.loss_tokens)
        firing_counts = torch.stack(
            [sae.encode(x).latents.bincount(minlength=sae.width) for x in self.held_out_batches]
        )
        is_dense = firing_counts.sum(0) > 0.1 * sum(map(len, self.held_out_batches))
        return result.metrics | {
            "delta_ce": evaluation.metrics["delta_ce"],
            "dense_fraction": float(is_dense.float().mean()),
        }


def _compute_l0_ratio(result: TrainingResult, plan: TrainingPlan) -> float:
    return max(result.metrics["l0"], 1e-3) / plan.config.l0


def main(options: Options) -> None:
    benchmark = QualityBenchmark(options)
    for arch, l0 in [*product(["l1"], options.l0), *product(options.also, options.l0[:1])]:
        print(json.dumps(benchmark.compare_libraries(arch, l0)), flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
