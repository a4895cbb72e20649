import math
from contextlib import ExitStack
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from sae import SAE, InputError
from sae.analysis.steering.clamping import create_latent_encoder, get_clamped_values

INPUT_IDS = torch.tensor([[0, 31, 270, 45, 300, 7, 99, 280], [0, 5, 310, 311, 0, 64, 65, 266]])
VALUES = {3: 5.0, 17: 0.0, 40: -2.0}
IS_CONTENT = INPUT_IDS != 0  # the second sequence has an EOS in its middle
BLOCK_0 = "transformer.h.0"


@pytest.fixture(scope="module")
def scope(create_scope):
    return create_scope()


@pytest.fixture(scope="module")
def create_edit(reference):
    """The definition of a clamp, with dense codes, on unpadded sequences."""

    def create_edit(sae, values, mask=IS_CONTENT):
        def edit_output(module_input, output):
            codes, scale = reference.encode(sae, module_input if sae.origin.site == "transcoder" else output)
            change = sum((value - codes[..., [feature]]) * sae.W_dec[feature] for feature, value in values.items())
            return torch.where(mask[..., None], output + change * scale, output)

        return edit_output

    return create_edit


def compute_logits(scope, input_ids=INPUT_IDS, **inputs):
    return scope.model(input_ids, **inputs).logits


def compute_block_output(scope):
    return scope.model(INPUT_IDS, output_hidden_states=True).hidden_states[1]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def count_hooks(scope):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in scope.model.modules())


@pytest.mark.parametrize(
    ("layer", "site", "path"),
    [(0, "resid", "h.0"), (1, "resid", "h.1"), (-1, "resid", "drop"), (0, "mlp", "h.0.mlp"), (1, "attn", "h.1.attn"),
     (0, "transcoder", "h.0.mlp")],
)  # fmt: skip
def test_logits_equal_an_independent_hook(create_scope, create_edit, reference, sae_settings, layer, site, path):
    scope = create_scope(layer, site, **sae_settings)
    with scope.clamp(VALUES):
        steered = compute_logits(scope)
    assert_close(steered, reference.compute_logits(INPUT_IDS, {f"transformer.{path}": create_edit(scope.sae, VALUES)}))
    assert (steered - compute_logits(scope)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "path", "config"),
    [
        ("gpt2", BLOCK_0, {}),
        ("llama", "model.layers.0", {"intermediate_size": 48}),
        ("opt", "model.decoder.layers.0", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("bloom", BLOCK_0, {}),
        ("mistral", "model.layers.0", {"intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 3}),
    ],
)
def test_a_cached_token_is_steered_like_any_other(
    save_model, create_scope, create_edit, reference, family, path, config
):
    model_directory = save_model(family, **config)
    scope = create_scope(model=model_directory)
    mask = torch.tensor([False, False, True, False, False, True, False, True])
    for positions, expected_mask in [(None, IS_CONTENT), ([2, 5, 7], mask), (mask, mask)]:
        cache = None
        logits = []
        with scope.clamp(VALUES, positions=positions):
            for chunk in INPUT_IDS.split([1, 3, 1, 1, 2], 1):
                output = scope.model(chunk, past_key_values=cache, use_cache=True)
                cache = output.past_key_values
                logits.append(output.logits)
        edits = {path: create_edit(scope.sae, VALUES, expected_mask)}
        assert_close(torch.cat(logits, 1), reference.compute_logits(INPUT_IDS, edits, model_directory))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(0, 4),
    st.integers(0, 4),
    st.dictionaries(st.integers(0, 63), st.floats(-9, 9), max_size=4),
    st.none() | st.sets(st.integers(0, 9)),
)
def test_padding_on_either_side_changes_nothing(scope, left, right, values, positions):
    input_ids = pad(INPUT_IDS, (left, right))
    mask = pad(torch.ones_like(INPUT_IDS), (left, right))
    with scope.clamp(values, positions=positions):
        padded = compute_logits(scope, input_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0))
        assert_close(padded[:, left : left + INPUT_IDS.shape[1]], compute_logits(scope))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.lists(st.integers(0, 63), min_size=1, max_size=8, unique=True))
def test_topk_codes_are_exact_though_ranked_within_a_subset_first(scope, reference, k, latent_ids):
    sae = SAE(scope.sae.encoder, scope.sae.b_enc, scope.sae.decoder, scope.sae.b_dec, k=k)
    x = torch.randn(3, 40, 32, generator=torch.Generator().manual_seed(k))
    assert_close(create_latent_encoder(sae, latent_ids)(x), reference.encode(sae, x)[0][..., latent_ids])


