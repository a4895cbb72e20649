"""An encoder is evaluated, indexed, searched and inspected, without the figures that need an output head."""

import pytest
import torch
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from sae import SAE, Origin, Scope

TEXT = "The cat sees the bridge."


@pytest.fixture
def encoder_scope(tiny_run, tiny_tokenizer, tmp_path):
    from tokenizers import Tokenizer, processors

    backend = Tokenizer.from_str(tiny_tokenizer.backend_tokenizer.to_str())
    backend.add_special_tokens(["[CLS]", "[SEP]"])
    special_tokens = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=special_tokens)
    tokens = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "<|endoftext|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = BertModel(BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape))
    model.save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    sae = SAE.load(tiny_run)
    sae.origin = Origin(str(tmp_path / "bert"), 0, context=32)
    sae.save(tmp_path / "bert-run")
    return Scope.load(tmp_path / "bert-run", device="cpu")


def test_an_encoder_gives_the_codes_of_its_hidden_states(encoder_scope):
    scope = encoder_scope
    token_ids = torch.tensor([scope.tokenizer(TEXT).input_ids])
    x = scope.model(token_ids, output_hidden_states=True).hidden_states[1][0, 1:-1]
    codes = (x @ scope.sae.encoder.T + scope.sae.b_enc).relu()

    metrics = scope.evaluate([TEXT])
    assert metrics["l0"] == int((codes > 0).sum()) / len(x)
    assert "delta_ce" not in metrics
    index = scope.index([TEXT])
    assert index.max_activations == pytest.approx(codes.amax(0).numpy(), abs=1e-4)
    assert [features[0][0] for _, features in scope.inspect(TEXT)] == codes.argmax(1).tolist()
    feature = scope.search("bridge")[0]
    assert feature.top_examples
    assert feature.promoted_tokens == feature.suppressed_tokens == []
    assert "promotes" not in str(feature)
