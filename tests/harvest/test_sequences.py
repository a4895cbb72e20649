"""Token batches of a corpus."""

from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from sae.errors import InputError
from sae.harvest.sequences import iterate_token_batches
from sae.text.corpus import Corpus


def test_each_sequence_carries_the_id_of_its_document(model, origin, corpus):
    texts = ["", *[line for line in corpus.read_text().splitlines() if len(line) < 200][:30]]
    token_counts = defaultdict(Counter)
    for batch in iterate_token_batches(model, Corpus(texts), replace(origin, context=16), None):
        assert batch.input_ids.shape[1] <= 16 and (batch.input_ids[:, 0] == model.bos_token_id).all()
        content_mask = model.get_content_mask(batch)
        for row_index, document_id in enumerate(batch.document_ids.tolist()):
            token_counts[document_id].update(batch.input_ids[row_index, content_mask[row_index]].tolist())
    assert token_counts == {index: Counter(model.tokenizer(text).input_ids) for index, text in enumerate(texts) if text}


def test_each_generated_sequence_is_one_document(model, origin):
    (batch,) = iterate_token_batches(model, Corpus("self"), replace(origin, context=9), 40)
    assert batch.document_ids.tolist() == [0, 1, 2, 3, 4]


def test_generated_text_requires_a_token_count(model, origin):
    with pytest.raises(InputError, match="unbounded"):
        next(iterate_token_batches(model, Corpus("self"), replace(origin, context=9), None))
