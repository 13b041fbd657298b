import pytest

from shared_vars import optimized_once


@pytest.fixture(params=["inlined", "apart"])
def either_size(request, monkeypatch):
    """Treats small steps as they are treated, and then as large ones are."""
    if request.param == "apart":
        monkeypatch.setattr(optimized_once, "FEWEST_OPS", 0)


@pytest.fixture
def as_large(monkeypatch):
    monkeypatch.setattr(optimized_once, "FEWEST_OPS", 0)
