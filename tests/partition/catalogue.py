"""Small compiled models with their data. Each is trained on one device and on many."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.support import EMULATED, OLDEST_KERAS

ROWS, BATCH = 19, 8  # The last batch has 3 rows, so one of four replicas gets none.
_CUDNN = False if EMULATED else "auto"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype("float32")


def integers(below, *shape, seed=0):
    return np.random.default_rng(seed).integers(below, size=(ROWS, *shape)).astype("int32")


@dataclasses.dataclass
class Entry:
    build: Any
    data: tuple
    gathers: bool = False  # Whether its rows relate in a way that needs a gather.
    predicts: bool = True
    tolerance: float = 1e-4


def _compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.05, 0.9), loss, **options)
    return model


def _classifier(model, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.AdamW(0.01, epsilon=1e-2, global_clipnorm=1.0)
    return _compiled(model, loss, optimizer, metrics=["accuracy"], **options)


def convolutional(**options):
    x = images = keras.Input((8, 8, 2))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    y = layers.BatchNormalization()(
        layers.DepthwiseConv2D(3, padding="same")(layers.MaxPool2D()(x))
    )
    x = layers.Concatenate()([x, layers.UpSampling2D()(layers.SpatialDropout2D(0.2)(y))])
    logits = layers.Dense(3)(layers.GlobalAveragePooling2D()(x))
    return _classifier(keras.Model(images, logits), **options)


def language_model(causal, **options):
    tokens = keras.Input((5,), dtype="int32")
    positions = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(9, 8, mask_zero=not causal)(tokens) + layers.Embedding(5, 8)(positions)
    attended = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=causal)
    x = layers.LayerNormalization()(x + attended)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(8, "gelu")(x)))
    return _classifier(keras.Model(tokens, layers.Dense(9)(x)), **options)


def recurrent(**options):
    stack = [
        keras.Input((5,), dtype="int32"),
        layers.Embedding(9, 4, mask_zero=True),
        layers.LSTM(4, return_sequences=True, recurrent_dropout=0.2, use_cudnn=False),
        layers.GRU(3, use_cudnn=_CUDNN),
        layers.Dense(1, "sigmoid"),
    ]
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
    return _compiled(keras.Sequential(stack), "binary_crossentropy", metrics=metrics, **options)


def half_precision(**options):
    half = {"dtype": "mixed_float16"}
    stack = [keras.Input((4,)), layers.Dense(6, "tanh", **half), layers.Dense(1, **half)]
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 256.0)
    return _compiled(keras.Sequential(stack), optimizer=optimizer, **options)


def _perceptron(*widths):
    hidden = [layers.Dense(width, "tanh") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, layers.Dense(widths[-1])])


def _descend(optimizer, loss_of, weights):
    with tf.GradientTape() as tape:
        loss = loss_of()
    optimizer.apply(tape.gradient(loss, weights), weights)
    return loss


class Adversarial(keras.Model):
    """It has two optimizers, a gradient penalty and no `call`, and reads updated weights."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = _perceptron(2, 5, 4), _perceptron(4, 5, 1)
        self.optimizers = [keras.optimizers.Adam(0.01, epsilon=1e-2) for _ in range(2)]
        self.seeds = keras.random.SeedGenerator(3)

    def train_step(self, real):
        def fake():
            return self.generator(keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds))

        def critic_loss():
            with tf.GradientTape() as tape:
                tape.watch(real)
                scores = self.critic(real)
            penalty = (tf.norm(tape.gradient(scores, real), axis=1) - 1) ** 2
            return tf.reduce_mean(self.critic(fake()) - scores) + tf.reduce_mean(penalty)

        critic = _descend(self.optimizers[0], critic_loss, self.critic.trainable_weights)
        generator = _descend(
            self.optimizers[1],
            lambda: -tf.reduce_mean(self.critic(fake())),
            self.generator.trainable_weights,
        )
        return {"critic": critic, "generator": generator}


class TwoTowers(keras.Model):
    """Every other row of the batch is a negative. Its layers are built by its first step."""

    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(9, 4), layers.Dense(4)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            scores = tf.matmul(self.users(data["user"]), self.items(data["item"]), transpose_b=True)
            labels = tf.eye(tf.shape(scores)[0])
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, scores))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss, "best": tf.reduce_max(scores)}


class Bags(keras.Model):
    """It takes a ragged and a sparse input."""

    def __init__(self):
        super().__init__()
        self.table = self.add_weight((9, 3), "random_normal")
        self.kernel = self.add_weight((4, 3), "random_normal")
        self.head = layers.Dense(1)

    def call(self, inputs):
        words, features = inputs
        bags = tf.reduce_sum(tf.gather(self.table.value, words), 1)
        return self.head(bags + tf.sparse.sparse_dense_matmul(features, self.kernel))


def _bags():
    words = tf.ragged.constant([row[: 1 + row[0] % 4] for row in integers(9, 5).tolist()])
    features = tf.sparse.from_dense(normal(4) * (integers(2, 4) > 0))
    return tf.data.Dataset.from_tensor_slices(((words, features), normal(1))).batch(BATCH)


_TOKENS = np.sort(integers(9, 5), axis=1)[:, ::-1].copy()  # Padding comes last.
_TOKENS[:, 0] = np.maximum(_TOKENS[:, 0], 1)
CATALOGUE = {
    "convolutional": Entry(convolutional, (normal(8, 8, 2), integers(3))),
    "bert": Entry(lambda **x: language_model(False, **x), (_TOKENS, integers(9, 5, seed=1))),
    "gpt": Entry(lambda **x: language_model(True, **x), (_TOKENS, integers(9, 5, seed=1))),
    # The AUC of Keras 3.10 reshapes the predictions in a way that has no rule.
    "recurrent": Entry(recurrent, (_TOKENS, integers(2, 1).astype("float32")), OLDEST_KERAS),
    "half_precision": Entry(half_precision, (normal(4), normal(1, seed=1)), tolerance=5e-3),
    "adversarial": Entry(
        lambda **x: _compiled(Adversarial(), None, **x), (normal(4),), predicts=False
    ),
    "two_towers": Entry(
        lambda **x: _compiled(TwoTowers(), None, **x),
        ({"user": integers(9), "item": normal(3)},),
        gathers=True,
        predicts=False,
    ),
    "ragged_and_sparse": Entry(
        lambda **x: _compiled(Bags(), **x), (_bags,), gathers=True, predicts=False
    ),
}


def outcome(name, strategy, **options):
    """By name, all that `fit`, `evaluate` and `predict` give or change."""
    entry = CATALOGUE[name]
    data = [x() if callable(x) else x for x in entry.data]
    sizes = {} if callable(entry.data[0]) else {"batch_size": BATCH}
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = entry.build(**options)
    results = model.fit(*data, epochs=2, shuffle=False, verbose=0, **sizes).history
    if entry.predicts:
        results["evaluate"] = model.evaluate(*data, verbose=0, **sizes)
        results["predict"] = model.predict(data[0], verbose=0, **sizes)
    state = [*model.variables, *(model.optimizer.variables if entry.predicts else ())]
    results.update({f"variable {at}": x.numpy() for at, x in enumerate(state)})
    return results


def assert_alike(name, got, expected):
    assert got.keys() == expected.keys()
    tolerance = CATALOGUE[name].tolerance
    for key, value in expected.items():
        assert np.isfinite(value).all(), key
        np.testing.assert_allclose(got[key], value, tolerance, tolerance, err_msg=f"{name}: {key}")
