import sys
from unittest.mock import MagicMock

import pytest


class MockTable(dict):
    bind_to_run = MagicMock()

    def __init__(self, columns, data):
        super().__init__(zip(columns, zip(*data, strict=True), strict=True))


@pytest.fixture
def online_tables(monkeypatch):
    """Replace wandb by a mock that is logged in. The result fills with each logged table, as a dict of columns."""
    wandb = MagicMock(run=None)
    wandb.setup().settings.mode = "online"
    wandb.Table = MockTable
    tables = {}
    wandb.init().log = lambda row: tables.update({name: item for name, item in row.items() if isinstance(item, dict)})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return tables
