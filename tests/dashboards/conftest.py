import json
import sys
from unittest.mock import MagicMock

import pytest

from sae import Scope
from sae.dashboards import page


@pytest.fixture
def wandb(monkeypatch):
    """A mock of the wandb module, without an API key."""
    module = MagicMock(run=None)
    module.setup().settings.mode = "online"
    module.login.return_value = False
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


@pytest.fixture
def markup_texts():
    return ["</script><i id=injected>", "<img src=x onerror=f()>", "\"'&amp;{{7}}<!--\x1b\x00", "=1+1 猫🙂"]


@pytest.fixture
def indexed_scope(tiny_run, corpus, markup_texts, monkeypatch):
    """An indexed run with HTML in its name and its text, and a training log cut in mid-line. Latent 7 is dead."""
    monkeypatch.setattr(page, "FEATURES_PER_SHARD", 48)
    scope = Scope.load(tiny_run.rename(tiny_run.with_name("<i id=injected> é")))
    scope.sae.b_enc[7] = -1000
    scope.sae.save(scope.run)
    scope.index(markup_texts + corpus.read_text(encoding="utf-8").splitlines()[:12])
    evaluation = {"version": 2, "dictionary": scope.features.dictionary_fingerprint, "held_out": True}
    (scope.run / "eval.json").write_text(json.dumps(evaluation | {"l0": 12.5, "ce_recovered": None, "tokens": 900}))
    lines = [json.dumps({"tokens": step, "l0": 20 - step / 100, "l0_target": 12, "loss": None}) for step in range(800)]
    (scope.run / "metrics.jsonl").write_text("\n".join(lines) + '\n{"tok')
    return scope
