"""An optimizer that reduces and updates many small variables as one."""

from __future__ import annotations

from typing import Any

__all__ = ["packed"]


def packed(
    optimizer: Any,
    *,
    bucket_bytes: int = 128 * 1024,
    max_variable_bytes: int = 32 * 1024,
    elementwise: bool = False,
) -> Any:
    """Returns `optimizer` with its small variables reduced and updated in buckets.

    The result is an instance of the same class, with one more method, `report()`. It shares its
    state with `optimizer`: steps already taken carry over, and a setting changed on either holds
    for both. It is saved as the plain optimizer would be.

    Args:
        optimizer: A Keras 3 optimizer, built or not.
        bucket_bytes: The most that the variables of one bucket may hold together.
        max_variable_bytes: A larger variable takes the ordinary path.
        elementwise: Your word that a subclass's `update_step` treats every element alike and on
            its own, whatever the variable's name and shape. Without it, subclasses are not packed.

    Raises:
        TypeError: `optimizer` is not a Keras 3 optimizer on the TensorFlow backend, or an option
            has the wrong type.
        ValueError: A size is not positive.
    """
    from shared_vars.training.optimizers import handles, rules  # These import Keras.

    return handles.pack(optimizer, rules.Options(bucket_bytes, max_variable_bytes, elementwise))
