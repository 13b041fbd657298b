"""Hands results that cover the whole batch to a caller of `run`, who will reduce or gather them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import distribute, keras_trainer
from shared_vars._tf.distributed_input import PerReplica


class Reduced(PerReplica):
    """A log that covers all workers already. Our strategies' `reduce` returns it as it is."""


def of_run(strategy: Any, whole: Any, name: str) -> Any:
    """The results of the step `name`, in a form that the caller's reduction leaves unchanged."""
    by_keras, local = keras_trainer.is_running_step(), len(strategy.extended.worker_devices)
    if by_keras and not distribute.has_several_workers(strategy):
        return whole

    def distributed(value: Any) -> Any:
        if not tf.is_tensor(value):
            return value
        if name == "predict_step" and isinstance(value, tf.Tensor) and value.shape.rank:
            first = value if distribute.is_first_worker(strategy.extended) else value[:0]
            return PerReplica([first, *[value[:0]] * (local - 1)])
        return (Reduced if by_keras else PerReplica)([tf.identity(value) for _ in range(local)])

    return tf.nest.map_structure(distributed, whole)
