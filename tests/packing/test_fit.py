"""Packed optimizers in `compile` and `fit`."""

import functools

import keras
import pytest

from shared_vars import packed
from tests.packing import training
from tests.packing.training import ONE_BUCKET, X, Y, assert_close, buckets, state
from tests.support import needs_xla


def fit(wrap, on, make_optimizer, callbacks=(), model=training.make_model, **options):
    with training.strategy(on).scope():
        model = model()
        model.compile(wrap(make_optimizer()), "mse", **{"jit_compile": False, **options})
    model.fit(X, Y, batch_size=4, epochs=3, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def test_callbacks_that_set_the_learning_rate():
    def run(wrap):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=100),
        ]
        return fit(wrap, 2, lambda: keras.optimizers.Adam(0.1), callbacks)

    ours = run(packed)
    assert_close(state(ours), state(run(training.plain)))
    assert ours.optimizer.learning_rate.numpy() == pytest.approx(0.1 * 0.8**3 * 0.5**2)
    assert buckets(ours.optimizer) == ONE_BUCKET


@pytest.mark.parametrize("on", [None, "stock", 2])
def test_ema_is_swapped_in_and_finalized(on):
    def run(wrap):
        make = functools.partial(keras.optimizers.SGD, 0.1, 0.5, use_ema=True, ema_momentum=0.5)
        return fit(wrap, on, make, [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])

    ours = run(packed)
    assert_close(state(ours), state(run(training.plain)))
    assert buckets(ours.optimizer) == ONE_BUCKET


def test_compile_adds_loss_scaling_around_a_packed_optimizer():
    def model():
        result = training.make_model("mixed_float16")
        result.dtype_policy = "mixed_float16"
        return result

    ours, theirs = (
        fit(w, None, keras.optimizers.Adam, model=model) for w in (packed, training.plain)
    )
    assert_close(state(ours), state(theirs), 2e-3)
    assert buckets(ours.optimizer.inner_optimizer) == ONE_BUCKET


@needs_xla
def test_xla_with_several_steps_to_a_call():
    ours, theirs = (
        fit(wrap, None, keras.optimizers.RMSprop, jit_compile=True, steps_per_execution=2)
        for wrap in (packed, training.plain)
    )
    assert_close(state(ours), state(theirs))
    assert buckets(ours.optimizer) == ONE_BUCKET


def test_model_variables_keep_their_identity():
    model = training.make_model()
    before = [(id(v), id(v.value), v.path, v.shape) for v in model.weights]
    fit(packed, None, keras.optimizers.Adam, model=lambda: model)
    assert [(id(v), id(v.value), v.path, v.shape) for v in model.weights] == before
    assert buckets(model.optimizer) == ONE_BUCKET
