"""`jit_compile="auto"` means what it does with no strategy. Keras takes XLA if it sees a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import EMULATED, mirrored, needs_xla
from tests.training.twins import CLOSE, assert_fit_alike, compiled, dense, rows

X, Y = rows(8, 4), rows(8, 1, seed=1)


@pytest.fixture(autouse=True)
def a_gpu_in_sight(monkeypatch):
    if EMULATED:  # conftest.py has turned the choice off.
        monkeypatch.delattr(keras.Model, "_resolve_auto_jit_compile")
    elif not tf.config.list_physical_devices("GPU"):
        listed = tf.config.list_physical_devices
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        monkeypatch.setattr(
            tf.config, "list_physical_devices", lambda *kind: listed(*kind) + [gpu] * (not kind)
        )


class RefusesXla(keras.layers.Identity):
    def __init__(self):
        super().__init__()
        self.supports_jit = False


@pytest.mark.quick
@pytest.mark.gpu_subset
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_choice_is_one_devices(replicas):
    strategy = mirrored(replicas)
    with strategy.scope():
        model, later, uncompiled = compiled(dense()), dense(), dense()
        assert not compiled(dense(), jit_compile=False).jit_compile
        assert not compiled(dense(RefusesXla())).jit_compile
    assert compiled(dense()).jit_compile
    assert model.jit_compile and compiled(later).jit_compile and uncompiled.jit_compile
    assert model.get_compile_config()["jit_compile"]
    assert model.distribute_strategy is strategy


@pytest.mark.parametrize("option", [{"like_one_device": False}, {"step_written_for": "replicas"}])
def test_a_step_that_each_replica_runs_is_not_compiled(option):
    with mirrored(**option).scope():
        assert not compiled(dense()).jit_compile
        model = compiled(dense(), jit_compile=True)
    with pytest.warns(UserWarning, match="without XLA"):
        model.fit(X, Y, verbose=0)


@needs_xla
@pytest.mark.parametrize("replicas", [1, 3])
def test_the_default_compiles_and_draws_one_devices_numbers(replicas):
    strategy = mirrored(replicas)
    alone, many = assert_fit_alike(
        lambda: compiled(dense(keras.layers.Dropout(0.5, seed=1))), X, Y, strategy=strategy
    )
    np.testing.assert_allclose(many.predict(X, verbose=0), alone.predict(X, verbose=0), **CLOSE)
    assert all(run.compiled for run in strategy.tracing_report().runs)
