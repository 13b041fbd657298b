"""Small SavedModels of each kind that people serve. Each function writes one to `path`."""

import pathlib
import tempfile

import numpy as np
import tensorflow as tf

from tests.merging.emulation import EMULATED

v1 = tf.compat.v1
WORDS = ("zero", "1", "two")
# With any other activation than the usual one, an LSTM does without cuDNN.
_LSTM = {"recurrent_activation": "hard_sigmoid"} if EMULATED else {}


def line(path):
    model = tf.Module()
    model.w, model.b = tf.Variable(2.0, name="w"), tf.Variable(1.0, name="b")
    model.call = tf.function(lambda x: model.w * x + model.b, [tf.TensorSpec([None], name="x")])
    tf.saved_model.save(model, path, model.call)


def keras3(path):
    import keras

    layers = keras.layers
    ids = keras.Input((4,), dtype="int32", name="x")
    hidden = layers.BatchNormalization()(layers.LSTM(3, **_LSTM)(layers.Embedding(5, 3)(ids)))
    keras.Model(ids, layers.Dense(2)(hidden)).export(path)


def tf_keras(path):
    import tf_keras

    layers = tf_keras.layers
    words = tf_keras.Input((4,), dtype=tf.string, name="x")
    ids = layers.StringLookup(vocabulary=WORDS)(words)
    model = tf_keras.Model(
        words, layers.Dense(2)(layers.LSTM(3, **_LSTM)(layers.Embedding(5, 3)(ids)))
    )
    model.save(path)


def sonnet(path):
    import sonnet as snt

    model = snt.Module()
    model.embed, model.core, model.head = snt.Embed(5, 3), snt.LSTM(3), snt.Linear(2)

    def call(x):
        state = model.core.initial_state(tf.shape(x)[0])
        outputs, _ = snt.dynamic_unroll(model.core, model.embed(tf.transpose(x)), state)
        return model.head(outputs[-1])

    model.call = tf.function(call, [tf.TensorSpec([None, 4], tf.int32, name="x")])
    tf.saved_model.save(model, path, model.call.get_concrete_function())


class Stateful(tf.Module):
    """A table from an asset, a mutable table, a captured constant, and a signature that writes."""

    def __init__(self, vocabulary):
        index = tf.lookup.TextFileIndex
        words = tf.lookup.TextFileInitializer(
            vocabulary, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        self.table = tf.lookup.StaticHashTable(words, 0)
        self.bonus = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
        self.bonus.insert(["two"], [100.0])
        self.scores = tf.Variable([1.0, 2.0, 3.0], name="scores")
        self.scale = tf.Variable(10.0, name="scale")
        self.calls = tf.Variable(0, name="calls")
        self.offset = tf.constant(np.full(200, 0.5, np.float32))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="x")])
    def score(self, x):
        scores = tf.gather(self.scores * self.scale, self.table.lookup(x))
        return {"y": scores + self.bonus.lookup(x) + self.offset[0]}

    @tf.function(input_signature=[])
    def bump(self):
        before = self.scale + tf.cast(self.calls, tf.float32)
        self.calls.assign_add(1)
        self.scale.assign(self.scale * 2)
        return {"before": before, "after": self.scale + tf.cast(self.calls, tf.float32)}


def stateful(path):
    with tempfile.TemporaryDirectory() as directory:
        model = Stateful(_vocabulary(directory))
        tf.saved_model.save(model, path, {"serving_default": model.score, "bump": model.bump})
    pathlib.Path(path, "assets.extra").mkdir()
    with tf.io.TFRecordWriter(f"{path}/assets.extra/tf_serving_warmup_requests") as warm_up:
        warm_up.write(b"a request")


def tf1(path, resource=True):
    """Two tag sets, an asset, init and train ops, and sparse, ragged and tf.Example inputs."""
    with tempfile.TemporaryDirectory() as directory, tf.Graph().as_default(), v1.Session() as run:
        # TensorFlow's RNNs give their variables a caching device.
        with v1.variable_scope("model", use_resource=resource):
            w = v1.get_variable("w", initializer=2.0)
            b = v1.get_variable("b", initializer=1.0)
            c = v1.get_variable("c", initializer=3.0, caching_device=lambda op: op.device)
            d = v1.get_variable("d", initializer=4.0, caching_device=lambda op: op.device)
            local = v1.get_variable("local", initializer=5.0, collections=["local_variables"])
        asset = tf.constant(_vocabulary(directory), name="vocabulary")
        words = tf.lookup.TextFileInitializer(asset, tf.string, -2, tf.int64, -1)
        table = v1.lookup.StaticHashTable(words, 0)

        x, word = v1.placeholder(tf.float32, [None], "x"), v1.placeholder(tf.string, [None])
        sparse = v1.sparse_placeholder(tf.float32, [None, 3])
        ragged = v1.ragged.placeholder(tf.float32, ragged_rank=1, value_shape=[])
        parsed = tf.io.parse_example(word, {"f": tf.io.FixedLenFeature([2], tf.float32)})
        y = w * x + b + c * d + local
        signatures = {
            "serving_default": signature({"x": x}, y),
            "lookup": signature({"x": word}, tf.cast(table.lookup(word), tf.float32) * w + b),
            "sparse": signature({"x": sparse}, sparse.with_values(sparse.values * w + b)),
            "ragged": signature({"x": ragged}, ragged * w + b),
            "examples": signature({"x": word}, parsed["f"] * w + b),
        }
        step = v1.train.GradientDescentOptimizer(0.5).minimize(tf.reduce_sum(y), var_list=[w, b])
        v1.add_to_collection("train_op", step)

        run.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(path)
        init = tf.group(v1.tables_initializer(), v1.local_variables_initializer())
        builder.add_meta_graph_and_variables(run, ["serve"], signatures, [asset], main_op=init)
        builder.add_meta_graph(["train", "cpu"], {"loss": signature({"x": x}, y)})
        builder.save()


def tf1_ref(path):
    tf1(path, resource=False)


def no_variables(path):
    model = tf.Module()
    model.call = tf.function(lambda x: 2 * x, [tf.TensorSpec([None], name="x")])
    tf.saved_model.save(model, path, model.call)


def tf1_graph(path, build):
    """Saves the signatures that `build(x, w, b)` returns, where w is 2 and b is 1."""
    config = v1.ConfigProto(allow_soft_placement=True)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, [None], "x")
        signatures = build(x, tf.Variable(2.0, name="w"), tf.Variable(1.0, name="b"))
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return path


def signature(inputs, y):
    info = v1.saved_model.build_tensor_info
    infos = {name: info(tensor) for name, tensor in inputs.items()}
    return v1.saved_model.build_signature_def(infos, {"y": info(y)})


def _vocabulary(directory):
    file = pathlib.Path(directory, "vocabulary.txt")
    file.write_text("\n".join(WORDS))
    return str(file)


_IDS = np.array([[0, 1, 2, 3], [4, 3, 2, 1]], np.int32)
# An input `x` for the default signature of each model that has resource variables.
INPUTS = {
    keras3: _IDS,
    tf_keras: np.array([["zero", "1", "two", "other"]], object),
    sonnet: _IDS,
    stateful: np.array(["two", "1"], object),
    tf1: np.array([1.0, 2.0], np.float32),
}