def test_an_empty_clamp_and_the_first_position_are_unchanged(scope):
    unsteered = compute_logits(scope)
    with scope.clamp({}), scope.clamp(VALUES, add={1: 4.0}, positions=[]):
        assert torch.equal(compute_logits(scope), unsteered)
    with scope.clamp(VALUES, add={1: 4.0}):
        assert torch.equal(compute_logits(scope)[:, 0], unsteered[:, 0])


def test_adding_moves_the_activation_along_the_decoder_row(scope):
    unsteered = compute_block_output(scope)
    with scope.clamp(add={3: 2.0, 5: -1.0}):
        change = compute_block_output(scope) - unsteered
    assert_close(change, (2 * scope.sae.decoder[3] - scope.sae.decoder[5]) * IS_CONTENT[..., None])


@pytest.mark.parametrize(
    ("positions", "expected_columns"),
    [
        (None, [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 5, 6, 7]]),
        (4, [[4], [4]]),
        ([0, 3, 99], [[0, 3], [0, 3]]),
        (range(2, 4), [[2, 3], [2, 3]]),
        (np.array([1, 7]), [[1, 7], [1, 7]]),
        ([False, True, True], [[1, 2], [1, 2]]),
        (INPUT_IDS > 290, [[4], [2, 3]]),
    ],
)
def test_only_the_selected_positions_change(scope, positions, expected_columns):
    unsteered = compute_block_output(scope)
    with scope.clamp(VALUES, add={1: 2.0}, positions=positions):
        is_changed = (compute_block_output(scope) != unsteered).any(-1)
    assert [row.nonzero()[:, 0].tolist() for row in is_changed] == expected_columns


def test_a_mask_counts_padding_columns_but_never_steers_them(scope):
    inputs = {"attention_mask": (torch.arange(8) >= torch.tensor([[0], [2]])).long(), "output_hidden_states": True}
    unsteered = scope.model(INPUT_IDS, **inputs).hidden_states[1]
    with scope.clamp(VALUES, positions=torch.tensor([False, True, False, True, False, False, False, False])):
        is_changed = (scope.model(INPUT_IDS, **inputs).hidden_states[1] != unsteered).any(-1)
    assert is_changed.nonzero().tolist() == [[0, 1], [0, 3], [1, 3]]


def test_nested_blocks_act_as_one_and_unwind(scope):
    with scope.clamp({3: 1.0, 17: 0.0, 40: -2.0}, add={9: 3.0}):
        merged = compute_logits(scope)
    with scope.clamp({3: 5.0, 17: 0.0}, add={9: 1.0}):
        outer = compute_logits(scope)
        with scope.clamp({3: 1.0, 40: -2.0}, add={9: 2.0}):
            assert_close(compute_logits(scope), merged)
        assert torch.equal(compute_logits(scope), outer)


def test_clamps_merge_per_position(scope, reference):
    def edit_output(_, output):
        codes, _ = reference.encode(scope.sae, output)
        clamped_codes = codes.clone()
        clamped_codes[IS_CONTENT, 3] = 5.0
        clamped_codes[:, [2, 4], 3] = 1.0
        clamped_codes[:, [2, 4], 40] = -2.0
        clamped_codes[IS_CONTENT, 9] += 1.0
        clamped_codes[:, [2, 4], 9] += 2.0
        return output + (clamped_codes - codes) @ scope.sae.W_dec

    with scope.clamp({3: 5.0}, add={9: 1.0}), scope.clamp({3: 1.0, 40: -2.0}, add={9: 2.0}, positions=[2, 4]):
        assert_close(compute_logits(scope), reference.compute_logits(INPUT_IDS, {BLOCK_0: edit_output}))


def test_scopes_that_share_a_dictionary_merge_their_clamps(scope, create_scope):
    other = create_scope(model=scope.model)
    other.sae = scope.sae
    with scope.clamp({3: 1.0, 17: 4.0}):
        expected = compute_logits(scope)
    with scope.clamp({3: 5.0, 17: 4.0}), other.clamp({3: 1.0}):
        assert_close(compute_logits(scope), expected)


def test_one_dictionary_on_two_models_keeps_their_clamps_apart(scope, create_scope):
    other = create_scope()
    other.sae = scope.sae
    with scope.clamp({3: 5.0}):
        expected = compute_logits(scope)
        with other.clamp({17: 9.0}):
            assert torch.equal(compute_logits(scope), expected)


def test_clamps_on_two_layers_equal_two_independent_hooks(scope, create_scope, create_edit, reference):
    downstream = create_scope(1, "transcoder", model=scope.model, seed=2)
    edits = {
        BLOCK_0: create_edit(scope.sae, VALUES),
        "transformer.h.1.mlp": create_edit(downstream.sae, {3: 7.0}, torch.arange(8) == 4),
    }
    with downstream.clamp({3: 7.0}, positions=[4]), scope.clamp(VALUES):
        assert_close(compute_logits(scope), reference.compute_logits(INPUT_IDS, edits))


