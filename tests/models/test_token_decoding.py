from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from sae.models.token_decoding import decode_token_bytes, decode_tokens_in_context


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokens = ["<s>", "▁cat", "s", "<0xC3>", "<0xA9>", "\ufffd", "▁."]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    model = SimpleNamespace(tokenizer=tokenizer, bos_token_id=0)
    expected = [b" cat", b"s", b"\xc3", b"\xa9", "\ufffd".encode(), b" ."]
    assert decode_token_bytes(model, [1, 2, 3, 4, 5, 6]) == expected


def test_each_part_of_a_character_shows_the_whole_character(model):
    (token_ids,) = model.tokenize_texts(["A猫я"])
    assert decode_tokens_in_context(model, token_ids) == ["A", "猫", "猫", "猫", "я", "я"]
    assert decode_tokens_in_context(model, token_ids[2:]) == ["", "", "я", "я"]
