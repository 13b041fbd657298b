"""What Keras 3's layers need when each replica runs its own code, as under `strategy.run`.

That is random numbers of its own for each replica, and equal copies of BatchNormalization's moving
statistics. Losses and gradients are left as TensorFlow computes them. A wrapper stays on its
object, and outside the replicas of our strategies it only calls Keras's method.

Importing this package imports Keras.
"""

from __future__ import annotations

import weakref
from typing import Any

import keras

from shared_vars._tf import autograph, keras_layers
from shared_vars._tf.classes import wrap_method
from shared_vars.replica_steps import moments, seeds

# Keras may make a layer's seed generators after its construction, and their variables unseen.
_unbuilt: weakref.WeakSet[Any] = weakref.WeakSet()


def adopt(made: Any) -> None:
    """For a Keras object that is being constructed, or is making a variable, under our strategy."""
    if isinstance(made, keras.random.SeedGenerator):
        wrap_method(made, "next", seeds.next_seed)
    elif isinstance(made, keras.layers.BatchNormalization):
        wrap_method(made, "_moments", moments.of_share)
    elif isinstance(made, keras.Layer):
        _unbuilt.add(made)


def for_replica(fn: Any) -> Any:
    """What each replica is to call in place of `fn`."""
    for layer in list(_unbuilt):
        for generator in keras_layers.seed_generators(layer):
            adopt(generator)
        if layer.built:
            _unbuilt.discard(layer)

    @autograph.unconverted
    def replica(*args: Any, **kwargs: Any) -> Any:
        keras_layers.set_global_seed_generator(seeds.Unseeded())
        with moments.equal_statistics():
            return autograph.converted_if_traced(fn)(*args, **kwargs)

    return replica
