"""Token ids to bytes. A byte-level tokenizer splits a character such as 猫 or 🙂 into several tokens."""

import re

from sae.models.language_model import LanguageModel


def decode_token_bytes(model: LanguageModel, token_ids: list[int]) -> list[bytes]:
    """The UTF-8 bytes that each token adds to a text."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    # Decoded alone, a SentencePiece token would lose its leading space.
    sequences = [[model.bos_token_id], *([model.bos_token_id, token_id] for token_id in token_ids)]
    bos_text, *texts = model.tokenizer.decode(sequences, clean_up_tokenization_spaces=False)

    def decode_token(token_id: int, text: str) -> bytes:
        if "\ufffd" in text:
            token = model.tokenizer.convert_ids_to_tokens(token_id)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            if byte_by_character.keys() >= set(token):
                return bytes(byte_by_character[character] for character in token)
        return text.removeprefix(bos_text).encode()

    return [decode_token(token_id, text) for token_id, text in zip(token_ids, texts, strict=True)]


def decode_tokens_in_context(model: LanguageModel, token_ids: list[int]) -> list[str]:
    """For each of consecutive tokens, the whole characters that it is part of. An incomplete character is omitted."""
    token_bytes = decode_token_bytes(model, token_ids)
    data = b"".join(token_bytes)
    texts = []
    token_end = 0
    for own_bytes in token_bytes:
        start = token_end
        token_end += len(own_bytes)
        end = token_end
        while start > 0 and is_continuation(data[start : start + 1]):
            start -= 1
        while is_continuation(data[end : end + 1]):
            end += 1
        texts.append(data[start:end].decode(errors="ignore"))
    return texts


def is_continuation(token_bytes: bytes) -> bool:
    """Whether `token_bytes` starts in the middle of a UTF-8 character."""
    return b"\x80" <= token_bytes[:1] < b"\xc0"
