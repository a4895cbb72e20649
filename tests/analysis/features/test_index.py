import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from sae import SAE, InputError
from sae.analysis.features.feature import FeatureList
from sae.analysis.features.index import LATENT_ARRAY_NAMES, FeatureIndex

VERSION_1_RUN = Path(__file__).parents[2] / "fixtures" / "features-v1"


def test_editing_the_metadata_keeps_the_index_valid(scope, corpus):
    scope.index(corpus, 500)
    scope.sae.metadata["note"] = "does not affect the codes"
    scope.sae.save(scope.run)
    assert FeatureIndex.open(scope.run).token_count == 500


def test_changed_stored_weights_invalidate_the_index(scope, corpus):
    scope.index(corpus, 500)
    changed_sae = SAE.load(scope.run).requires_grad_(False)
    changed_sae.decoder[77, 5] += 1e-3
    changed_sae.save(scope.run)
    with pytest.raises(InputError, match="another dictionary"):
        FeatureIndex.open(scope.run)
    with pytest.raises(InputError, match="no longer the one"):
        scope.index(corpus, 500)


def test_a_changed_encoder_setting_invalidates_the_index(scope, corpus):
    scope.index(corpus, 500)
    config_path = scope.run / "cfg.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"apply_b_dec_to_input": True}))
    with pytest.raises(InputError, match="another dictionary"):
        FeatureIndex.open(scope.run)


def test_weights_edited_in_memory_invalidate_the_index(scope, corpus):
    scope.index(corpus, 500)
    scope.sae.decoder[77, 5] += 0.1
    for query in (scope.search, scope.inspect):
        with pytest.raises(InputError, match="another dictionary"):
            query("cat")


def test_a_missing_index_or_run_is_an_input_error(tiny_run):
    with pytest.raises(InputError, match="has no feature index"):
        FeatureIndex.open(tiny_run)
    with pytest.raises(InputError, match="has no sae_weights"):
        FeatureIndex.open(tiny_run / "missing")


def test_an_id_is_any_integer_type_within_the_width(scope, corpus):
    index = scope.index(corpus, 200)
    assert index[np.int64(5)] == index[torch.tensor(5)] == index[5] != index[6]
    for invalid_id in (-1, 128, 1.0, "3"):
        with pytest.raises(InputError, match="0 to 127"):
            index[invalid_id]


def test_a_damaged_or_newer_index_is_an_input_error(scope, corpus):
    path = scope.index(corpus, 200).path
    valid_bytes = path.read_bytes()
    newer_bytes = valid_bytes.replace(b'version\\": 2', b'version\\": 9')
    for content, message in ((valid_bytes[:-9], "damaged"), (b"", "damaged"), (newer_bytes, "version 9")):
        path.unlink()  # the open index maps the old file
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            FeatureIndex.open(scope.run)


def test_an_index_of_format_version_1_opens():
    index = FeatureIndex.open(VERSION_1_RUN).require_dictionary(SAE.load(VERSION_1_RUN))
    expected = json.loads((VERSION_1_RUN / "feature-1.json").read_text(encoding="utf-8"))
    assert expected["top_examples"]
    assert json.loads(json.dumps(index[1].to_dict())) == expected | {"is_outlier": False, "is_positional": False}
    assert all(len(index.read_array(name)) == 2 for name in LATENT_ARRAY_NAMES)
    assert index.read_token_frequencies(list(range(400))).sum() == pytest.approx(1)


def test_an_index_of_format_version_1_rejects_other_weights():
    sae = SAE.load(VERSION_1_RUN).requires_grad_(False)
    sae.b_enc += 0.1
    with pytest.raises(InputError, match="another dictionary"):
        FeatureIndex.open(VERSION_1_RUN).require_dictionary(sae)


def test_truncated_weights_are_not_reported_as_a_stale_index(scope, corpus):
    scope.index(corpus, 200)
    weights_path = scope.run / "sae_weights.safetensors"
    truncated_bytes = weights_path.read_bytes()[:-9]
    weights_path.unlink()
    weights_path.write_bytes(truncated_bytes)
    with pytest.raises(InputError, match=r"sae_weights\.safetensors is damaged"):
        FeatureIndex.open(scope.run)


def test_an_index_and_its_features_pickle_and_survive_a_directory_change(scope, corpus, monkeypatch):
    scope.index(corpus, 500)
    monkeypatch.chdir(scope.run.parent)
    index = FeatureIndex.open(scope.run.name)
    pickled = pickle.dumps((index, index[3], FeatureList([index[5], index[6]]), scope.inspect("cat")))
    monkeypatch.chdir(scope.run)
    copied_index, feature, features, inspection = pickle.loads(pickled)
    assert copied_index[9].to_dict() == index[9].to_dict()
    assert feature.to_dict() == index[3].to_dict()
    assert str(features) == str(FeatureList([index[5], index[6]]))
    assert str(inspection) == str(scope.inspect("cat"))


def test_an_unpickled_feature_never_reads_a_rebuilt_index(scope, corpus):
    pickled = pickle.dumps(scope.index(corpus, 500)[3])
    scope.index(corpus, 900)
    with pytest.raises(InputError, match="rebuilt after this index was pickled"):
        pickle.loads(pickled).to_dict()
