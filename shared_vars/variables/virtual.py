# ruff: noqa: SLF001
"""What TensorFlow and Keras privately ask of a variable, for variables that are views."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf.internals import context, resource_variable_ops, saveable_object
from shared_vars.variables import scopes

_VALUE_KEY = "VARIABLE_VALUE"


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

    def update(self, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        """What `strategy.extended.update` does for this variable."""
        raise NotImplementedError

    strategy = property(lambda self: self._strategy and scopes.in_charge(self._strategy))
    name = property(lambda self: self._handle_name)
    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self.storage.dtype)
    device = property(lambda self: self.storage.device)
    graph = property(lambda self: self.storage.graph)
    op = property(lambda self: self.storage.op)
    trainable = property(lambda self: self.storage.trainable)
    synchronization = property(lambda self: self.storage.synchronization)
    aggregation = property(lambda self: self.storage.aggregation)
    constraint = property(lambda self: None)
    initializer = property(lambda self: None)
    initial_value = property(lambda self: self.storage.initial_value)
    create = property(lambda self: self.storage.create)
    _distribute_strategy = property(lambda self: self.strategy)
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

    def eval(self, session: Any = None) -> Any:
        return self.storage.eval(session)

    def to_proto(self, export_scope: Any = None) -> Any:
        return self.storage.to_proto(export_scope)

    def is_initialized(self, name: Any = None) -> tf.Tensor:
        return self.storage.is_initialized(name)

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

    def scatter_add(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scatter(tf.tensor_scatter_nd_add, sparse_delta)

    def scatter_sub(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scatter(tf.tensor_scatter_nd_sub, sparse_delta)

    def scatter_min(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scatter(tf.tensor_scatter_nd_min, sparse_delta)

    def scatter_max(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scatter(tf.tensor_scatter_nd_max, sparse_delta)

    def scatter_mul(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scale_rows(tf.multiply, sparse_delta)

    def scatter_div(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scale_rows(tf.divide, sparse_delta)

    def scatter_update(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> VirtualVariable:
        return self._scatter(tf.tensor_scatter_nd_update, sparse_delta)

    def batch_scatter_update(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> Any:
        values, last = self._values_of(sparse_delta), tf.cast(sparse_delta.indices, tf.int64)
        leading = tf.where(tf.ones_like(last, tf.bool))[:, :-1]
        places = tf.concat([leading, tf.reshape(last, [-1, 1])], 1)
        return self.scatter_nd_update(
            places, tf.reshape(values, [-1, *self.shape[last.shape.rank :]])
        )

    def scatter_nd_add(self, indices: Any, updates: Any, name: Any = None) -> VirtualVariable:
        return self.assign(tf.tensor_scatter_nd_add(self.read(), indices, updates))

    def scatter_nd_sub(self, indices: Any, updates: Any, name: Any = None) -> VirtualVariable:
        return self.assign(tf.tensor_scatter_nd_sub(self.read(), indices, updates))

    def scatter_nd_update(self, indices: Any, updates: Any, name: Any = None) -> VirtualVariable:
        return self.assign(tf.tensor_scatter_nd_update(self.read(), indices, updates))

    def scatter_nd_min(self, indices: Any, updates: Any, name: Any = None) -> VirtualVariable:
        return self.assign(tf.tensor_scatter_nd_min(self.read(), indices, updates))

    def scatter_nd_max(self, indices: Any, updates: Any, name: Any = None) -> VirtualVariable:
        return self.assign(tf.tensor_scatter_nd_max(self.read(), indices, updates))

    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather_nd(self.read(), indices)

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather(self.read(), indices)

    def _scatter(self, op: Any, rows: tf.IndexedSlices) -> VirtualVariable:
        values = self._values_of(rows)
        return self.assign(op(self.read(), tf.expand_dims(rows.indices, -1), values))

    def _scale_rows(self, op: Any, rows: tf.IndexedSlices) -> VirtualVariable:
        values = self._values_of(rows)
        factors = tf.math.unsorted_segment_prod(values, rows.indices, self.shape[0])
        scaled = op(self.sparse_read(rows.indices), tf.gather(factors, rows.indices))
        return self.scatter_update(tf.IndexedSlices(scaled, rows.indices))

    def _values_of(self, rows: tf.IndexedSlices) -> tf.Tensor:
        """A scalar stands for every element of the rows."""
        if not isinstance(rows, tf.IndexedSlices):
            raise TypeError(f"`sparse_delta` must be a tf.IndexedSlices, not {rows!r}.")
        values = tf.convert_to_tensor(rows.values, self.dtype)
        if values.shape.rank != 0:
            return values
        return tf.fill(tf.concat([tf.shape(rows.indices), tf.shape(self.read())[1:]], 0), values)

    def _strided_slice_assign(self, **arguments: Any) -> VirtualVariable:
        """What `variable[...].assign(value)` calls."""
        return self.assign(tf.raw_ops.TensorStridedSliceUpdate(input=self.read(), **arguments))

    def _lazy_read(self, op: Any) -> VirtualVariable:
        """What `tf.compat.v1.scatter_add` and its kin return."""
        return self

    @property
    def _shared_name(self) -> str:
        return self._handle_name.partition(":")[0]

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
        with tf.init_scope(), context.eager_mode(), tf.device("CPU:0"):
            return resource_variable_ops.ResourceVariable(
                self.read(),
                trainable=self.trainable,
                name=f"{self._shared_name}/",  # The slash keeps the current name scope out.
                constraint=self.constraint,
            )


class _Saveable(saveable_object.SaveableObject):
    def __init__(self, view: VirtualVariable, name: str) -> None:
        host = tf.DeviceSpec.from_string(view.device).replace(device_type="CPU", device_index=0)
        spec = saveable_object.SaveSpec(view.read, "", name, view.dtype, host.to_string())
        super().__init__(view, [spec], name)

    def restore(self, restored_tensors: Any, restored_shapes: Any) -> Any:
        return self.op.assign(restored_tensors[0], read_value=False)


class _ByIdentity(tf.types.experimental.TraceType):
    """As a `tf.function`'s argument, each view gets a trace of its own, which captures it."""

    def __init__(self, view: VirtualVariable) -> None:
        self._view = view

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Any) -> _ByIdentity | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any = None) -> VirtualVariable:
        return self._view

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return []

    def cast(self, value: Any, cast_context: Any) -> Any:
        return value

    def __hash__(self) -> int:
        return id(self._view)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._view is self._view


