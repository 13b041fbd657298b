"""The catalogue of models: the benchmarks measure them, and the tests run small ones."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# As after training. A frozen graph would drop Keras's initial zeros and ones, and do less work.
_BIAS = {"bias_initializer": "random_normal"}
_NORM = {"beta_initializer": "random_normal", "gamma_initializer": "random_normal"}
# The tests' emulated GPUs have no cuDNN, which recurrent layers would choose.
_EMULATED = "EMULATED_GPUS" in os.environ


def dense_stack(layers: int = 200, width: int = 16) -> keras.Model:
    """Two variables a layer and almost no arithmetic: the cost of variables alone."""
    stack = [keras.layers.Dense(width, "tanh", **_BIAS) for _ in range(layers)]
    return keras.Sequential([keras.Input((width,)), *stack])


def mobilenet() -> keras.Model:
    """MobileNetV2 at width 0.35, for inputs of shape (32, 32, 3)."""
    return keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, weights=None, classes=10)


def transformer(
    blocks: int = 12, width: int = 64, length: int = 16, dropout: float = 0.0
) -> keras.Model:
    """An encoder from inputs of shape (length, width) to ten logits."""
    layers = keras.layers
    x = inputs = keras.Input((length, width))
    for _ in range(blocks):
        y = layers.LayerNormalization(**_NORM)(x)
        x = x + layers.MultiHeadAttention(4, width // 4, dropout=dropout, **_BIAS)(y, y)
        y = layers.Dense(2 * width, "relu", **_BIAS)(layers.LayerNormalization(**_NORM)(x))
        x = x + layers.Dense(width, **_BIAS)(layers.Dropout(dropout)(y) if dropout else y)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def perceptron(
    widths: tuple[int, ...] = (784, 256, 128, 128, 128, 10), library: Any = keras
) -> keras.Model:
    """A classifier from `widths[0]` features to `widths[-1]` logits, in Keras or in tf_keras."""
    hidden = [library.layers.Dense(width, "relu") for width in widths[1:-1]]
    return library.Sequential(
        [library.Input(widths[:1]), *hidden, library.layers.Dense(widths[-1])]
    )


def convolutional() -> keras.Model:
    """Four convolutions with BatchNormalization, from images of 32 pixels to ten logits."""
    layers = keras.layers
    stack = [keras.Input((32, 32, 3))]
    for width in (16, 32, 64, 128):
        stack += [layers.Conv2D(width, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])


def normalized(layers: int = 8, width: int = 16) -> keras.Model:
    """Equal convolutions with BatchNormalization, from images of 16 pixels to ten logits."""
    stack = [keras.Input((16, 16, 3))]
    for _ in range(layers):
        stack.append(keras.layers.Conv2D(width, 3, padding="same"))
        stack += [keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return keras.Sequential([*stack, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)])


def recurrent() -> keras.Model:
    """An LSTM of width 64, from 32 steps of 32 features to ten logits."""
    layer = keras.layers.LSTM(64, use_cudnn=False if _EMULATED else "auto")
    return keras.Sequential([keras.Input((32, 32)), layer, keras.layers.Dense(10)])


def encoder(
    blocks: int = 6,
    width: int = 384,
    heads: int = 12,
    vocabulary: int = 30522,
    length: int = 16,
    classes: int = 2,
    library: Any = keras,
) -> keras.Model:
    """From `length` int32 tokens to logits. The defaults give MiniLM-L6's shape: 22M weights."""
    layers, ops = library.layers, keras.ops if library is keras else tf
    tokens = library.Input((length,), dtype="int32")
    positions = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(vocabulary, width)(tokens) + layers.Embedding(512, width)(positions)
    x = layers.LayerNormalization()(x)
    for _ in range(blocks):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(heads, width // heads)(x, x))
        inner = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(inner))
    return library.Model(tokens, layers.Dense(classes)(layers.GlobalAveragePooling1D()(x)))


FOR_FIT: dict[str, Callable[[], keras.Model]] = {
    "perceptron": perceptron,
    "encoder": encoder,
    "transformer": functools.partial(transformer, 4),
    "normalized": normalized,
}
_INPUT_SHAPES = {"perceptron": (784,), "transformer": (16, 64), "normalized": (16, 16, 3)}


@functools.lru_cache(maxsize=1)
def data_for(model: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Random inputs and labels for one of `FOR_FIT`."""
    random = np.random.default_rng(0)
    if model == "encoder":
        x, classes = random.integers(30522, size=(rows, 16), dtype="int32"), 2
    else:
        x, classes = random.random((rows, *_INPUT_SHAPES[model]), "float32"), 10
    return x, random.integers(classes, size=rows)


def _keras_mlp() -> keras.Model:
    stack = [keras.layers.Dense(5), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((3, 4)), *stack])


def _keras_lstm() -> keras.Model:
    recurrent = keras.layers.LSTM(3, use_cudnn=False if _EMULATED else "auto")
    return keras.Sequential([keras.Input((3,)), keras.layers.Embedding(8, 4), recurrent])


def _tf_keras_gru() -> Any:
    import tf_keras  # The benchmarks run without it, and without Sonnet.

    layers = tf_keras.layers
    recurrent = layers.RNN(layers.GRUCell(3)) if _EMULATED else layers.GRU(3)
    return tf_keras.Sequential([tf_keras.Input((3, 4)), recurrent, layers.Dense(2)])


def _sonnet_mlp() -> Any:
    import sonnet

    module = sonnet.nets.MLP([5, 2])
    module(tf.constant(_FEATURES))
    return module


_FEATURES = np.linspace(-1, 1, 24, dtype="float32").reshape(2, 3, 4)
_TOKENS = np.array([[1, 5, 2], [7, 7, 0]], "int32")
# Small models of each framework. Name: a function that builds the model, and an input for it.
CATALOGUE: dict[str, tuple[Callable[[], Any], np.ndarray]] = {
    "keras_mlp": (_keras_mlp, _FEATURES),
    "keras_lstm": (_keras_lstm, _TOKENS),
    "keras_encoder": (lambda: encoder(1, 4, 2, vocabulary=8, length=3), _TOKENS),
    "tf_keras_gru": (_tf_keras_gru, _FEATURES),
    "sonnet_mlp": (_sonnet_mlp, _FEATURES),
}
