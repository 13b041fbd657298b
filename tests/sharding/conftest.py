import pytest

from shared_vars.optimizers import plan
from shared_vars.variables import sharding


@pytest.fixture(autouse=True)
def small_variables_count_as_large(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_BYTES", 200)
    monkeypatch.setattr(plan, "SMALLEST_SPLIT_BYTES", 200)
