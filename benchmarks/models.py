"""The models that the benchmarks measure."""

from __future__ import annotations

import keras

# As after training. A frozen graph would drop Keras's initial zeros and ones, and do less work.
_BIAS = {"bias_initializer": "random_normal"}
_NORM = {"beta_initializer": "random_normal", "gamma_initializer": "random_normal"}


def dense_stack(layers: int = 200, width: int = 16) -> keras.Model:
    """Two variables a layer and almost no arithmetic: the cost of variables alone."""
    stack = [keras.layers.Dense(width, "tanh", **_BIAS) for _ in range(layers)]
    return keras.Sequential([keras.Input((width,)), *stack])


def mobilenet() -> keras.Model:
    """MobileNetV2 at width 0.35, for inputs of shape (32, 32, 3)."""
    return keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, weights=None, classes=10)


def transformer(blocks: int = 12, width: int = 64, length: int = 16) -> keras.Model:
    """An encoder from inputs of shape (length, width) to ten logits."""
    x = inputs = keras.Input((length, width))
    for _ in range(blocks):
        y = keras.layers.LayerNormalization(**_NORM)(x)
        x = x + keras.layers.MultiHeadAttention(4, width // 4, **_BIAS)(y, y)
        y = keras.layers.Dense(2 * width, "relu", **_BIAS)(
            keras.layers.LayerNormalization(**_NORM)(x)
        )
        x = x + keras.layers.Dense(width, **_BIAS)(y)
    return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(x)))
