"""The sample of features that a command prints after it builds an index."""

from rich.text import Text

from sae.analysis.features.index import FeatureIndex
from sae.dashboards.features import render_example
from sae.dashboards.formatting import format_tokens
from sae.progress import console

SAMPLE_FEATURE_COUNT = 5


def print_sample_features(index: FeatureIndex) -> None:
    """Print the first suggested features to stderr, each with two examples. Marked features are left out."""
    for id in index.suggested_ids[:SAMPLE_FEATURE_COUNT]:
        feature = index[id]
        if not feature.count or index.is_marked[id]:
            continue
        title = Text.assemble((f"\nfeature {feature.id}  ", "bold"), format_tokens(feature.top_tokens[:6]))
        console.print(title, no_wrap=True, overflow="ellipsis")
        for example in feature.read_examples("top", slice(2)):
            line = render_example(example, feature.max_activation, focus_column=console.width // 2)
            console.print(line, no_wrap=True, overflow="ellipsis")
    console.print()
