"""Adam's rule in four passes over the memory, where Keras's ops take a dozen.

TensorFlow's kernel would compute another velocity than Keras does: it rounds `beta_2` before it
takes `1 - beta_2`, and for a repeated row it squares the sum where Keras sums the squares. So the
velocity is updated first, by Keras's formula, and the kernel is given a `beta2` of 1, which leaves
it as it is. Buckets are too small to gain from the kernel, and keep Keras's ops.
"""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shared_vars._tf import keras_optimizers
from shared_vars.variables.virtual import VirtualVariable


class FusedAdam:
    """Updates variables in one step of one optimizer, and shares the scalars among them."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._scalars: dict[str, tuple[tf.Tensor, dict[str, tf.Tensor]]] = {}

    def applies(self, gradient: Any, variable: tf.Variable) -> bool:
        """Whether the kernel follows Keras's rule here, up to rounding."""
        return (
            type(self._optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
            and not self._optimizer.amsgrad
            and _complement_survives_rounding(self._optimizer.beta_1)
            and isinstance(self._optimizer.beta_2, float)
            and not isinstance(variable, VirtualVariable)
            and variable.dtype == gradient.dtype == tf.float32
            and variable.shape.is_fully_defined()
            and (
                gradient.shape == variable.shape
                if isinstance(gradient, tf.Tensor)
                else isinstance(gradient, tf.IndexedSlices)
            )
        )

    def update(self, gradient: Any, variable: tf.Variable, slots: Any, rate: Any) -> None:
        """`slots` maps the names of the optimizer's lists to the variable's slots."""
        momentum, velocity = keras_optimizers.adam_moments(slots)
        velocity_rate, scalars = self._scalars_on(variable.device, rate)
        excess = _less_squares(velocity, gradient)
        # This kernel subtracts `alpha * delta` in place.
        updated = tf.raw_ops.ResourceApplyGradientDescent(
            var=velocity.handle, alpha=velocity_rate, delta=excess
        )
        # A sparse gradient is made dense only once `excess` has been freed.
        with tf.control_dependencies([] if updated is None else [updated]):
            dense = tf.convert_to_tensor(gradient)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            grad=dense,
            **scalars,
        )

    def _scalars_on(self, device: str, rate: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Keras's `1 - beta_2`, and the scalar arguments of Adam's kernel."""
        if device not in self._scalars:
            optimizer = self._optimizer
            settings = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, rate
            beta1, beta2, epsilon, rate = (keras.ops.cast(x, "float32") for x in settings)
            step = tf.cast(optimizer.iterations + 1, tf.float32)
            scalars = {
                "beta1": beta1,
                "beta2": tf.ones([]),
                "beta1_power": beta1**step,
                "beta2_power": beta2**step,
                "epsilon": epsilon,
                "lr": tf.convert_to_tensor(rate),
            }
            self._scalars[device] = tf.constant(1 - optimizer.beta_2, tf.float32), scalars
        return self._scalars[device]


def _less_squares(velocity: tf.Variable, gradient: Any) -> tf.Tensor:
    """The velocity less the gradient's squares. Those of a sparse one are not made dense."""
    if not isinstance(gradient, tf.IndexedSlices):
        return velocity - tf.square(gradient)
    rows, places = tf.unique(gradient.indices)
    squares = tf.math.unsorted_segment_sum(tf.square(gradient.values), places, tf.size(rows))
    return tf.tensor_scatter_nd_sub(velocity, rows[:, None], squares)


def _complement_survives_rounding(beta: Any) -> bool:
    """Whether `1 - beta` is the same, but for the last few bits, if `beta` is rounded first."""
    return isinstance(beta, float) and math.isclose(
        1 - float(np.float32(beta)), 1 - beta, rel_tol=5e-7
    )
