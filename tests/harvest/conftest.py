import pytest
import torch

from sae.dictionary.origin import Origin
from sae.models.language_model import LanguageModel


@pytest.fixture(scope="module")
def model(tiny_model):
    return LanguageModel.load(str(tiny_model), "cpu")


@pytest.fixture
def origin(tiny_model):
    return Origin(str(tiny_model), 1, context=32)


@pytest.fixture(scope="module")
def compute_hidden_states(tiny_model):
    """`compute_hidden_states(token_ids, layer)`: a block's output [n, d] for one sequence, from plain transformers."""
    from transformers import AutoModel

    plain_model = AutoModel.from_pretrained(tiny_model)
    plain_model.ln_f = torch.nn.Identity()  # the last hidden state would include the final norm

    @torch.no_grad()
    def compute(token_ids, layer):
        return plain_model(torch.tensor([[0, *token_ids]]), output_hidden_states=True).hidden_states[layer + 1][0, 1:]

    return compute
