"""Tiny random models of several families."""

import copy
import functools

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from sae.models.language_model import LanguageModel

GROUPED_ATTENTION = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAMILY_SETTINGS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "llama": GROUPED_ATTENTION,
    "qwen2": GROUPED_ATTENTION,
    "qwen3": GROUPED_ATTENTION,
    "gemma2": GROUPED_ATTENTION | {"final_logit_softcapping": 2.0, "sliding_window": 8},
    "gemma3_text": GROUPED_ATTENTION,
    "gptj": {"rotary_dim": 4},
    "bloom": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "mamba": {"state_size": 4},
}
EXPERTS = GROUPED_ATTENTION | {"num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}
PLAIN = {"intermediate_size": 48}
PER_LAYER_INPUTS = GROUPED_ATTENTION | {
    "vocab_size_per_layer_input": 404,
    "hidden_size_per_layer_input": 4,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
ENCODER_SETTINGS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "electra", "mpnet", "modernbert", "convbert"], PLAIN),
    "distilbert": {"hidden_dim": 48},
}
OTHER_FAMILY_SETTINGS = {
    **dict.fromkeys(["mistral", "gemma", "phi3", "olmo2", "starcoder2", "glm4", "cohere"], GROUPED_ATTENTION),
    **dict.fromkeys(["phi", "olmo"], PLAIN),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_bigcode": {},
    "mpt": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": QWEN_EXPERTS,
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "llama4_text": EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "granite": GROUPED_ATTENTION | {"residual_multiplier": 0.22, "logits_scaling": 8.0},
    "granitemoe": EXPERTS | {"num_local_experts": 4, "residual_multiplier": 0.22},
    "minicpm3": PLAIN | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
    "lfm2": GROUPED_ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "rwkv": {},
    "gemma4_text": PER_LAYER_INPUTS | {"global_head_dim": 8},
    "gemma3n_text": PER_LAYER_INPUTS | {"activation_sparsity_pattern": [0.0, 0.0], "laurel_rank": 4},
}


@pytest.fixture(scope="session")
def encoder_tokenizer(tiny_tokenizer):
    tokenizer = copy.deepcopy(tiny_tokenizer)
    tokenizer.bos_token = None
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    return tokenizer


@pytest.fixture(scope="session")
def tokenizer_without_bos(tiny_tokenizer):
    """Like Qwen's: its EOS ends a chat turn, and token 0 separates documents."""
    tokenizer = copy.deepcopy(tiny_tokenizer)
    tokenizer.bos_token = None
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    return tokenizer


@pytest.fixture(scope="session")
def create_model():
    """`create_model(family, **settings)`: a random transformers model in memory, with 2 blocks and d 32."""

    def create_random_model(family, model_class=None, **settings):
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
        tokens = {"vocab_size": 404, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
        family_settings = (FAMILY_SETTINGS | OTHER_FAMILY_SETTINGS | ENCODER_SETTINGS)[family]
        config = AutoConfig.for_model(family, **(shape | tokens | family_settings | settings))
        model_class = model_class or (AutoModel if family in ENCODER_SETTINGS else AutoModelForCausalLM)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = model_class.from_config(config).eval().requires_grad_(False)
            for parameter in model.parameters():
                parameter += 0.15 * torch.randn_like(parameter)
        return model

    return create_random_model


@pytest.fixture(scope="session")
def get_model_directory(save_model):
    return functools.cache(lambda family: save_model(family, **FAMILY_SETTINGS[family]))


@pytest.fixture(scope="session")
def load_family(get_model_directory):
    return lambda family, precision="auto": LanguageModel.load(get_model_directory(family), "cpu", precision)


@pytest.fixture(params=[family for family in FAMILY_SETTINGS if family != "mamba"])
def transformer_family(request):
    return request.param


@pytest.fixture
def model(tiny_model):
    return LanguageModel.load(tiny_model, "cpu")


@pytest.fixture(scope="session")
def sequences(tiny_tokenizer):
    """A long and a short sequence, each with its BOS."""
    return [[0, *tiny_tokenizer(text).input_ids] for text in ("The cat sees the bridge near the sea.", "A dog")]


@pytest.fixture(scope="session")
def list_modified_modules():
    """A function that names the modules with a hook or an overridden `forward`."""
    return lambda model: [
        name
        for name, module in model.named_modules()
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    ]
