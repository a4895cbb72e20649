"""Statistics that depend only on the decoder: each latent's effect on the logits, and its nearest neighbours."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae.analysis.features.ranking import iterate_latent_chunks
from sae.dictionary.sae import SAE
from sae.models.language_model import LanguageModel

LOGIT_TOKEN_COUNT = 10
NEIGHBOUR_COUNT = 6


class LogitEffects:
    """The unembedding of one model, prepared once for the decoders of any number of dictionaries."""

    def __init__(self, model: LanguageModel):
        self._search = None
        projection = model.project_to_logits(torch.eye(model.hidden_size))
        if projection is None:
            return
        # The projection is linear. Softmax ignores a shift of all logits, so they are measured from their mean.
        unembedding = projection.T[: len(model.tokenizer)].contiguous()
        del projection  # as large as the unembedding
        unembedding -= unembedding.mean(0)
        special_ids = model.special_token_ids
        unembedding[special_ids[special_ids < len(unembedding)]] = 0
        self._search = _InnerProductSearch(unembedding, LOGIT_TOKEN_COUNT)

    def find_top_tokens(self, decoder: Tensor) -> dict[str, NDArray]:
        """The index's `promoted` and `suppressed`, as token ids, each with its `_values`. All are [width, 10].

        Without an output head, every slot is empty.
        """
        arrays: dict[str, NDArray] = {}
        for name, sign in (("promoted", 1), ("suppressed", -1)):
            if self._search is None:
                arrays[name], arrays[f"{name}_values"] = _create_empty_slots(len(decoder), LOGIT_TOKEN_COUNT)
            else:
                arrays[name], arrays[f"{name}_values"] = self._search.find_top_products(decoder, sign)
        return arrays


def find_neighbours(decoder: Tensor) -> dict[str, NDArray]:
    """The index's `neighbours` and `neighbours_values`, both [width, 6]."""
    unit_rows = torch.nn.functional.normalize(decoder)
    ids, cosines = _InnerProductSearch(unit_rows, NEIGHBOUR_COUNT + 1).find_top_products(unit_rows)
    is_self = ids == np.arange(len(ids))[:, None]
    columns = np.argsort(is_self, kind="stable")[:, :NEIGHBOUR_COUNT]
    return {
        "neighbours": np.take_along_axis(ids, columns, 1),
        "neighbours_values": np.take_along_axis(cosines, columns, 1),
    }


def _create_empty_slots(row_count: int, slot_count: int) -> tuple[NDArray, NDArray]:
    return np.full((row_count, slot_count), -1, np.int32), np.zeros((row_count, slot_count), np.float32)


class _InnerProductSearch:
    """Exact maximum inner product search over `keys` [n, d], as a TopK encoder, which has the fast kernels."""

    def __init__(self, keys: Tensor, k: int):
        self._k = k
        self._sae = SAE(keys, keys.new_zeros(len(keys)), keys, keys.new_zeros(keys.shape[1]), k=k, copy=False)

    def find_top_products(self, queries: Tensor, sign: int = 1) -> tuple[NDArray, NDArray]:
        """The key ids and products, [queries, k], with this `sign` and the largest magnitude; id -1 is padding."""
        ids, products = _create_empty_slots(len(queries), self._k)
        for chunk in iterate_latent_chunks(len(queries)):
            codes = self._sae.encode(sign * queries[chunk])
            rows = codes.rows.cpu().numpy()
            values = codes.values.cpu().numpy()
            order = np.lexsort((-values, rows))
            columns = np.arange(len(rows)) - codes.offsets.cpu().numpy()[rows]
            ids[chunk][rows, columns] = codes.latents.cpu().numpy()[order]
            products[chunk][rows, columns] = sign * values[order]
        return ids, products