@pytest.mark.parametrize("closing_order", list(permutations(range(3))))
def test_blocks_close_in_any_order(scope, create_scope, closing_order):
    downstream = create_scope(1, model=scope.model, seed=2)
    clamps = [(scope, {3: 5.0, 17: 2.0}), (scope, {3: 1.0, 40: -2.0}), (downstream, {3: 7.0})]

    def compute_expected_logits(open_indexes):
        with ExitStack() as stack:
            for index in sorted(open_indexes):
                owner, values = clamps[index]
                stack.enter_context(owner.clamp(values))
            return compute_logits(scope)

    expected_logits = [compute_expected_logits(closing_order[closed_count:]) for closed_count in (1, 2, 3)]
    hook_count = count_hooks(scope)
    blocks = [owner.clamp(values) for owner, values in clamps]
    for block in blocks:
        block.__enter__()
    for index, expected in zip(closing_order, expected_logits, strict=True):
        blocks[index].__exit__(None, None, None)
        assert torch.equal(compute_logits(scope), expected)
    assert count_hooks(scope) == hook_count


def test_gradients_through_a_clamp_equal_dense_autograd(create_scope, create_edit, reference, sae_settings):
    scope = create_scope(**sae_settings)
    values = dict.fromkeys(range(0, 64, 3), 1.0)
    expected_shift = torch.zeros(2, 8, 32, requires_grad=True)
    edit_output = create_edit(scope.sae, values, torch.arange(8) > 0)  # embeddings do not say which tokens are special
    edits = {"transformer.drop": lambda _, output: output + expected_shift, BLOCK_0: edit_output}
    reference.compute_logits(INPUT_IDS, edits)[:, -1, 5].sum().backward()
    embeddings = scope.model.get_input_embeddings()(INPUT_IDS).requires_grad_()
    with scope.clamp(values):
        scope.model(inputs_embeds=embeddings).logits[:, -1, 5].sum().backward()
    assert_close(embeddings.grad, expected_shift.grad)


def test_a_trainable_dictionary_and_tensor_values_get_the_gradients_of_dense_autograd(
    create_scope, create_edit, reference, sae_settings
):
    scope = create_scope(**sae_settings)
    sae = scope.sae.requires_grad_()
    value = torch.tensor(5.0, requires_grad=True)
    addition = torch.tensor([2.0], requires_grad=True)
    values = dict.fromkeys(range(0, 64, 3), 1.0) | {3: value}
    tensors = [value, addition, sae.W_enc, sae.b_enc, sae.W_dec]

    def edit_output(module_input, output):
        shift = IS_CONTENT[..., None] * addition * sae.W_dec[4] * reference.encode(sae, output)[1]
        return create_edit(sae, values)(module_input, output) + shift

    with scope.clamp(values, add={4: addition}):
        for _ in range(2):  # the second pass follows an update inside the block
            gradients = torch.autograd.grad(compute_logits(scope)[:, -1, 5].sum(), tensors)
            expected_logits = reference.compute_logits(INPUT_IDS, {BLOCK_0: edit_output})
            for actual, expected in zip(
                gradients, torch.autograd.grad(expected_logits[:, -1, 5].sum(), tensors), strict=True
            ):
                assert_close(actual, expected)
            with torch.no_grad():
                for tensor in tensors:
                    tensor *= -0.9


def test_a_later_clamp_does_not_move_an_earlier_one_past_a_splice(scope):
    with scope.clamp({1: 5.0}), scope.splice_reconstruction():
        expected = compute_logits(scope)
        with scope.clamp({2: 1.0}, positions=[4]):
            logits = compute_logits(scope)
    assert torch.equal(logits[:, :4], expected[:, :4])
    assert not torch.equal(logits[:, 4], expected[:, 4])


def test_a_transcoders_latest_value_wins_across_a_splice(create_scope):
    scope = create_scope(0, "transcoder")
    with scope.clamp({3: 1.0, 17: 4.0}):
        expected = compute_logits(scope)
    with scope.clamp({3: 5.0, 17: 4.0}), scope.splice_reconstruction(keep_error=True), scope.clamp({3: 1.0}):
        assert_close(compute_logits(scope), expected)


def test_a_block_can_be_entered_again_and_needs_no_reference(create_scope):
    scope = create_scope()
    block = scope.clamp(VALUES)
    with block:
        expected = compute_logits(scope)
    with block:
        assert torch.equal(compute_logits(scope), expected)
    assert not torch.equal(compute_logits(scope), expected)
    scope.clamp(VALUES).__enter__()
    assert torch.equal(compute_logits(scope), expected)


