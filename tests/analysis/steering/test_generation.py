import math
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import torch

from sae import InputError, Scope
from sae.analysis.steering import generation
from sae.models.prompts import tokenize_prompt

PROMPTS = ["The cat sees the bridge in the morning.", "A dog", ""]
CLAMP = {3: 6.0, 9: 0.0}
GREEDY = {"temperature": 0, "max_new_tokens": 8}
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
every_cache = pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])


def decode_greedily(scope, prompt, clamp, positions=None):
    """Greedy decoding of one prompt, with no cache and no padding."""
    token_ids = [0, *scope.tokenizer(prompt).input_ids]
    new_ids = []
    with scope.clamp(clamp, positions=positions):
        while len(new_ids) < 8 and new_ids[-1:] != [0]:
            logits = scope.model(torch.tensor([token_ids + new_ids]), use_cache=False).logits
            new_ids.append(int(logits[0, -1].argmax()))
    return scope.tokenizer.decode(new_ids, skip_special_tokens=True)


@every_cache
def test_a_batch_equals_each_prompt_decoded_alone(scope, cache):
    texts = scope.generate(PROMPTS, CLAMP, **GREEDY, **cache)
    assert texts == [decode_greedily(scope, prompt, CLAMP) for prompt in PROMPTS]
    assert texts != scope.generate(PROMPTS, **GREEDY)


@every_cache
def test_position_indexes_count_each_prompts_own_tokens(scope, cache):
    positions = [1, 4, 5]
    texts = scope.generate(PROMPTS, {3: 30.0}, positions=positions, **GREEDY, **cache)
    assert texts == [decode_greedily(scope, prompt, {3: 30.0}, positions) for prompt in PROMPTS]
    assert texts not in (scope.generate(PROMPTS, **GREEDY), scope.generate(PROMPTS, {3: 30.0}, **GREEDY))


@every_cache
@pytest.mark.parametrize("max_batch_rows", [1, 128])
def test_a_mask_covers_the_left_padded_prompts_and_then_the_new_tokens(scope, monkeypatch, cache, max_batch_rows):
    monkeypatch.setattr(generation, "MAX_BATCH_ROWS", max_batch_rows)
    lengths = [1 + len(scope.tokenizer(prompt).input_ids) for prompt in PROMPTS]
    positions_by_prompt = [[2, lengths[0] - 1], [1, lengths[1] + 1], [1]]
    mask = torch.zeros(3, max(lengths) + 2, dtype=torch.bool)
    expected = []
    for row, (prompt, positions) in enumerate(zip(PROMPTS, positions_by_prompt, strict=True)):
        mask[row, torch.tensor(positions) + max(lengths) - lengths[row]] = True
        expected += 2 * [decode_greedily(scope, prompt, {3: 30.0}, positions)]
    settings = {"top_k": 1, "max_new_tokens": 8, "num_return_sequences": 2} | cache
    assert scope.generate(PROMPTS, {3: 30.0}, positions=mask, **settings) == expected
    assert scope.generate(PROMPTS, **settings) != expected


def test_many_prompts_keep_their_order_across_batches(scope, monkeypatch):
    expected = scope.generate(PROMPTS, CLAMP, **GREEDY)
    monkeypatch.setattr(generation, "MAX_BATCH_ROWS", 2)
    assert scope.generate(iter(PROMPTS), CLAMP, **GREEDY) == expected
    assert scope.generate([]) == []


def test_an_open_clamp_steers_generate(scope):
    with scope.clamp(CLAMP):
        steered_text = scope.generate("A dog", **GREEDY)
    assert steered_text == scope.generate("A dog", CLAMP, **GREEDY)


