"""Tells whether code is running in one of the several replicas of a strategy of ours."""

from __future__ import annotations

import tensorflow as tf

from shared_vars._tf import keras_layers
from shared_vars.settings import Settings, settings_of


def running_settings() -> Settings | None:
    """The strategy's settings if so, unless Keras is only working out shapes. Else None."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1 or keras_layers.in_symbolic_scope():
        return None
    return settings_of(context.strategy)