def test_the_clamped_values_are_listed_for_each_token(scope, create_scope):
    other = create_scope(model=scope.model, seed=2)
    with scope.clamp({3: 5.0}, add={9: 1.0}), other.clamp({7: 1.0}), scope.clamp({3: 1.0}, {3: 0.5}, positions=[3]):
        values = get_clamped_values(scope.language_model, scope.sae, [0, 31, 0, 45, 46])
    assert values == [{}, {3: 5.0}, {}, {3: 1.5}, {3: 5.0}]
    assert get_clamped_values(scope.language_model, scope.sae, [0, 31]) == [{}, {}]


@pytest.mark.parametrize("k", [None, 3])
def test_a_16_bit_dictionary_steers_like_its_weights_in_fp32(create_scope, k):
    scope = create_scope(k=k)

    def compute_results():
        with scope.clamp({3: 5.123, 17: 0.0}, add={9: 1.001}), scope.splice_reconstruction(keep_error=True) as spliced:
            logits = compute_logits(scope)
        logits[:, -1, 5].sum().backward()
        return logits, spliced.codes.grad, torch.tensor([item.effect for item in scope.attribute("The cat", 5)])

    scope.sae.bfloat16()
    rounded_results = compute_results()
    scope.sae.float()
    for actual, expected in zip(rounded_results, compute_results(), strict=True):
        assert_close(actual, expected)


def test_an_error_leaves_no_hook(scope):
    unsteered = compute_logits(scope)
    hook_count = count_hooks(scope)
    with pytest.raises(IndexError), scope.clamp(VALUES), scope.clamp({1: 2.0}):
        compute_logits(scope, torch.tensor([[0, 10**6]]))
    assert count_hooks(scope) == hook_count
    with scope.clamp({}):
        assert torch.equal(compute_logits(scope), unsteered)


def test_a_relative_value_is_a_multiple_of_the_maximum(create_scope):
    scope = create_scope()
    scope.features = {3: SimpleNamespace(max_activation=1.5), 4: SimpleNamespace(max_activation=0.0)}
    with scope.clamp({3: "4x"}):
        relative = compute_logits(scope)
    with scope.clamp({torch.tensor(3): torch.tensor(6.0)}):
        assert torch.equal(relative, compute_logits(scope))
    with pytest.raises(InputError, match="never fired"):
        scope.clamp({4: "4x"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_steered_like_an_fp32_one(scope, create_scope, dtype):
    rounded = create_scope()
    rounded.model.to(dtype)
    with scope.clamp(VALUES), rounded.clamp(VALUES):
        torch.testing.assert_close(compute_logits(rounded).float(), compute_logits(scope), atol=0.2, rtol=0)


@pytest.mark.parametrize(
    ("values", "message"),
    [({64: 1.0}, "0 to 63"), ({-1: 1.0}, "0 to 63"), ({1.5: 1.0}, "integer"), ({1: math.nan}, "finite"),
     ({1: math.inf}, "finite"), ({1: "infx"}, "finite"), ({1: "x"}, "finite"), ({1: None}, "finite"),
     ({1: 1e30}, "overflows"), ([1], "ids and their values")],
)  # fmt: skip
def test_invalid_values_are_refused(scope, values, message):
    for parameter in ("values", "add"):
        with pytest.raises(InputError, match=message):
            scope.clamp(**{parameter: values})


@pytest.mark.parametrize(
    "positions",
    [
        torch.tensor([0, 0, 1, 0]),
        slice(1, 3),
        [-1],
        [1.5],
        "prompt",
        "",
        [[1, 2]],
        True,
        [None],
        torch.ones(1, 1, 8, dtype=torch.bool),
    ],
)
def test_invalid_positions_are_refused(scope, positions):
    with pytest.raises(InputError, match="positions"):
        scope.clamp(VALUES, positions=positions)


def test_a_mask_with_another_row_count_is_refused(scope):
    with scope.clamp(VALUES, positions=torch.ones(3, 8, dtype=torch.bool)), pytest.raises(InputError, match="3 rows"):
        compute_logits(scope)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_steers_like_the_cpu(scope, create_scope, tmp_path):
    cuda = create_scope(device="cuda")
    for positions in (None, [2, 5], INPUT_IDS > 290):
        with scope.clamp(VALUES, {1: 2.0}, positions), cuda.clamp(VALUES, {1: 2.0}, positions):
            actual = compute_logits(cuda, INPUT_IDS.cuda()).cpu()
            torch.testing.assert_close(actual, compute_logits(scope), atol=1e-2, rtol=0)
    assert cuda.generate("The cat", VALUES, seed=1) == cuda.generate("The cat", VALUES, seed=1)
    assert cuda.attribute("The cat", 5)[0].id == scope.attribute("The cat", 5)[0].id
    sweep = cuda.sweep(3, ["The cat"], [4.0], examples=["A dog"], samples=2, max_new_tokens=4, out=tmp_path)
    assert all(math.isfinite(row["perplexity"]) for row in sweep.rows)