def test_a_seed_repeats_the_text_and_restores_the_callers_random_state(scope):
    assert scope.model
    state = torch.get_rng_state()
    texts = [scope.generate("A dog", seed=seed, max_new_tokens=8) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("option", [{"temperature": 3}, {"top_k": 2}, {"top_p": 0.2}, {"add": {3: 9.0}}])
def test_each_option_changes_the_text(scope, option):
    default_text = scope.generate("A dog", seed=0, max_new_tokens=12)
    assert scope.generate("A dog", seed=0, max_new_tokens=12, **option) != default_text


def test_several_samples_are_grouped_by_prompt(scope):
    texts = scope.generate(PROMPTS[:2], CLAMP, top_k=1, max_new_tokens=8, num_return_sequences=2)
    assert texts == [decode_greedily(scope, prompt, CLAMP) for prompt in PROMPTS[:2] for _ in range(2)]


def test_a_streamer_gets_the_same_text(scope):
    from transformers import TextIteratorStreamer

    streamer = TextIteratorStreamer(scope.tokenizer, skip_prompt=True, skip_special_tokens=True)
    assert scope.generate("A dog", CLAMP, streamer=streamer, **GREEDY) == "".join(streamer)


@pytest.mark.parametrize("model_count", [1, 2])
def test_threads_share_neither_clamps_nor_random_numbers(tiny_run, model_count):
    scopes = [Scope.load(tiny_run, device="cpu") for _ in range(model_count)]

    def generate_text(feature):
        return scopes[feature % model_count].generate("A dog", {feature: 8.0}, seed=feature, max_new_tokens=8)

    expected = [generate_text(feature) for feature in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_text, range(4))) == expected


def test_inspecting_a_text_waits_for_another_threads_steering(scope):
    expected = scope.inspect("A dog")
    futures = []
    with ThreadPoolExecutor(1) as pool:

        def submit_inspection(input_ids, scores):
            futures.append(pool.submit(scope.inspect, "A dog"))
            wait(futures, timeout=0.1)
            return scores

        scope.generate("A dog", CLAMP, max_new_tokens=1, logits_processor=[submit_inspection])
    assert futures[0].result() == expected


def test_chat_goes_through_the_template_with_one_bos(scope):
    with pytest.raises(InputError, match="no chat template"):
        scope.generate("Hi", chat=True)
    scope.tokenizer.chat_template = TEMPLATE
    messages = [{"role": "user", "content": "Hi"}]
    expected = decode_greedily(scope, "user: Hi\nassistant:", CLAMP)
    assert scope.generate(messages, CLAMP, **GREEDY) == scope.generate("Hi", CLAMP, chat=True, **GREEDY) == expected
    assert scope.generate([messages, messages], CLAMP, **GREEDY) == [expected] * 2
    for prompt in (messages, "<|endoftext|>Hi"):
        assert tokenize_prompt(scope.language_model, prompt).count(0) == 1
    with pytest.raises(InputError, match="role and a content"):
        scope.generate([{"text": "Hi"}])


def generate_with_transformers(scope, prompt):
    input_ids = torch.tensor([scope.tokenizer(prompt).input_ids])
    output_ids = scope.model.generate(input_ids, do_sample=False, max_new_tokens=8)
    return scope.tokenizer.decode(output_ids[0, input_ids.shape[1] :], skip_special_tokens=True)


