"""Work on single rows stays on its replica, as Keras, tf_keras and Sonnet write it."""

import collections

import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras
from keras import ops

from tests import support
from tests.partition import comparing

BATCH = comparing.numbers(5, 4, 4)
KERNELS = ["CudnnRNN", "CudnnRNNBackprop"]


def with_gradients(fn, weights=()):
    @tf.autograph.experimental.do_not_convert
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
            loss = tf.reduce_sum(tf.sin(y))
        return {"result": y, "gradients": tape.gradient(loss, [x, *weights])}

    return step


def check(strategy, step, open_rows, reference=None):
    """Compares with one device, and returns the partitioned function's trace."""
    partitioned = comparing.partitioned(strategy, step, open_rows)
    shares = comparing.shares(strategy, BATCH, (3, 0, 2))
    expected = comparing.on_one_device(reference or step, BATCH, open_rows)(BATCH)
    comparing.assert_agree(partitioned(shares), expected)
    assert comparing.gathers(strategy) == []
    return partitioned.concrete_function(shares)


def ctc(x):
    lengths = tf.fill(tf.shape(x)[:1], 2)
    return ops.ctc_loss(tf.cast(x[:, 0, :2] > 0, tf.int32) + 1, x, lengths, lengths * 2)


ROW_BY_ROW = {
    "ctc": ctc,
    "stft": lambda x: tf.abs(tf.signal.stft(x, 2, 1)),
    "median": lambda x: ops.median(x + tf.range(4.0) / 64, -1),
    "take_along_axis": lambda x: ops.take_along_axis(x, tf.cast(x > 0, tf.int32), -1),
    "scan": lambda x: ops.associative_scan(ops.add, x, axis=1),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_nothing_is_exchanged(name):
    if name == "scan" and support.OLDEST_KERAS:
        pytest.skip("Keras 3.10 cannot trace it for an open number of rows on one device either.")
    strategy = support.mirrored(3)
    check(strategy, with_gradients(ROW_BY_ROW[name]), True)
    assert not comparing.exchanges(strategy)


def test_sonnets_batch_normalization():
    strategy, alone = support.mirrored(3), snt.BatchNorm(True, True)
    with strategy.scope():
        mirrored = snt.BatchNorm(True, True)
    steps = [with_gradients(lambda x, f=f: f(x[:, None], True)) for f in (mirrored, alone)]
    check(strategy, steps[0], False, steps[1])


def recurrent(strategy, kind, masks):
    """A step with an exchange between the layer and its gradient."""
    with strategy.scope():
        initializer = tf_keras.initializers.RandomNormal(stddev=0.5, seed=1)
        layer = getattr(tf_keras.layers, kind)(
            3, kernel_initializer=initializer, recurrent_initializer=initializer
        )
        layer.build(BATCH.shape)

    def centred(x):
        lengths = 2 + tf.cast(x[:, 0, 0] > 0, tf.int32)
        y = layer(x, mask=tf.sequence_mask(lengths, 4) if masks else None)
        return y - tf.reduce_mean(y * y, 0)

    return with_gradients(centred, layer.weights)


def cudnn_kernels(graph, nodes):
    """Those among some nodes of a GraphDef, and in all that they call."""
    names = {a.func.name for x in nodes for a in x.attr.values()}
    called = (x.node_def for x in graph.library.function if x.signature.name in names)
    own = {x.op.removesuffix("V3") for x in nodes if "Cudnn" in x.op}
    return own.union(*(cudnn_kernels(graph, x) for x in called))


def interfaces(graph):
    """For each, in order, the cuDNN kernels in its implementation for each device."""
    found = collections.defaultdict(dict)
    for x in (x for x in graph.library.function if "api_implements" in x.attr):
        device = x.attr["api_preferred_device"].s.decode()
        found[x.attr["api_implements"].s][device] = cudnn_kernels(graph, x.node_def)
    return sorted(found.values(), key=lambda x: sorted(x["GPU"]))


@pytest.mark.skipif(support.EMULATED, reason="An emulated GPU has no cuDNN.")
@pytest.mark.parametrize(
    ("kind", "masks", "open_rows"),
    [("LSTM", False, False), ("GRU", False, True), ("GRU", True, False)],
)
def test_tf_keras_recurrent_layers_keep_both_implementations(kind, masks, open_rows):
    strategy = support.mirrored(3)
    steps = [recurrent(x, kind, masks) for x in (strategy, tf.distribute.get_strategy())]
    graph = check(strategy, steps[0], open_rows, steps[1]).graph.as_graph_def()
    assert interfaces(graph) == [{"CPU": set(), "GPU": {x}} for x in KERNELS if not masks]


@pytest.mark.gpu_subset
@pytest.mark.skipif(support.DEVICE_TYPE != "GPU", reason="It needs GPUs.")
@pytest.mark.parametrize(("kind", "masks"), [("LSTM", False), ("GRU", True)])
def test_gpus_give_cudnn_their_own_rows(kind, masks):
    strategy = support.mirrored(2)
    step = comparing.partitioned(strategy, recurrent(strategy, kind, masks))
    graph = step.concrete_function(comparing.shares(strategy, BATCH, (3, 2))).graph.as_graph_def()
    assert cudnn_kernels(graph, graph.node) == set(KERNELS)
    assert comparing.gathers(strategy) == []
