"""Fixtures for every test: a tiny random GPT-2, a corpus and a synthetic run. Nothing here needs the network."""

import os
import random

import pytest
import torch

os.environ.update(
    HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off",
)  # fmt: skip
os.environ.pop("WANDB_API_KEY", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

SUBJECTS = ["The cat", "A dog", "My sister", "The old king", "Our teacher", "The river", "A small bird", "The doctor"]
VERBS = ["sees", "likes", "crosses", "paints", "finds", "follows", "remembers", "builds"]
OBJECTS = ["the bridge", "a red apple", "the city", "three boats", "a good film", "the garden", "42 stones", "a café"]
ENDINGS = [".", " in the morning.", " every day.", " near the sea.", ", and then goes home.", " in Paris!"]


@pytest.fixture(scope="session", autouse=True)
def wandb_directories(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("wandb"))
    os.environ.update({f"WANDB_{name}DIR": directory for name in ("", "CONFIG_", "CACHE_", "DATA_", "ARTIFACT_")})


@pytest.fixture(scope="session")
def triton_device():
    """Where Triton's kernels run: on the GPU, or interpreted on the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A text file of 600 lines, about 30,000 tokens. As plain text, it is read as two documents."""
    generator = random.Random(0)

    def create_sentence():
        return "{} {} {}{}".format(*map(generator.choice, (SUBJECTS, VERBS, OBJECTS, ENDINGS)))

    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    lines = [" ".join(create_sentence() for _ in range(generator.randint(1, 9))) for _ in range(600)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tiny_tokenizer(corpus):
    """Byte-level BPE of 400 tokens, whose BOS, EOS and pad are all id 0."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    end_token = "<|endoftext|>"
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=[end_token], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train([str(corpus)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token=end_token, eos_token=end_token, pad_token=end_token)


@pytest.fixture(scope="session")
def save_model(tmp_path_factory, tiny_tokenizer):
    """`save_model(model_type, **config)`: the directory of a random 2-block model with d 32, no parameter at 0 or 1."""

    def save_random_model(model_type, **settings):
        from transformers import AutoConfig, AutoModelForCausalLM

        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
        tokens = {"vocab_size": len(tiny_tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(shape | tokens | settings)))
            for parameter in model.parameters():
                parameter += 0.15 * torch.randn_like(parameter)
        directory = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(directory)
        tiny_tokenizer.save_pretrained(directory)
        return directory

    return save_random_model


@pytest.fixture(scope="session")
def tiny_model(save_model):
    return save_model("gpt2")


@pytest.fixture
def tiny_run(tmp_path, tiny_model):
    """A fresh run directory, with no index: a synthetic dictionary of width 128 for block 0 of `tiny_model`."""
    from sae import SAE
    from sae.dictionary.origin import Origin

    generator = torch.Generator().manual_seed(0)
    decoder = torch.nn.functional.normalize(torch.randn(128, 32, generator=generator), dim=1)
    encoder = 0.7 * decoder + 0.03 * torch.randn(128, 32, generator=generator)
    b_enc = -0.7 - 0.3 * torch.rand(128, generator=generator)
    b_dec = 0.1 * torch.randn(32, generator=generator)
    SAE(encoder, b_enc, decoder, b_dec, origin=Origin(str(tiny_model), 0, context=32)).save(tmp_path / "run")
    return tmp_path / "run"