def test_a_tokenizer_without_a_bos_gives_the_greedy_text_of_transformers(create_scope, tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.bos_token = None
    scope = create_scope()
    no_bos_scope = Scope.load(tiny_model, scope.model, tokenizer=tokenizer)
    no_bos_scope.sae = scope.sae
    expected = [generate_with_transformers(scope, prompt) for prompt in PROMPTS[:2]]
    assert no_bos_scope.generate(PROMPTS[:2], **GREEDY) == expected != scope.generate(PROMPTS[:2], **GREEDY)


def test_a_dictionary_trained_without_a_bos_gets_prompts_without_one(scope, tmp_path):
    scope.sae.origin = replace(scope.sae.origin, prepend_bos=False)
    expected = generate_with_transformers(scope, "A dog")
    assert scope.generate("A dog", **GREEDY) == expected
    assert scope.sweep(3, "A dog", [1.0], samples=1, out=tmp_path / "sweep", **GREEDY).rows[0]["texts"] == [expected]
    assert {(item.position, item.token) for item in scope.attribute("~!", 5)} == {(1, "!")}


@pytest.mark.parametrize("positions", [None, [2, 5, 6]])
def test_a_clamp_on_mamba_steers_every_generated_token(save_model, create_scope, positions):
    scope = create_scope(model=save_model("mamba", state_size=4))
    clamp = {3: 9.0}
    texts = scope.generate(PROMPTS[:2], clamp, positions=positions, **GREEDY)
    assert texts == [decode_greedily(scope, prompt, clamp, positions) for prompt in PROMPTS[:2]]
    assert texts[1] != scope.generate("A dog", clamp, positions=range(1, 3), **GREEDY)


def test_a_clamp_past_the_dictionarys_context_prints_one_message_per_call(scope, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(generation, "MAX_BATCH_ROWS", 1)
    prompts = ["~" * 28] * 2
    settings = {"max_new_tokens": 8, "min_new_tokens": 8}

    def count_messages():
        return capsys.readouterr().err.count("context of 32 tokens")

    for _ in range(2):
        assert len(scope.generate(prompts, CLAMP, **settings)) == 2
        assert count_messages() == 1
    scope.sweep(3, prompts, [1.0, 2.0], samples=2, controls=False, out=tmp_path / "sweep", **settings)
    assert count_messages() == 1
    scope.generate(prompts, add=CLAMP, **settings)
    scope.generate(prompts, CLAMP, positions=[31], **settings)
    scope.generate(prompts, CLAMP, max_new_tokens=4)
    assert count_messages() == 0


def test_what_needs_generation_is_refused_for_an_encoder(create_scope, tiny_encoder):
    scope = create_scope(model=tiny_encoder)
    for method, arguments in {"generate": ["A dog"], "sweep": [3, "A dog"], "attribute": ["A dog", 5]}.items():
        with pytest.raises(InputError, match=f"{method} needs a causal language model"):
            getattr(scope, method)(*arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_callers_default_dtype_and_device_change_nothing(create_scope, use_tensor_defaults, tmp_path, dtype):
    scope = create_scope(k=3)
    input_ids = torch.tensor([[0, 31, 270]])
    position_ids = torch.arange(3)[None]

    def compute_results(name):
        with scope.clamp(CLAMP, {1: 2.0}, [1, 2]), scope.splice_reconstruction():
            logits = scope.model(input_ids, position_ids=position_ids, use_cache=False).logits
        sweep = scope.sweep(3, "A dog", [2.0], examples=["A cat"], samples=1, max_new_tokens=2, out=tmp_path / name)
        return logits.tolist(), scope.generate("A dog", CLAMP, seed=0), scope.attribute("A dog", 5), sweep.rows

    expected = compute_results("expected")
    with use_tensor_defaults(dtype):
        assert compute_results("actual") == expected


def test_a_prompt_may_fill_the_context_but_not_exceed_it(scope):
    assert isinstance(scope.generate("~" * 253, CLAMP, max_new_tokens=2), str)
    with pytest.raises(InputError, match=r"254 tokens and 3 new ones .* context of 256"):
        scope.generate("~" * 253, max_new_tokens=3)
    with pytest.raises(InputError, match="characters"):
        scope.generate("~" * 10**7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"prompt": None}, "a prompt is"), ({"max_new_tokens": 0}, "above 0"), ({"temperature": -1}, "temperature"),
     ({"top_p": math.nan}, "finite"), ({"temprature": 1.0}, "temprature"),
     ({"positions": [False, True]}, "2 columns"), ({"positions": [[True] * 9] * 2}, "2 rows"),
     ({"positions": [500]}, "selects none"), ({"positions": []}, "selects none")],
)  # fmt: skip
def test_invalid_arguments_are_refused(scope, arguments, message):
    with pytest.raises(InputError, match=message):
        scope.generate(**{"prompt": "A dog"} | arguments)
