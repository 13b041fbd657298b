"""Gives each replica random numbers of its own. Seed generators keep one state for all."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_owners
from shared_vars.replica_steps import replicas

# Far apart, so that one replica's seed 1 is not another's seed 2. Keras takes seeds modulo 2**31.
_STRIDE = 15_485_863


def next_seed(generator: Any, former: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `SeedGenerator.next`. The first replica draws what one device would."""
    return _for_this_replica(former(*args, **kwargs))


class Unseeded:
    """Stands in for Keras's global seed generator in a replica.

    Keras keeps that for each thread, so every replica of every trace would make a new variable.
    TensorFlow's own random state needs none, and `keras.utils.set_random_seed` sets it too.
    """

    def next(self, ordered: bool = True) -> Any:
        """A new seed each time the step runs."""
        return _for_this_replica(tf.random.uniform([2], maxval=2**30, dtype=tf.int64))


def _for_this_replica(seed: Any) -> Any:
    settings = replicas.running_settings()
    if settings is None or not settings.like_one_device:
        return seed
    index = tf.distribute.get_replica_context().replica_id_in_sync_group
    # Initial values and an optimizer's noise go into variables, whose copies must stay equal.
    initializing = tf.executing_eagerly() and tf.is_symbolic_tensor(index)
    if initializing or any(isinstance(x, keras.Optimizer) for x in keras_owners.building()):
        return seed
    return seed + tf.cast(index, seed.dtype) * tf.constant([_STRIDE, 0], seed.dtype)
