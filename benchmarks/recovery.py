"""How well each recipe recovers a planted dictionary with correlated, hierarchical and rare features.

python -m benchmarks.recovery
"""

from typing import Any

from benchmarks.planted import PlantedDictionary
from sae import train
from sae.analysis.metrics import measure

INPUT_SIZE = 256
WIDTH = 1024
ROW_COUNT = 1_000_000
CONFIGURATIONS: list[dict[str, Any]] = [
    {"recipe": "plain"},
    *({"arch": arch} for arch in ("l1", "topk", "batchtopk", "jumprelu", "matryoshka")),
]


def main() -> None:
    planted = PlantedDictionary(INPUT_SIZE, WIDTH, l0=12, hard=True)
    activations = planted.sample_activations(ROW_COUNT)
    held_out, firing_mask = planted.sample_with_mask(30_000)
    l0 = round(float(firing_mask.sum(1).float().mean()))
    print(f"d {INPUT_SIZE}, {WIDTH} features, L0 {l0}")
    for settings in CONFIGURATIONS:
        sae = train(activations, l0=l0, width=WIDTH, **settings)
        scores = planted.score_recovery(sae) | measure(sae, held_out)
        print(*settings.values(), {name: round(value, 3) for name, value in scores.items()}, flush=True)


if __name__ == "__main__":
    main()