def with_value(like: Any, value: tf.Variable | None = None) -> Any:
    """Another Keras variable with the settings of `like`, which reads and writes `value`."""
    value = like._value if value is None else value
    variable: Any = object.__new__(type(like))
    shape = tuple(value.shape)
    vars(variable).update(
        vars(like), _value=value, _shape=shape, _ndim=len(shape), _dtype=value.dtype.name
    )
    return variable


def set_value_variable(variable: Any, value: tf.Variable) -> None:
    """Makes `value` the storage of a Keras variable."""
    variable._value = value


def with_identity_of(view: VirtualVariable, variable: tf.Variable) -> VirtualVariable:
    """Makes a Keras optimizer look up the slots of `variable` when it is given `view`."""
    view._unique_id = variable._unique_id
    return view


def assign_here(variable: tf.Variable, value: tf.Tensor) -> None:
    """Sets the current device's copy alone, whatever the variable's aggregation."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def plain_variable(
    initial_value: Callable[[], Any], name: str, device: str, shape: Any = None
) -> tf.Variable:
    """A variable on one device that no creator or strategy sees."""
    with tf.device(device):
        return resource_variable_ops.ResourceVariable(
            tf.identity(initial_value()), trainable=False, name=name, shape=shape
        )


def unmirrored() -> contextlib.AbstractContextManager[None]:
    """In this scope each new variable is a single one on the host."""

    def create(next_creator: Any, **arguments: Any) -> tf.Variable:
        known = ("initial_value", "trainable", "name", "dtype", "shape", "aggregation")
        with tf.device("CPU:0"):
            return resource_variable_ops.ResourceVariable(**{k: arguments.get(k) for k in known})

    return tf.variable_creator_scope(create)
