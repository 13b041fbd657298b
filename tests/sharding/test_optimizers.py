"""Variables that are updated in shards take one device's steps, whatever the rule."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shared_vars
from shared_vars._tf import distribute
from shared_vars.optimizers import reasons
from tests.packing.test_every_optimizer import CLASSES, WRAPPERS
from tests.sharding.twins import ONE_DEVICE, assert_close, sharded
from tests.support import mirrored


class Unknown(optimizers.Lamb):
    """It takes the ordinary path, and looks at whole variables."""


SETTINGS = {
    "clipnorm": lambda: optimizers.SGD(0.1, clipnorm=0.5),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.5),
    "everything": lambda: optimizers.LossScaleOptimizer(
        optimizers.AdamW(
            0.1,
            clipnorm=0.5,
            gradient_accumulation_steps=2,
            use_ema=True,
            ema_momentum=0.5,
            ema_overwrite_frequency=2,
        ),
        2.0,
    ),
    "subclass": lambda: Unknown(0.1),
}
ROWS = np.array([[0, 28, 0, 8], [9, 8, 0, 1]])  # Some are repeated, and a shard may get none.


def trained(make, strategy, wrap=lambda step: step):
    """The state after two steps. The first two replicas each bring half of the gradients."""
    random = np.random.default_rng(0)
    draw = lambda *shape: random.normal(size=shape).astype("f")  # noqa: E731
    with strategy.scope():
        weights = [keras.Variable(draw(*shape)) for shape in [(29, 2), (4, 17), (3,)]]
        weights[1].constraint = keras.constraints.MaxNorm(2, axis=1)
        optimizer = make()
        optimizer.build(weights)
    rows, kernel, bias = draw(2, 4, 2), draw(2, 4, 17), draw(2, 3)

    def step():
        context = tf.distribute.get_replica_context()
        own = slice(None)
        if context.num_replicas_in_sync > 1:
            own = slice(context.replica_id_in_sync_group, context.replica_id_in_sync_group + 1)
        values, ids = tf.reshape(tf.constant(rows)[own], [-1, 2]), tf.constant(ROWS)[own]
        sparse = tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant([29, 2], tf.int64))
        dense = [tf.reduce_sum(tf.constant(x)[own], 0) for x in (kernel, bias)]
        optimizer.apply([sparse, *dense], weights)

    run = wrap(lambda: strategy.run(step))
    run(), run()
    return [x.numpy() for x in (*weights, *optimizer.variables)], optimizer


@pytest.mark.parametrize("name", [*CLASSES, *SETTINGS])
def test_sharded_variables(name):
    make = SETTINGS.get(name) or (lambda: WRAPPERS.get(name, lambda cls: cls(0.1))(CLASSES[name]))
    state, optimizer = trained(make, sharded())
    assert len(shared_vars.packing_report(optimizer).sharded) == 2
    assert_close(state, trained(make, ONE_DEVICE)[0])


@pytest.mark.parametrize(("name", "nested"), [("clipnorm", True), ("everything", False)])
def test_very_large_mirrored_variables(name, nested, monkeypatch):
    monkeypatch.setattr(reasons, "share_memory", lambda devices: False)
    monkeypatch.setattr(distribute, "may_merge_call", lambda extended: not nested)
    make = lambda: shared_vars.packed(SETTINGS[name](), max_variable_bytes=100)  # noqa: E731
    state, optimizer = trained(make, mirrored(3), tf.function)
    report = shared_vars.packing_report(optimizer)
    assert sorted(x.updated_bytes for x in report.devices.values()) == [164, 176, 176]
    assert_close(state, trained(SETTINGS[name], ONE_DEVICE)[0])
    assert shared_vars.check_replicas(getattr(optimizer, "inner_optimizer", optimizer))
