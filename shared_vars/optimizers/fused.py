"""Adam's rule in one kernel, which passes over the memory once where Keras's ops take a dozen.

The kernel works out `1 - beta_2` in 32 bits, and Keras in 64, so velocities can differ by about
1e-5 of their size. Buckets are too small to gain from the kernel, and keep Keras's ops.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_optimizers


class FusedAdam:
    """Updates variables in one step of one optimizer, and shares the scalars among them."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._scalars: dict[Any, dict[str, tf.Tensor]] = {}

    def applies(self, gradient: Any, variable: tf.Variable) -> bool:
        """Whether the kernel follows Keras's rule here, up to rounding."""
        return (
            type(self._optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
            and not self._optimizer.amsgrad
            and variable.dtype == gradient.dtype == tf.float32
            and (
                variable.shape.is_fully_defined() and gradient.shape == variable.shape
                if isinstance(gradient, tf.Tensor)
                else isinstance(gradient, tf.IndexedSlices) and self._has_memory()
            )
        )

    def update(self, gradient: Any, variable: tf.Variable, slots: Any, rate: Any) -> None:
        """`slots` maps the names of the optimizer's lists to the variable's slots."""
        momentum, velocity = keras_optimizers.adam_moments(slots)
        scalars = self._scalars_on(variable.device, rate)
        if isinstance(gradient, tf.IndexedSlices):
            rows, values = gradient.indices, gradient.values
            gradient = tf.math.unsorted_segment_sum(values, rows, variable.shape[0])
            # For a row that is listed more than once, Keras adds up the squares and the kernel
            # squares the sum. The difference goes in beforehand, scaled for the decay to come.
            surplus = values * (values - tf.gather(gradient, rows))
            surplus *= (1 - scalars["beta2"]) / scalars["beta2"]
            tf.raw_ops.ResourceScatterAdd(resource=velocity.handle, indices=rows, updates=surplus)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle, m=momentum.handle, v=velocity.handle, grad=gradient, **scalars
        )

    def _has_memory(self) -> bool:
        beta_2 = self._optimizer.beta_2
        return isinstance(beta_2, float) and beta_2 >= 0.5

    def _scalars_on(self, device: str, rate: Any) -> dict[str, tf.Tensor]:
        if device not in self._scalars:
            optimizer = self._optimizer
            settings = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, rate
            beta1, beta2, epsilon, rate = (keras.ops.cast(x, "float32") for x in settings)
            step = tf.cast(optimizer.iterations + 1, tf.float32)
            self._scalars[device] = {
                "beta1": beta1,
                "beta2": beta2,
                "beta1_power": beta1**step,
                "beta2_power": beta2**step,
                "epsilon": epsilon,
                "lr": tf.convert_to_tensor(rate),
            }
        return self._scalars[device]
