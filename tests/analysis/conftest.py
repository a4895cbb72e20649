from contextlib import contextmanager

import pytest
import torch


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory, tiny_tokenizer):
    """The directory of a random 2-block BERT with d 32, whose CLS and SEP are both id 0."""
    from transformers import AutoTokenizer, BertConfig, BertModel

    directory = tmp_path_factory.mktemp("bert")
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(tiny_tokenizer), **shape)).save_pretrained(directory)
    tiny_tokenizer.save_pretrained(directory)
    end_token = tiny_tokenizer.eos_token
    AutoTokenizer.from_pretrained(directory, cls_token=end_token, sep_token=end_token).save_pretrained(directory)
    return directory


@pytest.fixture
def use_tensor_defaults():
    """`with use_tensor_defaults(dtype)`: that default dtype, and a default device that holds no data."""

    @contextmanager
    def use_tensor_defaults(dtype):
        torch.set_default_dtype(dtype)
        try:
            with torch.device("meta"):
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    return use_tensor_defaults
