"""A suite's evaluation and indexes, against those that each of its runs gets alone."""

import json
from collections import Counter

import pytest

from sae import SAE, InputError, Origin, Scope, Suite, train_suite
from sae.analysis import metrics
from sae.analysis.features import indexing
from sae.cli import main
from sae.harvest.store import harvest
from sae.runs.suite_layout import is_suite_directory

SHARED_FORMAT = [(-1, "resid"), (0, "resid"), (0, "resid"), (1, "resid"), (1, "mlp"), (0, "attn"), (0, "transcoder")]
TEXTS = ["The cat sees the bridge near the sea.", "A dog likes a café in Paris!"]


@pytest.fixture
def save_suite(tiny_run, tiny_model, tmp_path):
    """`save_suite(origin_arguments)`: a directory of distinct dictionaries, `run-0`, `run-1` and so on."""

    def save_runs(origin_arguments):
        for index, (layer, site, *sequence_format) in enumerate(origin_arguments):
            sae = SAE.load(tiny_run).requires_grad_(False)
            sae.b_enc += 0.3 + 0.03 * index
            sae.origin = Origin(str(tiny_model), layer, site, *(sequence_format or [32]))
            sae.save(tmp_path / "suite" / f"run-{index}")
        return tmp_path / "suite"

    return save_runs


def count_block_runs(suite):
    """A counter, by layer, of the passes that compute a block. A memoized block does not call its MLP."""
    counts = Counter()
    for layer, block in enumerate(suite.language_model.blocks):
        block.mlp.register_forward_pre_hook(lambda *_, layer=layer: counts.update([layer]))
    return counts


@pytest.mark.parametrize("model_precision", ["fp32", "bf16", "auto"])
def test_each_run_gets_exactly_the_figures_that_it_gets_alone(save_suite, corpus, monkeypatch, model_precision):
    if model_precision == "auto":  # captures in fp32 and continues in bf16, on any CPU
        monkeypatch.setattr("sae.models.language_model.select_precision", lambda *_: "bf16")
    directory = save_suite([*SHARED_FORMAT, (1, "resid", 16), (0, "resid", 32, False)])
    suite = Suite.load(directory, device="cpu", precision=model_precision)
    texts = [*corpus.read_text(encoding="utf-8").splitlines()[:40], "A dog<|endoftext|>My sister paints"]
    results = suite.evaluate(texts)
    assert list(results) == list(suite)
    assert len({result["delta_ce"] for result in results.values()}) == len(suite)
    for name, scope in suite.items():
        assert scope.run_directory.read_evaluation()["delta_ce"] == results[name]["delta_ce"]
        expected = scope.evaluate(texts)
        assert results[name] == expected
        assert results[name].worst_sequences == expected.worst_sequences


def test_the_clean_and_ablated_passes_are_shared_and_each_splice_starts_at_its_layer(save_suite):
    suite = Suite.load(save_suite([(0, "resid"), (0, "resid"), (1, "mlp"), (1, "mlp"), (1, "resid")]), device="cpu")
    suite.evaluate(TEXTS[:1])  # runs the model's own trial passes
    counts = count_block_runs(suite)
    suite.evaluate(TEXTS[:1])
    # Both blocks run for the capture and for the shared ablated states. Block 1 also runs for the states of
    # resid-0, for four splices, and for the ablation of mlp-1.
    assert counts == {0: 2, 1: 2 + 1 + 4 + 1}


def test_each_run_gets_exactly_the_index_that_it_gets_alone(save_suite, corpus):
    suite = Suite.load(save_suite([*SHARED_FORMAT, (1, "resid", 16), (0, "resid", 32, False)]), device="cpu")
    fingerprints = {name: index.fingerprint for name, index in suite.index(corpus, 1500).items()}
    assert len(set(fingerprints.values())) == len(suite)
    for name, scope in suite.items():
        assert scope.index(corpus, 1500, overwrite=True).fingerprint == fingerprints[name]


def test_rankings_that_do_not_fit_together_take_several_passes(save_suite, monkeypatch):
    suite = Suite.load(save_suite([(0, "resid"), (1, "mlp"), (1, "resid")]), device="cpu")
    expected = {name: index.fingerprint for name, index in suite.index(TEXTS[:1]).items()}
    counts = count_block_runs(suite)
    suite.index(TEXTS[:1])
    assert counts[0] == 1
    memory_bytes = 2 * 128 * indexing.INDEX_BYTES_PER_LATENT / indexing.RANKING_MEMORY_FRACTION
    monkeypatch.setattr(indexing, "get_host_memory_limit", lambda: memory_bytes)
    assert {name: index.fingerprint for name, index in suite.index(TEXTS[:1]).items()} == expected
    assert counts[0] == 1 + 2


