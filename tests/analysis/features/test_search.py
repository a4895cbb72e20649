from dataclasses import replace

import pytest
import torch

from sae import SAE, InputError, Scope
from sae.harvest.rows import harvest_rows

WORDS = [" bridge", " apple", " garden", " the"]


def test_search_ranks_a_word_detector_above_a_dense_feature(scope, corpus):
    """On the embeddings, latents 0 to 3 each detect one word, and latent 4 fires on every token, more strongly."""
    origin = replace(scope.sae.origin, layer=-1)
    rows = next(harvest_rows(scope.language_model, origin, corpus, 2000))
    token_ids = [word_ids[-1] for word_ids in scope.language_model.tokenize_texts(WORDS)]
    directions = torch.nn.functional.normalize(scope.model.transformer.wte.weight[token_ids])
    word_projections = torch.stack(
        [(rows.x[rows.tokens == id] @ direction).mean() for id, direction in zip(token_ids, directions, strict=True)]
    )
    encoder = torch.cat([directions, torch.zeros(1, 32)])
    b_enc = torch.cat([-0.6 * word_projections, torch.tensor([1.0])])
    decoder = torch.cat([directions, directions[:1].flip(1)])
    SAE(encoder, b_enc, decoder, torch.zeros(32), origin=origin).save(scope.run)

    scope = Scope.load(scope.run, device="cpu")
    index = scope.index(corpus, 5000)
    assert index[4].density == 1
    assert index[4].max_activation > max(index.max_activations[:4])
    for expected_id, text in enumerate(["bridge", "the apple", " the garden ", "the"]):
        assert scope.search(text)[0].id == expected_id
    assert len(scope.search("bridge", limit=1)) == 1


def test_search_requires_an_index(scope):
    with pytest.raises(InputError, match="no feature index"):
        scope.search("cat")


def test_empty_oversized_and_non_string_texts_are_rejected(scope, corpus):
    scope.index(corpus, 200)
    for text, message in (("", "empty"), ("x" * 10**7, "10,000,000 characters"), (7, "a text")):
        for query in (scope.search, scope.inspect):
            with pytest.raises(InputError, match=message):
                query(text)
    with pytest.raises(InputError, match="empty"):
        scope.search("  ")


@pytest.mark.parametrize("prepend_bos", [True, False])
@pytest.mark.parametrize("length", [3, 28, 600])
def test_search_never_exceeds_the_context_of_the_dictionary(scope, corpus, prepend_bos, length):
    scope.sae.origin = replace(scope.sae.origin, prepend_bos=prepend_bos)
    scope.sae.save(scope.run)
    scope.index(corpus, 200)
    batches = []
    scope.model.transformer.wte.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    assert scope.search("~" * length)
    assert max(batch.shape[1] for batch in batches) <= 32
    assert {bool(token_id == 0) for batch in batches for token_id in batch[:, 0]} == {prepend_bos}
