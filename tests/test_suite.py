import pickle

import pytest
import torch

from sae import SAE, InputError, Origin, Scope, Suite

INPUT_IDS = torch.tensor([[0, 31, 270, 45, 300]])


@pytest.fixture
def save_run(tiny_run, tiny_model, tmp_path):
    def save_run(relative_path, layer=0, site="resid", model=tiny_model):
        sae = SAE.load(tiny_run)
        sae.origin = Origin(str(model), layer, site, 32)
        sae.save(tmp_path / relative_path)
        return tmp_path / relative_path

    return save_run


def test_a_list_is_named_by_hook_point_and_shares_one_model(save_run):
    runs = [save_run("a", 1), save_run("b", 0, "transcoder")]
    suite = Suite.load(runs, device="cpu")
    assert {name: scope.run for name, scope in suite.items()} == {"resid-1": runs[0], "transcoder-0": runs[1]}
    assert isinstance(suite["resid-1"], Scope)
    assert suite["transcoder-0"].model is suite["resid-1"].model is suite.model
    assert suite.tokenizer is suite["resid-1"].tokenizer


@pytest.mark.parametrize(
    ("relative_paths", "expected_names"),
    [
        (["wide", "narrow"], ["resid-0-wide", "resid-0-narrow"]),
        (["resid-0-l0-16", "resid-0-l0-32"], ["resid-0-l0-16", "resid-0-l0-32"]),
        (["a/sae", "b/sae"], ["resid-0-1", "resid-0-2"]),
        (["same", "same"], ["resid-0-1", "resid-0-2"]),
    ],
)
def test_runs_of_one_hook_point_get_distinct_names(save_run, relative_paths, expected_names):
    runs = [*map(save_run, relative_paths), save_run("other", 1)]
    suite = Suite.load(iter(runs))
    assert list(suite) == [*expected_names, "resid-1"]
    assert [scope.run for scope in suite.values()] == runs


def test_a_directory_is_named_by_subdirectory_and_ordered_by_layer(save_run, tmp_path):
    for name, layer in [("resid-10", 10), ("resid-2", 2), ("embedding", -1), (".hidden", 0)]:
        save_run(f"suite/{name}", layer)
    (tmp_path / "suite" / "wandb").mkdir()
    assert list(Suite.load(str(tmp_path / "suite"))) == ["embedding", "resid-2", "resid-10"]


def test_a_suite_is_a_read_only_mapping_that_opens_without_its_model(save_run, tmp_path):
    run = save_run("a", model=tmp_path / "missing")
    suite = Suite.load([run])
    assert repr(suite) == f"Suite({{'resid-0': Scope({str(run)!r})}})"
    assert len(suite) == 1
    assert "resid-1" not in suite
    with pytest.raises(KeyError, match="has resid-0"):
        suite["resid-1"]
    with pytest.raises(TypeError):
        suite["resid-1"] = suite["resid-0"]
    with pytest.raises(InputError, match="missing"):
        _ = suite.model


def test_each_scope_steers_a_model_in_memory(save_run, tiny_model, tiny_tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    runs = [save_run("a", 0), save_run("b", 1, model=tmp_path / "missing")]
    suite = Suite.load(runs, model=model, tokenizer=tiny_tokenizer)
    assert suite.model is model
    assert suite.tokenizer is tiny_tokenizer
    unsteered = model(INPUT_IDS).logits
    with suite["resid-0"].clamp({3: 5.0}):
        steered_once = model(INPUT_IDS).logits
        with suite["resid-1"].clamp({3: 5.0}):
            assert not torch.allclose(model(INPUT_IDS).logits, steered_once)
    assert not torch.allclose(steered_once, unsteered)
    assert torch.equal(model(INPUT_IDS).logits, unsteered)


def test_invalid_runs_are_refused_in_one_line(save_run, tiny_run, tmp_path):
    for runs, message in [
        ([tiny_run, save_run("other", model="owner/other")], "different models"),
        ([], "at least one run"),
        ([tiny_run, tmp_path / "missing"], "no such directory"),
        (tmp_path / "missing", "no runs in"),
        (tiny_run, "is one run"),
    ]:
        with pytest.raises(InputError, match=message) as error:
            Suite.load(runs)
        assert "\n" not in str(error.value)


def test_a_mapping_names_the_runs_and_no_dictionary_is_kept_until_it_is_used(save_run):
    suite = Suite.load({"late": save_run("a", 1), "early": save_run("b", 0)})
    assert [(name, scope.origin.layer) for name, scope in suite.items()] == [("late", 1), ("early", 0)]
    assert len(pickle.dumps(suite)) < 4 * 128 * 32


def test_a_pickled_suite_still_shares_one_model(save_run):
    suite = Suite.load([save_run("a", 0), save_run("b", 1)])
    expected_logits = suite.model(INPUT_IDS).logits
    copied_suite = pickle.loads(pickle.dumps(suite))
    assert copied_suite["resid-0"].model is copied_suite["resid-1"].model
    assert torch.equal(copied_suite.model(INPUT_IDS).logits, expected_logits)
