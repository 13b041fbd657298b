"""The `input_signature` of a partitioned function, which describes the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input, function_calls
from shared_vars.partition.batches import with_rows

_TENSOR_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


class InputSignature:
    """Binds and converts a call's arguments as a tf.function with this signature would.

    Attributes:
        specs: A spec for each tensor among the arguments. It is None if one is an ExtensionType,
            whose tensors are not known here.
    """

    def __init__(self, fn: Callable[..., Any], signature: Sequence[Any]) -> None:
        self._signature = tuple(tf.nest.map_structure(_of_whole_batch, signature))
        self._binder = tf.function(fn, input_signature=self._signature)  # It is never traced.
        flat = tf.nest.flatten(self._signature)
        self.specs = flat if all(isinstance(x, _TENSOR_SPECS) for x in flat) else None

    def bind(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The call's value for each entry of the signature."""
        values = function_calls.signature_arguments(self._binder, args, kwargs)
        return tf.__internal__.nest.map_structure_up_to(
            self._signature, _converted, self._signature, values, check_types=False
        )


def _of_whole_batch(spec: Any) -> Any:
    """A distributed dataset's `element_spec` describes the shares."""
    if getattr(spec, "value_type", None) is not distributed_input.PerReplica:
        return spec
    share = distributed_input.first_spec(spec)
    return with_rows(share, None) if isinstance(share, _TENSOR_SPECS) else share


def _converted(spec: Any, value: Any) -> Any:
    is_plain = isinstance(spec, tf.TensorSpec) and not isinstance(
        value, distributed_input.PerReplica
    )
    return tf.convert_to_tensor(value, spec.dtype) if is_plain else value
