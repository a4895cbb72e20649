"""Steering over a range of strengths, with controls, to find the strongest one that stays fluent."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.analysis.steering.blocks import ContextWarning
from sae.analysis.steering.clamping import Clamp
from sae.analysis.steering.feature_values import FeatureValue, FeatureValueResolver
from sae.analysis.steering.generation import Continuation, generate_continuations, resolve_generation_settings
from sae.analysis.steering.generation_metrics import run_sequences, score_continuations
from sae.analysis.sweep_result import Sweep
from sae.dictionary.sae import SAE
from sae.errors import InputError, require_positive
from sae.models.language_model import LanguageModel
from sae.models.prompts import Prompt, convert_to_list, tokenize_prompt
from sae.progress import show_progress
from sae.side_effects import use_default_tensor_settings

MAX_PERPLEXITY_RATIO = 1.6  # of the unsteered text. At this limit, other prompts measure about 10% higher.
MAX_EXTRA_REPETITION = 0.1  # a separate limit, since a loop has a low perplexity
MAX_SEARCH_STEPS = 10
SEARCH_TOLERANCE = 1.27  # the ratio of the lowest disfluent strength to the highest fluent one that ends the search
NORM_SAMPLE_COUNT = 4  # continuations whose activation norm sets the first strength


@dataclass(frozen=True)
class SweepPlan:
    """The validated arguments of `Scope.sweep`. `prompts` are repeated to one per sample."""

    feature_id: int
    prompts: list[Prompt]
    prompt_ids: list[list[int]]
    strengths: set[float] | None
    example_ids: list[list[int]]
    keywords: list[str]
    controls: bool
    seed: int
    max_new_tokens: int
    chat: bool
    sampling: dict[str, Any]


@use_default_tensor_settings()
def plan_sweep(
    model: LanguageModel,
    resolver: FeatureValueResolver,
    feature: int,
    prompts: Prompt | Iterable[Prompt],
    strengths: Iterable[FeatureValue] | None,
    *,
    examples: Iterable[str],
    keywords: Sequence[str],
    controls: bool,
    samples: int,
    seed: int,
    max_new_tokens: int,
    chat: bool,
    sampling: dict[str, Any],
) -> SweepPlan:
    """Validate every argument, so that the caller creates an output directory only for a sweep that can run."""
    model.require_causal("sweep")
    require_positive(samples=samples, max_new_tokens=max_new_tokens)
    feature_id = resolver.resolve_id(feature)
    keywords = convert_to_list(keywords)
    if not all(keyword.strip() for keyword in keywords):
        raise InputError("a keyword is empty")
    resolved_strengths = None
    if strengths is not None:
        resolved_strengths = {resolver.resolve_value(feature_id, strength) for strength in convert_to_list(strengths)}
    prompts = convert_to_list(prompts)
    if not prompts or resolved_strengths == set():
        raise InputError("a sweep needs at least one prompt and one strength")
    prompts *= math.ceil(samples / len(prompts))
    origin = resolver.sae.origin
    example_ids = [tokenize_prompt(model, text, origin=origin) for text in convert_to_list(examples)]
    if example_ids and not model.get_content_mask(model.create_batch(example_ids)).any(1).all():
        raise InputError("an example text is empty, or has no ordinary token after the first position")
    resolve_generation_settings(model, sampling)
    return SweepPlan(
        feature_id=feature_id,
        prompts=prompts,
        prompt_ids=[tokenize_prompt(model, prompt, chat, max_new_tokens, origin) for prompt in prompts],
        strengths=resolved_strengths,
        example_ids=example_ids,
        keywords=keywords,
        controls=controls,
        seed=seed,
        max_new_tokens=max_new_tokens,
        chat=chat,
        sampling=sampling,
    )


@use_default_tensor_settings()
def run_sweep(model: LanguageModel, sae: SAE, plan: SweepPlan) -> Sweep:
    """Generate and score the continuations of each method and strength. The result is not yet saved."""
    context_warning = ContextWarning()

    def generate_samples(clamp: Clamp | None) -> list[Continuation]:
        return generate_continuations(model, sae, plan.prompt_ids, clamp, plan.seed, plan.max_new_tokens, plan.sampling)

    with model.use_precision(), show_progress(f"sweeping feature {plan.feature_id}", None) as update_progress:
        baseline = generate_samples(None)
        baseline_scores = score_continuations(model, sae, plan.feature_id, baseline, plan.keywords)
        rows: list[dict[str, Any]] = [{"method": "none", "strength": 0.0, "fluent": True} | baseline_scores]

        def measure_strength(strength: float, method: str = "feature", shift: Tensor | None = None) -> bool:
            """Append the row of this strength, and return whether its text is fluent."""
            update_progress(len(rows), f"{method} at {strength:.3g}")
            if shift is None:
                clamp = Clamp({plan.feature_id: strength}, context_warning=context_warning)
            else:
                clamp = Clamp(shift=strength * shift)
            scores = score_continuations(model, sae, plan.feature_id, generate_samples(clamp), plan.keywords)
            fluent = is_fluent(scores, baseline_scores)
            rows.append({"method": method, "strength": strength, "fluent": fluent} | scores)
            return fluent

        if plan.strengths is None:
            search_fluency_limit(measure_strength, _estimate_initial_strength(model, sae, plan.feature_id, baseline))
        else:
            for strength in plan.strengths:
                measure_strength(strength)
        rows[1:] = sorted(rows[1:], key=lambda row: abs(row["strength"]))

        if plan.controls:
            strengths = [row["strength"] for row in rows[1:]]
            shifts = compute_control_shifts(model, sae, plan.feature_id, plan.example_ids, baseline, plan.seed)
            for method, shift in shifts.items():
                for strength in strengths:
                    measure_strength(strength, method, shift)

    settings = {"seed": plan.seed, "max_new_tokens": plan.max_new_tokens, "chat": plan.chat, "keywords": plan.keywords}
    return Sweep(
        plan.feature_id,
        plan.prompts,
        settings | plan.sampling,
        rows,
        dictionary=sae.fingerprint,
        model=model.name,
        model_fingerprint=model.fingerprint,
    )


def is_fluent(scores: dict[str, Any], baseline_scores: dict[str, Any]) -> bool:
    return (
        scores["perplexity"] < MAX_PERPLEXITY_RATIO * baseline_scores["perplexity"]
        and scores["repetition"] < baseline_scores["repetition"] + MAX_EXTRA_REPETITION
    )


def search_fluency_limit(measure_strength: Callable[[float], bool], initial_strength: float) -> None:
    """Double the strength until `measure_strength` reports disfluent text, then bisect."""
    lower_bound = 0.0
    upper_bound = math.inf
    strength = initial_strength
    for _ in range(MAX_SEARCH_STEPS):
        strength = float(f"{strength:.3g}")
        if measure_strength(strength):
            lower_bound = strength
        else:
            upper_bound = strength
        if upper_bound < SEARCH_TOLERANCE * lower_bound:
            return
        strength = 2 * lower_bound if upper_bound == math.inf else (lower_bound + upper_bound) / 2


def _estimate_initial_strength(model: LanguageModel, sae: SAE, feature_id: int, baseline: list[Continuation]) -> float:
    """The strength whose edit is half as long as the median activation."""
    sequences = [continuation.token_ids for continuation in baseline[:NORM_SAMPLE_COUNT]]
    norms = [
        (outputs.float() / sae.compute_output_scale(inputs))[content_mask].norm(dim=-1)
        for inputs, outputs, _, content_mask in run_sequences(model, sae, sequences)
    ]
    if not any(map(len, norms)):
        raise InputError("the prompts and their continuations have only special tokens, which a clamp does not steer")
    return float(torch.cat(norms).median()) / 2 / (float(sae.decoder[feature_id].norm()) or 1.0)


@torch.no_grad()
def compute_control_shifts(
    model: LanguageModel,
    sae: SAE,
    feature_id: int,
    example_ids: list[list[int]],
    baseline: list[Continuation],
    seed: int,
) -> dict[str, Tensor]:
    """Vectors [d_out] with the norm of the feature's decoder row: a random one, and the difference of means."""
    generator = torch.Generator().manual_seed((seed + feature_id) % 2**64)
    directions = {"random": torch.randn(sae.d_out, generator=generator).to(sae.device)}
    if example_ids:
        baseline_mean = _compute_mean_output(model, sae, [continuation.token_ids for continuation in baseline])
        directions["mean difference"] = _compute_mean_output(model, sae, example_ids) - baseline_mean
    row_norm = sae.decoder[feature_id].float().norm()
    return {method: row_norm * normalize(direction, dim=0) for method, direction in directions.items()}


def _compute_mean_output(model: LanguageModel, sae: SAE, sequences: list[list[int]]) -> Tensor:
    """[d_out]: the hook point's mean output over the content tokens."""
    total = torch.zeros(sae.d_out, dtype=torch.float32, device=sae.device)
    token_count = 0
    for _, outputs, _, content_mask in run_sequences(model, sae, sequences):
        total += outputs[content_mask].float().sum(0)
        token_count += int(content_mask.sum())
    return total / max(token_count, 1)
