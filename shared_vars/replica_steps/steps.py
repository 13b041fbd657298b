"""The way in from `strategy.run`."""

from __future__ import annotations

from typing import Any

from shared_vars._tf import keras_owners
from shared_vars.settings import settings_of


def run(strategy: Any, replicate: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """`strategy.run`. `replicate(fn, args, kwargs, keras_step=None)` runs `fn` on each replica."""
    keras_step, settings = keras_owners.step_of(fn), settings_of(strategy)
    if settings is not None and keras_owners.is_imported() and strategy.num_replicas_in_sync > 1:
        from shared_vars.replica_steps import corrected_step, hooks  # These import Keras.

        if settings.like_one_device:
            return corrected_step.Step(strategy, fn, args, kwargs, keras_step).run(replicate)
        if settings.sync_batch_norm and keras_step is not None:
            # A layer that Keras builds late makes its variables unseen.
            for layer in keras_owners.layers_in(keras_step[0]):
                hooks.adopt_builder(layer)
    return replicate(fn, args, kwargs, keras_step=keras_step)
