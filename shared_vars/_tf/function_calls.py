"""Private ways to call functions: a FuncGraph with any inputs, a tf.function with other types."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    function_type_utils,
)
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import handle_data_util

from shared_vars._tf.classes import require
from shared_vars._tf.protos import AttrValue, FunctionDef


def clone(fn: Any, body: Callable[..., Any], input_signature: Sequence[Any] | None) -> Any:
    """A tf.function with the options of `fn`, and another body and signature."""
    other = fn._clone(body)
    require(other, "_function_type", "_default_values")
    other._function_type, other._default_values = function_type_utils.make_function_type(
        body, input_signature
    )
    return other


def signature_arguments(fn: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """A call's value for each entry of a tf.function's `input_signature`, defaults included."""
    names = list(fn.function_type.parameters)[: len(fn.input_signature)]
    given = fn.function_type.bind(*args, **kwargs).arguments
    if given.keys() - names:
        raise TypeError(
            f"{fn.__name__} takes only the {len(names)} arguments of its input_signature."
        )
    return tuple(given[name] if name in given else fn._default_values[name] for name in names)


def traced_once(fn: Callable[..., Any], *specs: Any) -> Any:
    """A concrete function of `fn`, which makes no variables that its caller would have to see."""
    with tf.device(None):
        return tf.function(lambda *args: fn(*args), autograph=False).get_concrete_function(*specs)


def call_flat(concrete: Any, tensors: Sequence[Any]) -> Any:
    """Calls a concrete function, without the time that it takes to check its arguments."""
    return concrete._call_flat(list(tensors), concrete.captured_inputs)


def run_traced(fn: Callable[[], Any]) -> Any:
    """Runs `fn` once, as a graph."""
    return call_flat(traced_once(fn), [])


class Function:
    """A FuncGraph that can be called from any device, with any tensors for its captures.

    Args:
        graph: The graph.
        read_only: The indices of the resources among its inputs that it does not change.
    """

    def __init__(self, graph: Any, read_only: Collection[int]) -> None:
        self._graph, self._read_only = graph, sorted(read_only)
        name = f"__inference_{graph.name}_{ops.uid()}"
        self._function = atomic_function.from_func_graph(name, graph, {})

    def definitions(self) -> list[FunctionDef]:
        """The function, and then those that it calls."""
        return [function.definition for function in (self._function, *self._function.children)]

    def run_as(self, definition: FunctionDef) -> Function:
        """The same function with another body, which may call this one or what this one calls."""
        runtime, former = context.context(), self._function
        runtime.add_function_def(definition)
        other = copy.copy(self)
        other._function = atomic_function.AtomicFunction(
            definition.signature.name,
            runtime,
            former.function_type,
            [former, *former.children],
            former.call_options,
            self._graph,
        )
        return other

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        caller = tf.compat.v1.get_default_graph()
        caller._add_function_recursive(self._function)
        if not self._graph.saveable:
            caller.mark_as_unsaveable(self._graph.saving_errors)
        call = atomic_function.partitioned_call_op(
            self._function.name,
            inputs,
            self._function.call_options.is_stateful,
            [output.dtype.as_datatype_enum for output in self._graph.outputs],
            context.context().function_call_options.config_proto_serialized,
        )
        read_only = AttrValue(list=AttrValue.ListValue(i=self._read_only))
        call._set_attr(auto_control_deps_utils.READ_ONLY_RESOURCE_INPUTS_ATTR, read_only)
        call._gradient_function = self._gradient
        for traced, output in zip(self._graph.outputs, call.outputs):
            output.set_shape(traced.shape)
            handle_data_util.copy_handle_data(traced, output)
        return list(call.outputs)

    def _gradient(self, call: Any, *gradients: Any) -> Any:
        return self._differentiable._get_gradient_function()(call, *gradients)

    @functools.cached_property
    def _differentiable(self) -> Any:
        return concrete_function.ConcreteFunction.from_func_graph(self._graph, None, {})