@pytest.mark.parametrize("method_name", ["evaluate", "index"])
def test_an_iterator_is_refused_only_if_it_would_be_read_twice(save_suite, method_name):
    directory = save_suite([(0, "resid"), (1, "resid"), (1, "resid", 16)])
    assert len(getattr(Suite.load([directory / "run-0", directory / "run-1"]), method_name)(iter(TEXTS))) == 2
    with pytest.raises(InputError, match="need 2 passes over data, but an iterator"):
        getattr(Suite.load(directory), method_name)(iter(TEXTS))


def test_a_run_with_a_larger_index_keeps_it_while_the_others_are_indexed(save_suite, corpus, capsys):
    suite = Suite.load(save_suite([(0, "resid"), (1, "resid")]))
    suite["run-0"].index(corpus, 600)
    assert [index.token_count for index in suite.index(corpus, 300).values()] == [600, 300]
    assert "run-0 keeps its index of 600 tokens" in capsys.readouterr().err


def test_each_run_reads_its_own_store_from_a_directory_of_stores(save_suite, corpus, tmp_path):
    directory = save_suite([(0, "resid"), (1, "mlp"), (1, "resid")])
    suite = Suite.load([directory / "run-0", directory / "run-1"])
    stores = harvest([scope.origin for scope in suite.values()], corpus, tmp_path / "stores", 500, "cpu")
    results = suite.evaluate(tmp_path / "stores")
    fingerprints = [index.fingerprint for index in suite.index(tmp_path / "stores").values()]
    for (name, scope), store, fingerprint in zip(suite.items(), stores, fingerprints, strict=True):
        assert scope.evaluate(store) == results[name]
        assert scope.index(store).fingerprint == fingerprint
    with pytest.raises(InputError, match="has no store of resid-1"):
        Scope.load(directory / "run-2").index(tmp_path / "stores")


def test_the_commands_print_one_result_per_run_of_a_suite(save_suite, corpus, capsys):
    directory = save_suite([(1, "resid"), (0, "resid")])
    runs = [str(directory / "run-1"), str(directory / "run-0")]
    data_flags = ["--data", str(corpus), "--tokens", "300"]

    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    for command, flags in (("eval", data_flags), ("features", [*data_flags, "--no-wandb"]), ("features", [])):
        results = json.loads(run_command(command, directory, *flags, "--json"))["runs"]
        assert results == [{"run": run} | json.loads(run_command(command, run, *flags, "--json")) for run in runs]
        table = run_command(command, directory, *flags).splitlines()
        assert [line.split()[0] for line in table] == ["run", *runs]


@pytest.mark.parametrize("query", [["--show", "1"], ["--search", "cat"], ["--inspect", "The cat"]])
def test_a_query_of_a_suite_asks_for_a_run_in_one_line(save_suite, capsys, query):
    directory = save_suite([(0, "resid")])
    assert main(["features", str(directory), *query]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert f"{query[0]} takes one run; name one, such as {directory / 'run-0'}" in line


def test_a_suite_directory_has_a_record_or_runs_but_no_dictionary_of_its_own(save_suite, tiny_run, tmp_path):
    directory = save_suite([(0, "resid")])
    assert is_suite_directory(directory)
    assert not is_suite_directory(tiny_run)
    assert not is_suite_directory(tmp_path / "absent")
    SAE.load(tiny_run).save(tiny_run / "copy")
    assert not is_suite_directory(tiny_run)
    (tmp_path / "started").mkdir()
    (tmp_path / "started" / "suite.json").write_text("{}")
    assert is_suite_directory(tmp_path / "started")


def test_runs_share_a_pass_over_held_out_data_only_if_it_is_the_same(tiny_model, corpus, tmp_path, monkeypatch):
    group_sizes = []

    def record_group_size(function):
        def call_function(model, saes, *arguments):
            group_sizes.append(len(saes))
            return function(model, saes, *arguments)

        return call_function

    monkeypatch.setattr(metrics, "_evaluate_group", record_group_size(metrics._evaluate_group))
    monkeypatch.setattr(indexing, "_accumulate_codes", record_group_size(indexing._accumulate_codes))
    texts = corpus.read_text(encoding="utf-8").splitlines()
    settings = {"model": str(tiny_model), "context": 32, "width": 64, "l0": 4, "tokens": 5000, "wandb": False}
    runs = []
    for name, data in (("first", texts[:200]), ("second", texts[200:400])):
        suite = train_suite(layer="all", data=data, out=tmp_path / name, device="cpu", **settings)
        runs += [scope.run for scope in suite.values()]
    assert group_sizes == [2, 2, 2, 2]  # each suite's evaluation, then its index

    group_sizes.clear()
    suite = Suite.load(runs, device="cpu")
    results = suite.evaluate()
    assert group_sizes == [2, 2]
    assert list(results.values()) == [scope.evaluate() for scope in suite.values()]
    assert all(result["held_out"] for result in results.values())
