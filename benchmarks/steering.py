"""Steering: ten fixed concepts with controls, attribution against real ablations, and the overhead of a clamp.

python -m benchmarks.steering RUN [--part concepts|attribution|cost]
"""

import statistics
import tempfile
import tomllib
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks.timing import time_call
from sae import Scope
from sae.analysis.steering.clamping import Clamp
from sae.analysis.steering.generation import Continuation, generate_continuations
from sae.analysis.steering.generation_metrics import compute_keyword_rate, score_continuations
from sae.analysis.steering.sweep import compute_control_shifts
from sae.files import write_json
from sae.models.prompts import tokenize_prompt

INPUTS = tomllib.loads(Path(__file__).with_name("steering_concepts.toml").read_text(encoding="utf-8"))
CONCEPT_NEW_TOKENS = 32
OVERHEAD_NEW_TOKENS = 16
OVERHEAD_TRIAL_COUNT = 16
ABLATIONS_PER_PROMPT = 15
# A prompt, its expected next token, and a contrasting token.
PREDICTIONS = [
    ("The ship sailed out of the", " harbor", " house"),
    ("She picked up her guitar and began to", " play", " eat"),
    ("The capital of France is", " Paris", " London"),
    ("The judge sentenced him to ten years in", " prison", " school"),
    ("When Mary and John went to the store, John gave a drink to", " Mary", " John"),
    ("The Second World War ended in", " 1945", " 1918"),
]


