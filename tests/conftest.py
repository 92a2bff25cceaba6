import copy

import pytest

from globaltensor._ops import dispatch, registry


@pytest.fixture
def own_registry(monkeypatch):
    """Rules that the test adds end with it."""
    monkeypatch.setattr(registry, "_declared", copy.copy(registry._declared))
    monkeypatch.setattr(dispatch, "_cache", {})
    yield
    registry.entry_of.cache_clear()
