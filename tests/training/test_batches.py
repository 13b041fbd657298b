"""Batches that are more than tensors with equally many rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support import mirrored
from tests.training.twins import CLOSE, no_warnings, rows

pytestmark = no_warnings
SPECS = (
    {
        "nodes": tf.TensorSpec([None, 3]),
        "owner": tf.TensorSpec([None], tf.int32),
        "source": tf.TensorSpec([None], tf.int32),
    },
    tf.TensorSpec([None, 1]),
)


def joined_graphs(*sizes):
    """Chains of so many nodes, as one graph, and a label for each."""
    owner = np.repeat(np.arange(len(sizes), dtype="int32"), sizes)
    source = np.flatnonzero(owner[1:] == owner[:-1]).astype("int32")
    return {"nodes": rows(len(owner), 3), "owner": owner, "source": source}, rows(len(sizes), 1)


def graph_net(library):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(1, kernel_initializer="ones")

        def call(self, graph):
            nodes, source = graph["nodes"], graph["source"]
            sent = tf.gather(nodes, source)
            nodes += tf.math.unsorted_segment_sum(sent, source + 1, tf.shape(nodes)[0])
            pooled = tf.math.segment_mean(nodes, graph["owner"])
            return self.dense(tf.ensure_shape(pooled, [None, 3]))

    model = Net()
    model.compile(library.optimizers.SGD(0.05), "mse")
    return model


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_tensors_that_differ_in_length(library):
    batches = [joined_graphs(*x) for x in [(2, 3, 4, 2, 2), (2,), (1, 1, 1), (5, 2), (3, 3, 3)]]
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=SPECS)
    data = data.apply(tf.data.experimental.assert_cardinality(len(batches)))

    def results(strategy):
        with strategy.scope():
            model = graph_net(library)
        loss = model.fit(data, shuffle=False, verbose=0).history["loss"]
        return [loss, model.predict(data, verbose=0), *model.get_weights()]

    for ours, alone in zip(results(mirrored(3)), results(tf.distribute.get_strategy())):
        np.testing.assert_allclose(ours, alone, **CLOSE)


def test_graphs_that_each_replica_has_joined_for_itself_are_refused():
    """Their indices count from each replica's first node, so joining the shares would be wrong."""
    strategy = mirrored(2)
    shares = tf.data.Dataset.from_tensors(joined_graphs(2, 3)).repeat(2)
    data = strategy.distribute_datasets_from_function(lambda _: shares)
    with strategy.scope():
        model = graph_net(keras)
    with pytest.raises(ValueError, match="step_written_for"):
        model.fit(data, shuffle=False, verbose=0)
    with pytest.raises(ValueError, match=r"strategy\.run"):
        strategy.partition(lambda x, y: model(x))(*next(iter(data)))


class Masked(tf.experimental.BatchableExtensionType):
    values: tf.Tensor
    mask: tf.Tensor
    scale: float

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)

    class Spec:
        shape = property(lambda self: self.values.shape)
        dtype = property(lambda self: self.values.dtype)


def masked_batches():
    x = rows(8, 4)
    return tf.data.Dataset.from_tensor_slices((Masked(x, x > 0, 2.0), rows(8, 1))).batch(6)


def unmasked(x):
    kept = tf.where(x.mask, x.values, 0.0) * x.scale
    return kept - tf.reduce_mean(kept, 0)


def test_an_extension_type_in_fit():
    class Model(keras.Sequential):
        def train_step(self, data):
            return super().train_step((unmasked(data[0]), data[1]))

    def weights(strategy):
        with strategy.scope():
            model = Model([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
            model.compile("sgd", "mse")
        model.fit(masked_batches(), shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(weights(mirrored(3)), weights(tf.distribute.get_strategy()), **CLOSE)


def test_an_extension_type_keeps_its_rows_on_their_replicas():
    strategy = mirrored(3)
    step = strategy.partition(lambda x, y: tf.reduce_sum(unmasked(x) * y))
    data = masked_batches()
    for shares, (x, y) in zip(strategy.experimental_distribute_dataset(data), data):
        np.testing.assert_allclose(step(*shares), tf.reduce_sum(unmasked(x) * y), **CLOSE)
    kinds = {x.kind for run in strategy.tracing_report().runs for x in run.exchanges}
    assert kinds == {"sum"}
