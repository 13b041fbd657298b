# ruff: noqa: SLF001
"""All of a plain variable's members, for a variable whose value is kept in other ones."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import runtime
from shared_vars._tf.internals import context, saveable_object, values
from shared_vars.variables import one_device, scopes

_VALUE_KEY = "VARIABLE_VALUE"
_AS_STORAGE = (
    *("aggregation", "device", "dtype", "synchronization", "trainable", "is_initialized"),
    *("create", "eval", "graph", "initial_value", "initializer", "op", "to_proto"),
)


class VirtualVariable(tf.Variable, tf.__internal__.types.Tensor):
    """A variable defined by `read` and `write`. It is saved as a real one of its shape would be.

    Attributes:
        storage: The real variable behind it.
        strategy: The strategy among whose replicas it stands for a mirrored variable.
    """

    _should_act_as_resource_variable = True  # Otherwise a SavedModel has no variable for it.

    def __init__(
        self, storage: tf.Variable, shape: tuple[int, ...], name: str, strategy: Any = None
    ) -> None:
        self.storage = storage
        self._strategy = strategy
        self._exported: tf.Variable | None = None
        self._shape = tf.TensorShape(shape)
        self._handle_name = name
        self._unique_id = object()  # Keras optimizers tell variables apart by this.

    def read(self) -> tf.Tensor:
        raise NotImplementedError

    def write(self, value: tf.Tensor) -> None:
        raise NotImplementedError

    strategy = property(lambda self: self._strategy and scopes.in_charge(self._strategy))
    name = property(lambda self: self._handle_name)
    shape = property(lambda self: self._shape)
    constraint = property(lambda self: None)
    _distribute_strategy = property(lambda self: one_device.strategy_for_caller(self._strategy))
    _shared_name = property(lambda self: self.name.partition(":")[0])
    _devices = property(lambda self: self.strategy.extended.worker_devices)
    _id = property(lambda self: self.handle._id)  # A tape asks for this if it finds no handle.
    _in_graph_mode = False
    _save_slice_info = None

    @property
    def handle(self) -> Any:
        raise AttributeError(
            f"'{self.name}' is a view of a packed optimizer's storage, so it has no handle for raw "
            "ops or tapes. Use its methods, or `tf.identity` of it."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}>"

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read(), dtype, name=name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __tf_tracing_type__(self, context: Any) -> _ByIdentity:
        return _ByIdentity(self)

    def __bool__(self) -> bool:
        return bool(self.read())

    def __int__(self) -> int:
        return int(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __complex__(self) -> complex:
        return complex(self.read())

    def __copy__(self) -> VirtualVariable:
        return self

    def __reduce__(self) -> Any:
        """A deep copy, or a pickled one, is a plain variable with the present value."""
        return self._snapshot().__reduce__()

    def value(self) -> tf.Tensor:
        return self.read()

    read_value = read_value_no_copy = value

    def set_shape(self, shape: Any) -> None:
        self._shape.assert_is_compatible_with(shape)

    def numpy(self) -> Any:
        return self.read().numpy()

    def checked(self, value: Any) -> tf.Tensor:
        """`value` as a tensor, if it has this variable's dtype and shape."""
        value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape):
            raise ValueError(
                f"'{self.name}' has shape {self.shape} and cannot take a value of shape "
                f"{value.shape}."
            )
        return value if value.shape.is_fully_defined() else tf.ensure_shape(value, self.shape)

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        self.write(self.checked(value))
        return self if read_value else tf.no_op()

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return self.assign(self.read() + self.checked(delta), *args, **kwargs)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return self.assign(self.read() - self.checked(delta), *args, **kwargs)

    def count_up_to(self, limit: int) -> tf.Tensor:
        before = self.storage.count_up_to(limit)
        self.assign(before + 1)
        return before

    def batch_scatter_update(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> Any:
        updates, last = self._values_of(sparse_delta), tf.cast(sparse_delta.indices, tf.int64)
        leading = tf.where(tf.ones_like(last, tf.bool))[:, :-1]
        places = tf.concat([leading, tf.reshape(last, [-1, 1])], 1)
        return self.scatter_nd_update(
            places, tf.reshape(updates, [-1, *self.shape[last.shape.rank :]])
        )

    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather_nd(self.read(), indices)

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather(self.read(), indices)

    def _scatter_nd(self, op: Any, indices: Any, updates: Any, name: Any = None) -> Any:
        return self.assign(op(self.read(), indices, updates))

    def _scatter(self, op: Any, sparse_delta: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self._values_of(sparse_delta)
        return self._scatter_nd(op, tf.expand_dims(sparse_delta.indices, -1), updates)

    def _scale(self, op: Any, sparse_delta: Any, *args: Any, **kwargs: Any) -> Any:
        updates, rows = self._values_of(sparse_delta), sparse_delta.indices
        factors = tf.gather(tf.math.unsorted_segment_prod(updates, rows, self.shape[0]), rows)
        return self.scatter_update(tf.IndexedSlices(op(self.sparse_read(rows), factors), rows))

    scatter_mul = functools.partialmethod(_scale, tf.multiply)
    scatter_div = functools.partialmethod(_scale, tf.divide)

    def _values_of(self, rows: tf.IndexedSlices) -> tf.Tensor:
        """A scalar stands for every element of the rows."""
        if not isinstance(rows, tf.IndexedSlices):
            raise TypeError(f"`sparse_delta` must be a tf.IndexedSlices, not {rows!r}.")
        given = tf.convert_to_tensor(rows.values, self.dtype)
        if given.shape.rank != 0:
            return given
        return tf.fill(tf.concat([tf.shape(rows.indices), tf.shape(self.read())[1:]], 0), given)

    def _strided_slice_assign(self, **arguments: Any) -> VirtualVariable:
        """What `variable[...].assign(value)` calls."""
        return self.assign(tf.raw_ops.TensorStridedSliceUpdate(input=self.read(), **arguments))

    def _lazy_read(self, op: Any) -> VirtualVariable:
        """What `tf.compat.v1.scatter_add` and its kin return."""
        return self

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {_VALUE_KEY: self.read()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors[_VALUE_KEY])

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        """tf_keras's mixed-precision wrapper saves a variable through this older method."""
        return {_VALUE_KEY: lambda name=self._shared_name: _Saveable(self, name)}

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        if self in object_map:  # An asynchronous checkpoint keeps the copies of its first write.
            object_map[self].assign(self.read())
        else:
            object_map[self] = self._snapshot()

    def _export_to_saved_model_graph(
        self, object_map: Any, tensor_map: Any, options: Any, **kwargs: Any
    ) -> list[tf.Tensor]:
        real = self._snapshot()
        if self._exported is not None:
            with context.eager_mode():
                self._exported.assign(real)
            real = self._exported
        resources = real._export_to_saved_model_graph(object_map, tensor_map, options, **kwargs)
        object_map[self] = object_map[real]
        return resources

    def exported(self) -> tf.Variable:
        """The real variable that takes this one's place in the functions of a SavedModel."""
        if self._exported is None:
            self._exported = self._snapshot()
        return self._exported

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        self._snapshot()._write_object_proto(proto, options)

    def _snapshot(self) -> tf.Variable:
        """A real copy on the host that no strategy mirrors."""
        name = f"{self._shared_name}/"  # The slash keeps the current name scope out.
        with tf.init_scope(), context.eager_mode():
            return runtime.plain_variable(
                self.read, name=name, trainable=self.trainable, constraint=self.constraint
            )


for _name in _AS_STORAGE:
    setattr(VirtualVariable, _name, property(operator.attrgetter(f"storage.{_name}")))
for _name in ("add", "sub", "min", "max", "update"):
    _op = getattr(tf, f"tensor_scatter_nd_{_name}")
    for _kind in ("scatter", "scatter_nd"):
        _method = functools.partialmethod(getattr(VirtualVariable, f"_{_kind}"), _op)
        setattr(VirtualVariable, f"{_kind}_{_name}", _method)


class _Saveable(saveable_object.SaveableObject):
    def __init__(self, view: VirtualVariable, name: str) -> None:
        host = tf.DeviceSpec.from_string(view.device).replace(device_type="CPU", device_index=0)
        spec = saveable_object.SaveSpec(view.read, "", name, view.dtype, host.to_string())
        super().__init__(view, [spec], name)

    def restore(self, restored_tensors: Any, restored_shapes: Any) -> Any:
        return self.op.assign(restored_tensors[0], read_value=False)


class _ByIdentity(values.DistributedVariableTraceType):
    """As a `tf.function`'s argument, each view gets a trace of its own, which captures it."""

    def __init__(self, view: VirtualVariable) -> None:
        super().__init__(view)
        self.components = id(view)
