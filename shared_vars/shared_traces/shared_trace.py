"""One trace of a step, which any replica can call with its own arguments and variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars import optimized_once
from shared_vars._tf import func_graphs, trace_caches
from shared_vars._tf.function_calls import Function
from shared_vars.optimizers import joint_updates
from shared_vars.shared_traces import op_checks
from shared_vars.shared_traces.arguments import Arguments
from shared_vars.shared_traces.hooks import AnyReplica
from shared_vars.shared_traces.refusal import CannotShare


class SharedTrace:
    """Traces `fn`, in a replica's thread.

    Args:
        strategy: The strategy.
        fn: The step.
        arguments: Its arguments.
        example: The replica whose arguments give the trace its shapes.
        xla: Whether to compile the trace, if it suits XLA. `compiled` then says so.

    Raises:
        CannotShare: The trace would not be right for every replica.
    """

    def __init__(
        self,
        strategy: Any,
        fn: Callable[..., Any],
        arguments: Arguments,
        example: int,
        *,
        xla: bool,
    ) -> None:
        self._strategy, self._arguments = strategy, arguments
        devices = [tf.DeviceSpec.from_string(x) for x in strategy.extended.worker_devices]
        # The trace is made as a replica that is not on the host. Its ops can then be told, by
        # their device, from those that the step places on the host on purpose.
        self._traced_replica = max(
            at for at, x in enumerate(devices) if (x.device_type, x.device_index) != ("CPU", 0)
        )
        self._device_eraser = _DeviceEraser(devices[self._traced_replica])
        # A nested function captures that replica's variables, so it must serve no other caller.
        with trace_caches.kept_apart(devices[self._traced_replica]):
            graph = func_graphs.trace("replica_step", lambda: self._trace(fn, example))
        for op in graph.get_operations():
            if self._device_eraser.covers(op.device):
                func_graphs.clear_device(op)

        self._captures = [x for x, inner in graph.captures if inner.op.type == "Placeholder"]
        captured = [inner for _, inner in graph.captures if inner.op.type == "Placeholder"]
        graph.inputs = [*self._inputs, *captured]
        self._copies = self._copies_of_captures()
        pairs = list(zip(self._captures, captured))
        ops = op_checks.check_ops(graph, strategy)
        op_checks.check_deferred(self._deferred, pairs, self._ops)
        common = [inner for outer, inner in pairs if id(outer) not in self._copies]
        op_checks.check_shared_resources(common)

        read_only = [at for at, x in enumerate(graph.inputs) if op_checks.is_only_read(x)]
        function, names = Function(graph, read_only), strategy.extended.worker_devices
        # XLA takes only the variables of its own device.
        self.compiled = xla and optimized_once.suit_xla(ops) and not any(map(_is_resource, common))
        if self.compiled:
            self._functions = [optimized_once.compiled(function)] * len(names)
        else:
            self._functions = optimized_once.for_each(names, function, ops)
        self._updates = [deferred.update for deferred in self._deferred]

    def call(self, index: int) -> Any:
        """Does in the running replica what `fn` would, and returns its result."""
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        inputs = [number, *self._arguments.tensors(index)]
        for capture in self._captures:
            copies = self._copies.get(id(capture))
            if copies is not None:
                func_graphs.watch(copies[index])
            inputs.append(capture if copies is None else copies[index].handle)
        outputs = iter(self._functions[index](inputs))
        result, submitted = tf.nest.map_structure(
            lambda leaf: self._rebuilt(leaf, outputs), self._results
        )
        for update, tensors in zip(self._updates, submitted):
            joint_updates.submit(update, tensors)
        return result

    def _trace(self, fn: Callable[..., Any], example: int) -> list[Any]:
        graph = self._graph = tf.compat.v1.get_default_graph()
        graph.serves_one_caller = True  # Collectives then take their group key from the caller.
        graph.serves_every_replica = self._arguments.are_alike()  # They then check no sizes.
        number = tf.compat.v1.placeholder(tf.int32, [], "replica_id")
        self._inputs = [number]
        for tensor in self._arguments.tensors(example):
            self._inputs.append(tf.compat.v1.placeholder(tensor.dtype, tensor.shape, "argument"))
            func_graphs.copy_handle_data(tensor, self._inputs[-1])
        args, kwargs = self._arguments.filled(example, self._inputs[1:])

        context = AnyReplica(self._strategy, self._traced_replica, number)

        creator = tf.variable_creator_scope(context.create_variable)
        with context, graph.device(self._device_eraser), creator:
            result = fn(*args, **kwargs)
        if context.refusal:
            raise context.refusal
        self._deferred, self._ops = context.deferred, graph.get_operations()
        self._results = result, [deferred.tensors for deferred in context.deferred]
        leaves = tf.nest.flatten(self._results)
        outputs = [x for leaf in leaves for x in _parts(leaf) if self._is_traced_here(x)]
        return outputs or [number]  # A RemoteCall must return something.

    def _is_traced_here(self, value: Any) -> bool:
        return tf.is_symbolic_tensor(value) and value.graph is self._graph

    def _rebuilt(self, leaf: Any, outputs: Any) -> Any:
        parts = _parts(leaf)
        if not any(map(self._is_traced_here, parts)):
            return leaf
        parts = [next(outputs) if self._is_traced_here(x) else x for x in parts]
        return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)

    def _copies_of_captures(self) -> dict[int, Sequence[Any]]:
        """By a captured handle's id, the variable that each replica uses in its place."""
        tokens = func_graphs.ordering_tokens(self._strategy.extended)
        copies: dict[int, Sequence[Any]] = {id(tokens[self._traced_replica].handle): tokens}
        for handle in self._captures:
            variable = func_graphs.variable_of(handle)
            if variable is not None:
                values = variable.values
                if variable.distribute_strategy is not self._strategy:
                    raise CannotShare(f"{variable.name} belongs to another strategy")
                if values[self._traced_replica].handle is not handle:
                    raise CannotShare(f"it uses one particular copy of {variable.name}")
                copies[id(handle)] = values
            elif _is_resource(handle) and id(handle) not in copies and self._may_be_a_copy(handle):
                raise CannotShare("it uses a resource that may be one replica's own")
        return copies

    def _may_be_a_copy(self, handle: Any) -> bool:
        return self._device_eraser.covers(handle.device)


def _is_resource(tensor: Any) -> bool:
    return tensor.dtype == tf.resource


def _parts(leaf: Any) -> list[Any]:
    """The tensors of one of a step's results."""
    if isinstance(leaf, tf.Variable):
        if isinstance(leaf, tf.distribute.DistributedValues):
            return []
    elif leaf is None or isinstance(leaf, (bool, str)):
        return []
    elif isinstance(leaf, (tf.Tensor, tf.__internal__.CompositeTensor)):
        parts = tf.nest.flatten(leaf, expand_composites=True)
        if func_graphs.mask_of(leaf) is None and all(x.dtype != tf.resource for x in parts):
            return parts
    raise CannotShare(f"it returns a {type(leaf).__name__} that a function cannot return")


class _DeviceEraser:
    """A device function that removes one device from ops, so that they run on their caller's."""

    def __init__(self, device: tf.DeviceSpec) -> None:
        self._suffix = f"/device:{device.device_type}:{device.device_index}"

    def covers(self, device: str) -> bool:
        return device.endswith(self._suffix)

    def __call__(self, op: Any) -> str:
        return "" if self.covers(op.device) else op.device
