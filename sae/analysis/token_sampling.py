"""The text of an evaluation or an index: its token batches, and which dictionaries can share a pass over them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from sae import distributed
from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.harvest.sequences import iterate_token_batches
from sae.models.language_model import LanguageModel
from sae.models.token_batch import TokenBatch
from sae.text.corpus import Corpus

MAX_LOOKAHEAD_TOKENS = 2_000_000  # about 18 MB of batches


def sample_token_batches(
    model: LanguageModel, corpus: Corpus, origin: Origin, token_count: int, *, this_rank_only: bool = False
) -> tuple[Iterator[TokenBatch], int | None]:
    """Batches of up to `token_count` tokens of `corpus`, and their content token count.

    A text may end before `token_count`, so the batches are tokenized ahead. The count is None if it exceeds
    `MAX_LOOKAHEAD_TOKENS`. With `this_rank_only`, both results are of this rank's share.
    """
    batches = iterate_token_batches(model, corpus, origin, token_count, this_rank_only=this_rank_only)
    if corpus.is_generated:  # unbounded, and slow to read ahead
        return batches, token_count // (distributed.get_world_size() if this_rank_only else 1)
    lookahead_batches = []
    lookahead_count = 0
    for batch in batches:
        lookahead_batches.append(batch)
        lookahead_count += int(model.get_content_mask(batch).sum())
        if lookahead_count > MAX_LOOKAHEAD_TOKENS:
            return chain(lookahead_batches, batches), None
    return iter(lookahead_batches), lookahead_count


def group_indexes(keys: Sequence[object]) -> list[list[int]]:
    """The indexes of each distinct key, in order of first occurrence."""
    indexes_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indexes_by_key[key].append(index)
    return list(indexes_by_key.values())


def require_repeatable_data(data: object, pass_count: int) -> None:
    if pass_count > 1 and isinstance(data, Iterator):
        raise InputError(
            f"these dictionaries need {pass_count} passes over data, but an iterator can be read only once; "
            "pass a list or a file"
        )
