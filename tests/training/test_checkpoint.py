import json
from pathlib import Path

import pytest
import torch

from sae import InputError, TrainConfig
from sae.files import read_json, read_tensors
from sae.training.checkpoint import METADATA_KEY, deserialize_checkpoint, serialize_checkpoint
from sae.training.trainer import Trainer

RUN = Path(__file__).parents[1] / "fixtures" / "stopped-run-v1" / "run"
CHECKPOINT_PATH = RUN / "checkpoint.safetensors"


@pytest.fixture
def plan():
    settings = read_json(RUN / "train.json")["settings"]
    config = TrainConfig(device="cpu", **{name: settings[name] for name in ("l0", "width", "tokens", "batch_size")})
    return config.create_plan(read_json(RUN / "cfg.json")["d_in"])


def test_a_version_1_checkpoint_is_migrated_and_then_passes_through_a_trainer_unchanged(plan):
    tensors, metadata = read_tensors(CHECKPOINT_PATH)
    checkpoint, log_byte_count = deserialize_checkpoint(tensors, metadata, plan, CHECKPOINT_PATH)
    trainer = Trainer.from_checkpoint(plan, checkpoint)
    migrated, migrated_metadata = serialize_checkpoint(trainer.create_checkpoint(), log_byte_count)
    for name, tensor in tensors.items():
        if name in ("encoder.square", "decoder.square"):
            column_factors = getattr(trainer.state, name.removesuffix(".square")).column_factors.cpu()
            # The factored form keeps each weight's second moment, on average over its row.
            ratios = tensor / (migrated[name][:, None] / column_factors.square())
            torch.testing.assert_close(ratios.mean(1), torch.ones(len(tensor)))
        else:
            assert torch.equal(migrated[name], tensor.to(migrated[name].dtype)), name

    checkpoint, _ = deserialize_checkpoint(migrated, migrated_metadata, plan, CHECKPOINT_PATH)
    assert checkpoint.recipe_version == 1
    actual = serialize_checkpoint(Trainer.from_checkpoint(plan, checkpoint).create_checkpoint(), log_byte_count)
    torch.testing.assert_close(actual[0], migrated, atol=0, rtol=0)
    assert actual[1] == migrated_metadata


def update_header(metadata, **values):
    return {METADATA_KEY: json.dumps(json.loads(metadata[METADATA_KEY]) | values)}


def test_a_version_2_checkpoint_is_migrated_and_keeps_its_recipe(plan):
    tensors, metadata = read_tensors(CHECKPOINT_PATH)  # version 2 has the tensors of version 1
    expected, _ = deserialize_checkpoint(tensors, metadata, plan, CHECKPOINT_PATH)
    actual, _ = deserialize_checkpoint(tensors, update_header(metadata, version=2), plan, CHECKPOINT_PATH)
    assert actual.recipe_version == 2
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)


@pytest.mark.parametrize("key", ["version", "recipe"])
def test_a_later_version_is_refused(plan, key):
    checkpoint, _ = deserialize_checkpoint(*read_tensors(CHECKPOINT_PATH), plan, CHECKPOINT_PATH)
    tensors, metadata = serialize_checkpoint(checkpoint, 0)
    with pytest.raises(InputError, match="has format version 99"):
        deserialize_checkpoint(tensors, update_header(metadata, **{key: 99}), plan, CHECKPOINT_PATH)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda tensors: tensors.update(b_dec=torch.zeros(3)), r"b_dec: expected shape \(\d+,\), got \(3,\)"),
        (lambda tensors: tensors.pop("control"), r"control: expected shape \(2,\), got None"),
        (lambda tensors: tensors.update(control=torch.full([2], torch.nan)), "control holds NaN"),
        (lambda tensors: tensors.pop("scaling.mean"), "scaling.mean"),
        (lambda tensors: tensors.pop("encoder.square"), r"encoder.square: expected shape \(\d+, \d+\), got None"),
        (lambda tensors: tensors["decoder.square"][0].fill_(torch.nan), "decoder.square holds NaN"),
    ],
)
def test_a_damaged_tensor_is_named(plan, corrupt, message):
    tensors, metadata = read_tensors(CHECKPOINT_PATH)
    corrupt(tensors)
    with pytest.raises(InputError, match=f"is damaged: .*{message}"):
        deserialize_checkpoint(tensors, metadata, plan, CHECKPOINT_PATH)
