#!/usr/bin/env python3
"""A whole steering experiment: find a concept's feature, sweep its strength, and steer other prompts with it."""

from pathlib import Path

import tyro

from sae import InputError, Scope
from sae.dashboards.steering import log_sweep
from sae.escaping import escape_control_characters

SWEEP_PROMPTS = ["I went to", "The best thing about", "This is a story about", "She looked at the"]
HELD_OUT_PROMPTS = ["Last week we", "My favorite", "It all started with"]


def main(run: Path, concept: str, /, examples: tuple[str, ...] = (), keywords: tuple[str, ...] = ()) -> None:
    """Steer a run's model towards a concept.

    Args:
        run: A run directory with a feature index.
        concept: A few words to search the features for.
        examples: Texts about the concept, for the difference-of-means control.
        keywords: Words that show the concept.
    """
    scope = Scope.load(run)
    features = scope.search(concept)
    if not features:
        raise InputError(f"no feature responds to {concept!r}")
    feature = features[0]
    print(f"feature {feature.id} fires on {[token for token, _ in feature.top_tokens[:6]]}")
    sweep = scope.sweep(feature.id, SWEEP_PROMPTS, examples=examples, keywords=keywords)
    print(sweep)
    log_sweep(sweep)
    if sweep.best is not None:
        texts = scope.generate(HELD_OUT_PROMPTS, {feature.id: sweep.best}, seed=0)
        for prompt, text in zip(HELD_OUT_PROMPTS, texts, strict=True):
            print(escape_control_characters(prompt + text))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
