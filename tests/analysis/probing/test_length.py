import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from sae import SAE, Scope

FIRST_TOKEN, EVERY_TEXT, LATE_TOKEN, COMMON_TOKEN, SHORT_TOPIC, LONG_TOPIC = range(6)


@pytest.fixture
def scope(tiny_run):
    """A dictionary on the embeddings, whose latents each read one planted dimension."""
    scope = Scope.load(tiny_run, device="cpu")
    token_embeddings = scope.model.transformer.wte.weight.zero_()
    position_embeddings = scope.model.transformer.wpe.weight.zero_()
    position_embeddings[1, FIRST_TOKEN] = 1
    position_embeddings[16:, LATE_TOKEN] = 1
    for character, latent in {"!": EVERY_TEXT, "#": COMMON_TOKEN, "$": SHORT_TOPIC, "%": LONG_TOPIC}.items():
        token_embeddings[scope.tokenizer.encode(character), latent] = 1
    weights = torch.eye(6, 32)
    scope.sae = SAE(weights, torch.zeros(6), weights, torch.zeros(32), origin=replace(scope.origin, layer=-1))
    return scope


def create_task(short_lengths, long_lengths):
    """A third of each class's texts have its topic, which is weaker evidence than length."""
    rng = random.Random(0)
    rows = []
    for label, lengths, topic in [("short", short_lengths, "$"), ("long", long_lengths, "%")]:
        for index in range(90):
            characters = rng.choices("#~^&*()", k=rng.choice(lengths))
            if index % 3 == 0:
                characters[rng.randrange(len(characters))] = topic
            rows.append(("".join(characters) + "!", label))
    return zip(*rows, strict=True)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_length_is_a_baseline_and_its_latents_do_not_lead(scope, pooling):
    result = scope.probe(*create_task(range(3, 7), range(24, 30)), pooling=pooling)
    assert result.length["accuracy"] == 1
    assert ["text", "length", "lr", "1.000"] in [line.split()[:4] for line in str(result).splitlines()]
    assert "omitted as length-driven: 2, 3" in str(result)
    for label, topic in {"short": SHORT_TOPIC, "long": LONG_TOPIC}.items():
        assert [carrier.id for carrier in result.carriers[label]] == list(result.clamp(label, 5)) == [topic]
    assert result.auroc[result.classes.index("long"), LATE_TOKEN] == 1
    if pooling == "mean":
        assert result.length_driven["short"][:2] == [FIRST_TOKEN, EVERY_TEXT]
        np.testing.assert_array_equal(result.auroc[result.classes.index("short"), [FIRST_TOKEN, EVERY_TEXT]], 1)


def test_no_latent_is_length_driven_between_classes_of_equal_length(scope):
    result = scope.probe(*create_task(range(10, 25), range(10, 25)))
    assert result.length["accuracy"] < 0.7
    assert result.to_dict()["length_driven"] == []


def test_classes_that_differ_only_in_length_have_no_carrier(scope):
    texts, labels = create_task(range(3, 7), range(24, 30))
    result = scope.probe([text.replace("$", "~").replace("%", "~") for text in texts], labels)
    assert result.carriers == {"long": [], "short": []}
    assert str(result).count("except through text length") == 2
