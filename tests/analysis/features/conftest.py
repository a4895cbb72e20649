import pytest

from sae import Scope


@pytest.fixture
def scope(tiny_run):
    return Scope.load(tiny_run, device="cpu")
