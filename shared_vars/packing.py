"""`packed` and `packing_report`. Keras is imported only when one is called."""

from __future__ import annotations

from typing import Any

__all__ = ["packed", "packing_report"]


def packed(
    optimizer: Any,
    *,
    bucket_bytes: int = 128 * 1024,
    max_variable_bytes: int = 32 * 1024,
    elementwise: bool = False,
) -> Any:
    """Has `optimizer` reduce and update its small variables in buckets, and returns it.

    Our strategies do this by themselves. Call it for other options, or under another strategy or
    none. The optimizer keeps its class and its state, gains a `report()`, and is saved as before.

    Args:
        optimizer: A Keras 3 optimizer, built or not.
        bucket_bytes: The most that the variables of one bucket may hold together.
        max_variable_bytes: A larger variable is updated on its own.
        elementwise: Declares that a subclass's `update_step` treats every element alike and on
            its own, whatever the variable's name and shape. Without it, subclasses are not packed.

    Raises:
        TypeError: `optimizer` is not a Keras 3 optimizer on the TensorFlow backend, or an option
            has the wrong type.
        ValueError: A size is not positive.
    """
    from shared_vars.optimizers import plan, wrappers

    options = plan.PackingOptions(bucket_bytes, max_variable_bytes, elementwise)
    _check_supported(optimizer, "packed()")
    wrappers.pack(optimizer, options)
    return optimizer


def packing_report(model: Any) -> Any:
    """Says what is packed or sharded, who owns what, each device's bytes, and what is left out.

    Args:
        model: A compiled Keras 3 model, or an optimizer. It is not changed.
    """
    import keras

    from shared_vars.optimizers.packing_report import report_of

    if not isinstance(model, keras.Model):
        _check_supported(model, "packing_report()")
        return report_of(model)
    if getattr(model, "optimizer", None) is None:
        raise ValueError(f"Model '{model.name}' has no optimizer. Compile it first.")
    return report_of(
        model.optimizer, model.trainable_variables, model.weights, model.distribute_strategy
    )


def _check_supported(optimizer: Any, caller: str) -> None:
    import keras

    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        what = "the class" if kind is optimizer else "an instance of"
        raise TypeError(
            f"{caller} supports instances of Keras 3 optimizers, such as keras.optimizers.Adam(), "
            f"but got {what} {kind.__module__}.{kind.__qualname__}. Names, tf_keras, tf.compat.v1 "
            "and Sonnet optimizers are not supported."
        )
    if keras.backend.backend() != "tensorflow":
        raise TypeError(
            f"{caller} supports Keras 3 optimizers on the TensorFlow backend, but the backend is "
            f"'{keras.backend.backend()}'."
        )
