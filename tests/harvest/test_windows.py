"""The model sees each document's own tokens, against the tokenizer applied to the whole document."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModel, BertConfig, PreTrainedTokenizerFast

from sae.dictionary.origin import Origin
from sae.harvest.rows import harvest_rows
from sae.harvest.sequences import iterate_sequences
from sae.harvest.store import harvest
from sae.harvest.windows import WindowSplitter, tokenize_passages
from sae.models.language_model import LanguageModel
from sae.text.corpus import Corpus
from sae.text.passages import create_passages, split_documents

CODE = "  def paint(bridge):\n        if bridge:\n\treturn  42\n\n\n"
CHINESE = "渡轮中午出发，岛屿已在身后。"
WORDS = ["The", " harbor", " remembers", ".", ". ", " ", "\n", "\n\n    ", "café", " 42", "<|endoftext|>", CHINESE]


def train_tokenizer(kind, text):
    """SentencePiece adds a space before a text, and its merges may span words."""
    special_tokens = ["<|endoftext|>", "[UNK]", "[CLS]", "[SEP]"]
    options = {"vocab_size": 300, "special_tokens": special_tokens, "show_progress": False}
    roles = {"bos_token": "<|endoftext|>", "unk_token": "[UNK]"}
    if kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        trainer = trainers.BpeTrainer(max_token_length=6, **options)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        trainer = trainers.WordPieceTrainer(**options | {"vocab_size": 130})
        roles = {"pad_token": "<|endoftext|>", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


@pytest.fixture(scope="module")
def models_by_tokenizer(model, corpus):
    text = corpus.read_text()[:5000] + (CODE + CHINESE) * 20
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = AutoModel.from_config(BertConfig(vocab_size=400, initializer_range=0.2, **shape)).eval()
    return {
        "byte-level": model,
        "sentencepiece": LanguageModel.from_model(model.model, train_tokenizer("sentencepiece", text)),
        "wordpiece": LanguageModel.from_model(encoder, train_tokenizer("wordpiece", text)),
    }


def tokenize_whole(model, text):
    return model.tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def format_ids(token_ids):
    return " " + " ".join(map(str, token_ids)) + " "


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "wordpiece"])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(words=st.lists(st.sampled_from(WORDS), min_size=20, max_size=150), max_length=st.integers(32, 200))
def test_the_passages_tokens_concatenate_to_the_documents(models_by_tokenizer, kind, words, max_length):
    model = models_by_tokenizer[kind]
    text = "A " + "".join(words)
    slices = tokenize_passages(model, list(create_passages(split_documents([(0, text)], max_length))))
    assert [token_id for token_ids in slices for token_id in token_ids] == tokenize_whole(model, text)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("source_type", ["list", "file"])
def test_sequences_are_slices_that_cover_the_whole_documents_tokens(
    models_by_tokenizer, origin, corpus, tmp_path, monkeypatch, kind, source_type
):
    monkeypatch.setattr("sae.text.plain_text.MAX_DOCUMENT_CHARACTERS", 700)
    model = models_by_tokenizer[kind]
    text = CODE * 30 + corpus.read_text()[:4000] + CHINESE * 100
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    data = [text] if source_type == "list" else tmp_path / "a.txt"
    windows = [sequence.token_ids[1:].tolist() for sequence in iterate_sequences(model, Corpus(data), origin)]
    expected_ids = tokenize_whole(model, text)
    assert all(format_ids(window) in format_ids(expected_ids) for window in windows)
    assert Counter(token_id for window in windows for token_id in window) == Counter(expected_ids)


@pytest.mark.parametrize("kind", ["byte-level", "wordpiece"])
def test_no_word_is_divided_between_sequences(models_by_tokenizer, origin, kind):
    model = models_by_tokenizer[kind]
    words = ["harbor", "islands", "ferry", "rivers", "the"] * 200
    sequences = iterate_sequences(model, Corpus([" ".join(words)]), origin)
    texts = [model.tokenizer.decode(sequence.token_ids[sequence.row_positions].tolist()) for sequence in sequences]
    assert Counter(word for text in texts for word in text.split()) == Counter(words)


def test_no_character_is_divided_in_a_script_without_spaces(model):
    windows = WindowSplitter(model, 16).split_tokens(tokenize_whole(model, CHINESE * 20))
    assert "".join(map(model.tokenizer.decode, windows)) == CHINESE * 20


def test_a_long_document_is_sampled_throughout_without_being_tokenized_or_copied(model, origin, monkeypatch):
    monkeypatch.setattr("sae.text.corpus.SHUFFLE_CHARACTERS", 20_000)
    monkeypatch.setattr("sae.harvest.sequences.TOKENIZER_BATCH_CHARACTERS", 20_000)
    text = "".join(f" {word}" * 250_000 for word in ("cat", "dog", "old", "sea"))
    tracemalloc.start()
    try:
        sequences = list(islice(iterate_sequences(model, Corpus([text]), origin), 100))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(text) / 2
    first_words = {model.tokenizer.decode(sequence.token_ids[1:].tolist()).split()[0] for sequence in sequences}
    assert first_words == {"cat", "dog", "old", "sea"}


def test_without_a_bos_the_first_token_is_read_but_gives_no_row(model, origin, tmp_path):
    text = "The old king sees the bridge"
    token_ids = tokenize_whole(model, text)
    (rows,) = harvest(replace(origin, layer=0, prepend_bos=False), [text], tmp_path, 100, "cpu").read()
    expected = model.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[1][0, 1:]
    assert rows.tokens.tolist() == token_ids[1:]
    torch.testing.assert_close(rows.x, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("token_count", [None, 3])
def test_an_encoders_rows_come_from_a_sequence_with_cls_and_sep(models_by_tokenizer, token_count):
    model = models_by_tokenizer["wordpiece"]
    text = "The old king sees the bridge"
    (rows,) = harvest_rows(model, Origin(model.name, 0, context=32), [text], token_count)
    input_ids = torch.tensor([[2, *tokenize_whole(model, text)[:token_count], 3]])
    expected = model.model(input_ids, output_hidden_states=True).hidden_states[1][0, 1:-1]
    torch.testing.assert_close(rows.x, expected.detach(), atol=1e-4, rtol=1e-4)
