"""The strategy for the devices of one machine."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars.rewrite.options import Mode
from shared_vars.strategies import devices as device_names
from shared_vars.strategies.mixin import StrategyMixin


class MirroredStrategy(StrategyMixin, tf.distribute.MirroredStrategy):
    """`tf.distribute.MirroredStrategy`, with all that `StrategyMixin` adds.

    >>> strategy = MirroredStrategy(["cpu:0", "cpu:1"])
    >>> with strategy.scope():
    ...     weight = tf.Variable(3.0)
    >>> step = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: weight * 2), None))
    >>> float(step())
    12.0

    Args:
        devices: Names or devices. The default is every GPU, or else every logical CPU.
        cross_device_ops: As for TensorFlow's class.
        merge: As for `StrategyMixin`.
        **switches: The other arguments of `StrategyMixin`.
    """

    def __init__(
        self,
        devices: Any = None,
        cross_device_ops: Any = None,
        *,
        merge: Mode = "auto",
        **switches: Any,
    ) -> None:
        # A TF1 graph may name devices that only its session will have.
        if devices is not None and tf.compat.v1.executing_eagerly_outside_functions():
            devices = device_names.resolve(devices)
        super().__init__(devices, cross_device_ops, merge=merge, **switches)
        if devices is None:
            device_names.warn_if_one_cpu(
                self,
                "To try several replicas on this CPU, call `shared_vars.split_cpu(n)` before "
                "TensorFlow runs anything.",
            )
