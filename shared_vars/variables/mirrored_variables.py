"""Gives a mirrored variable all the methods of a plain one, and has it exported as one."""
# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distribute, func_graphs, runtime
from shared_vars._tf.classes import added, mix_in
from shared_vars._tf.internals import distribute_lib
from shared_vars.variables import one_device
from shared_vars.variables.virtual import VirtualVariable

_READS = ("value", "read_value", "is_initialized", "_as_graph_element", "_dense_var_to_tensor")
_ASSIGNMENTS = ("assign", "assign_add", "assign_sub")
_SCATTERS = tuple(f"scatter_{x}" for x in ("add", "sub", "mul", "div", "min", "max", "update"))
# TensorFlow's mirrored variables lack these.
_OTHER_WRITES = (
    *(f"scatter_nd_{x}" for x in ("add", "sub", "min", "max", "update")),
    *("batch_scatter_update", "count_up_to", "_strided_slice_assign"),
)


def specialize(variable: Any, why_not_sharded: str | None = None) -> None:
    """For each variable that one of our strategies makes."""
    if isinstance(variable, tf.distribute.DistributedValues):
        strategy = variable.distribute_strategy
        mix_in(variable, _Mirrored)
        variable._distribute_strategy = strategy
        if why_not_sharded is not None:
            variable.why_not_sharded = why_not_sharded


def list_instead_of_copies(concrete: Any) -> None:
    """Makes a function that was traced outside the replicas list our variables, not their copies.

    Keras's export saves both a model's variables and those that its functions list. TensorFlow
    takes a copy for another variable, and would store each weight twice.
    """
    if distribute.in_replica_of(tf.distribute.get_strategy()):
        return
    captured = map(func_graphs.variable_of, concrete.graph.external_captures)
    if any(isinstance(variable, _Mirrored) for variable in captured):
        mix_in(concrete, _ListsMirroredVariables)


class _Mirrored:
    """For a DistributedVariable. In a trace for one device, it is its first copy."""

    why_not_sharded: str | None = None

    @property
    @added
    def _distribute_strategy(self) -> Any:
        """A strategy that is made again for the same devices takes the variable for its own."""
        return one_device.strategy_for_caller(self._made_by)

    @_distribute_strategy.setter
    def _distribute_strategy(self, strategy: Any) -> None:
        self._made_by = strategy

    @property
    def handle(self: Any) -> Any:
        mode = one_device.current()
        if mode is None or _is_updating_one_copy(mode):
            return super().handle  # type: ignore[misc]
        if not (_is_traced_for_one(self) or runtime.is_asked_for_identity()):
            mode.first_copies_used[id(self)] = self
        return self._primary.handle

    def _get(self: Any) -> Any:
        return self._primary if _is_traced_for_one(self) else super()._get()  # type: ignore[misc]

    @autograph.unconverted
    def __getitem__(self, index: Any) -> Any:
        """TensorFlow's slice is of one copy, and an assignment to it would reach no other."""
        return tf.Variable.__getitem__(self, index)

    @autograph.unconverted
    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self), indices, name=name)

    @autograph.unconverted
    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        return tf.gather_nd(tf.convert_to_tensor(self), indices, name=name)

    @added
    def read_value_no_copy(self: Any) -> tf.Tensor:
        return self.read_value()

    def set_shape(self: Any, shape: Any) -> None:
        for copy in self.values:
            copy.set_shape(shape)


class _AllCopies(VirtualVariable):
    """A mirrored variable on which every kind of write is a read and an assignment."""

    def __init__(self, variable: Any) -> None:
        super().__init__(variable._primary, variable.shape, variable.name)
        self._mirrored = variable

    def read(self) -> tf.Tensor:
        return self._mirrored.read_value()

    def write(self, value: tf.Tensor) -> None:
        variable = self._mirrored
        if variable._is_mirrored() or variable.aggregation.name != "SUM":
            is_first, others = True, value
        else:  # The copies add up to the value. TensorFlow would divide it, and round.
            is_first = distribute.is_first_worker(variable.distribute_strategy.extended)
            others = tf.zeros_like(value)
        for at, copy in enumerate(variable.values):
            copy.assign(value if is_first and not at else others)


def _call(variable: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Calls one of a plain variable's methods on the copies that the running code stands for."""
    if _is_traced_for_one(variable):
        return getattr(variable._primary, name)(*args, **kwargs)
    mode, strategy = one_device.current(), variable.distribute_strategy
    stock = super(_Mirrored, variable)
    if distribute.in_replica_of(strategy) or _is_updating_one_copy(mode):
        is_aggregated = variable._is_mirrored() and variable.aggregation.name != "NONE"
        is_local = name in _OTHER_WRITES and not (is_aggregated and hasattr(tf.Variable, name))
        return getattr(variable._get() if is_local else stock, name)(*args, **kwargs)
    is_plain_write = name in _OTHER_WRITES or (mode is not None and name not in _READS)
    owner = _AllCopies(variable) if is_plain_write else stock
    is_updating = distribute_lib.get_update_replica_id() is not None
    with one_device.across_replicas(strategy) if is_updating else contextlib.nullcontext():
        result = getattr(owner, name)(*args, **kwargs)
    is_written = isinstance(result, tf.distribute.DistributedValues) and tf.executing_eagerly()
    return variable if result is owner or is_written else result


def _method(name: str) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, name, args, kwargs)

    method.__name__ = name
    return autograph.unconverted(added(method) if name in _OTHER_WRITES else method)


for _name in (*_READS, *_ASSIGNMENTS, *_SCATTERS, *_OTHER_WRITES):
    setattr(_Mirrored, _name, _method(_name))
for _kind in (int, float, complex):
    setattr(_Mirrored, f"__{_kind.__name__}__", added(lambda self, kind=_kind: kind(self.numpy())))


def _is_traced_for_one(variable: Any) -> bool:
    return not tf.executing_eagerly() and one_device.is_tracing(variable.distribute_strategy)


def _is_updating_one_copy(mode: one_device.OneDevice | None) -> bool:
    """The default strategy's `update` puts the variable where a mirrored one's puts an index."""
    is_traced = mode is not None and mode.is_traced
    return not is_traced and isinstance(distribute_lib.get_update_replica_id(), int)


class _ListsMirroredVariables:
    """For a ConcreteFunction."""

    @property
    def variables(self) -> tuple[Any, ...]:
        return _each_once(super().variables)  # type: ignore[misc]

    @property
    def trainable_variables(self) -> tuple[Any, ...]:
        return _each_once(super().trainable_variables)  # type: ignore[misc]


def _each_once(copies: Iterable[Any]) -> tuple[Any, ...]:
    pairs = ((x, func_graphs.container_of(x)) for x in copies)
    found = (whole if isinstance(whole, _Mirrored) else copy for copy, whole in pairs)
    return tuple({id(x): x for x in found}.values())