def benchmark_concepts(scope: Scope, repeat_count: int, seed: int, controls: bool, output_path: Path | None) -> None:
    """The feature is `search`'s first result, the strength is `sweep`'s, and the controls get the same norm."""
    model = scope.language_model
    sae = scope.sae
    prompt_ids = [tokenize_prompt(model, text, origin=sae.origin) for text in INPUTS["held_out"]]

    def generate_samples(samples_per_prompt: int, clamp: Clamp | None = None) -> list[Continuation]:
        repeated_ids = prompt_ids * samples_per_prompt
        return generate_continuations(model, sae, repeated_ids, clamp, seed + 1, CONCEPT_NEW_TOKENS, {})

    baseline = generate_samples(2 * repeat_count)
    baseline_scores = score_continuations(model, sae, 0, baseline)
    baseline_perplexity = baseline_scores["perplexity"]

    def format_scores(keyword_rate: float, perplexity: float) -> str:
        return f"{keyword_rate:.0%}, {perplexity / baseline_perplexity:.2f}x"

    print(f"Unsteered perplexity {baseline_perplexity:.1f}. Each cell: keyword rate, perplexity over the unsteered.\n")
    control_titles = ["random", "difference of means"] if controls else []
    header = ["concept", "feature", "strength", "unsteered", "feature clamped", *control_titles, "met"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    results: dict[str, Any] = {}
    for name, concept in INPUTS["concepts"].items():
        feature = scope.search(concept["query"])[0]
        keywords = concept["keywords"]
        with tempfile.TemporaryDirectory() as directory:
            sweep = scope.sweep(
                feature.id,
                INPUTS["tuning"],
                controls=False,
                samples=8 * repeat_count,
                max_new_tokens=CONCEPT_NEW_TOKENS,
                seed=seed,
                out=directory,
            )
        strength = sweep.best or 0.0
        samples = {"feature": generate_samples(repeat_count, Clamp({feature.id: strength}))}
        if controls:
            example_ids = [tokenize_prompt(model, text, origin=sae.origin) for text in concept["examples"]]
            shifts = compute_control_shifts(model, sae, feature.id, example_ids, baseline[: len(prompt_ids)], seed)
            for method, shift in shifts.items():
                samples[method] = generate_samples(repeat_count // 2 or 1, Clamp(shift=strength * shift))
        scores = {method: score_continuations(model, sae, feature.id, samples[method], keywords) for method in samples}
        baseline_rate = compute_keyword_rate(baseline_scores["texts"], keywords)
        meets_target = (
            scores["feature"]["keyword_rate"] >= max(0.5, 5 * baseline_rate)
            and scores["feature"]["perplexity"] < 2 * baseline_perplexity
        )
        cells = [
            name,
            f"{feature.id} `{feature.top_tokens[0][0].strip()}`",
            f"{strength:g} ({strength / feature.max_activation:.1f}x)",
            f"{baseline_rate:.0%}",
            *(format_scores(metrics["keyword_rate"], metrics["perplexity"]) for metrics in scores.values()),
            "yes" if meets_target else "no",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        results[name] = {"id": feature.id, "strength": strength, "met": meets_target, "sweep": sweep.table} | scores
    print(f"\n{sum(result['met'] for result in results.values())} of {len(results)} concepts met the target.")
    for method in samples:
        keyword_rate = statistics.mean(result[method]["keyword_rate"] for result in results.values())
        perplexity = statistics.geometric_mean(result[method]["perplexity"] for result in results.values())
        print(f"Mean for {method}: {format_scores(keyword_rate, perplexity)}")
    if output_path:
        write_json(output_path, {"unsteered": baseline_scores} | results)


def benchmark_attribution(scope: Scope) -> None:
    """Ablate, one at a time, each prompt's features with the largest estimated effects."""
    for metric_name in ("logit minus the mean", "logit difference"):
        estimated_effects: list[float] = []
        actual_effects: list[float] = []
        top_match_count = 0
        for prompt, target, contrast in PREDICTIONS:
            versus = contrast if metric_name == "logit difference" else None
            attributions = sorted(scope.attribute(prompt, target, versus), key=lambda item: -abs(item.effect))
            attributions = attributions[:ABLATIONS_PER_PROMPT]
            measure_metric = partial(measure_clamped_logit, scope, prompt, target, versus)
            baseline = measure_metric({})
            estimated = [attribution.effect for attribution in attributions]
            actual = [baseline - measure_metric({attribution.id: 0.0}) for attribution in attributions]
            top_match_count += actual.index(max(actual)) == estimated.index(max(estimated))
            estimated_effects += estimated
            actual_effects += actual
        same_sign_count = sum(x * y > 0 for x, y in zip(estimated_effects, actual_effects, strict=True))
        print(
            f"{metric_name}: correlation {statistics.correlation(estimated_effects, actual_effects):.2f}, "
            f"same sign for {same_sign_count} of {len(actual_effects)}, "
            f"same first feature for {top_match_count} of {len(PREDICTIONS)} prompts"
        )


@torch.no_grad()
def measure_clamped_logit(
    scope: Scope, prompt: str, target: str, versus: str | None, clamp_values: dict[int, float]
) -> float:
    """The next-token logit of `target`, minus that of `versus` if it is given, or else the mean logit."""
    model = scope.language_model
    batch = model.create_batch([tokenize_prompt(model, prompt, origin=scope.origin)])
    with scope.clamp(clamp_values):
        logits = model.compute_logits(batch, logits_to_keep=1)[0, -1]
    token_ids = model.tokenize_texts([target + (versus or "")])[0]
    return float(logits[token_ids[0]] - (logits[token_ids[1]] if versus else logits.mean()))


def benchmark_clamp_overhead(scope: Scope) -> None:
    """Generate with and without a clamp, in alternating order, and print the median ratio."""
    densest_ids = scope.features.counts.argsort()[-2:].tolist()
    cases = [
        ("as trained", scope.sae.k, 1, [1, 2]),
        ("as trained", scope.sae.k, 16, [1, 2]),
        ("as TopK", 32, 1, [1, 2]),
        ("as TopK, the densest two", 32, 1, densest_ids),
    ]
    generate_text = partial(scope.generate, max_new_tokens=OVERHEAD_NEW_TOKENS, min_new_tokens=OVERHEAD_NEW_TOKENS)
    for label, k, batch_size, feature_ids in cases:
        scope.sae.k = k
        prompts = ["I went to"] * batch_size
        clamps = {"baseline": None, "clamped": dict(zip(feature_ids, (10.0, 0.0), strict=True))}
        seconds: dict[str, list[float]] = {name: [] for name in clamps}
        for trial in range(OVERHEAD_TRIAL_COUNT):
            for name in sorted(clamps, reverse=trial % 2 == 1):
                seconds[name].append(time_call(partial(generate_text, prompts, clamps[name], seed=trial)))
        ratios = [clamped / baseline for clamped, baseline in zip(seconds["clamped"], seconds["baseline"], strict=True)]
        lower, median, upper = (f"{ratio - 1:+.1%}" for ratio in statistics.quantiles(ratios))
        token_rate = OVERHEAD_NEW_TOKENS * batch_size / statistics.median(seconds["baseline"])
        print(
            f"{label}, batch {batch_size}: {token_rate:.0f} tokens/s; "
            f"a clamp adds {median} (quartiles {lower}, {upper})"
        )


def main(
    run: Path,
    /,
    part: Literal["concepts", "attribution", "cost"] = "concepts",
    repeats: int = 2,
    seed: int = 0,
    controls: bool = True,
    out: Path | None = None,
) -> None:
    """Measure steering on a GPT-2 run that has a feature index.

    Args:
        run: The run directory.
        part: What to measure.
        repeats: Continuations per prompt.
        seed: The seed of the sweeps and the sampling.
        controls: Whether to steer with the control directions too.
        out: A JSON file for the concepts' scores and texts.
    """
    scope = Scope.load(run)
    if part == "concepts":
        with scope.language_model.use_precision():
            benchmark_concepts(scope, repeats, seed, controls, out)
    elif part == "attribution":
        benchmark_attribution(scope)
    else:
        benchmark_clamp_overhead(scope)


if __name__ == "__main__":
    tyro.cli(main)
