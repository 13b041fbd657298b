"""Copies ops between graphs, and makes a function of some of a graph's ops."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import c_api_util, func_graph, function_def_to_graph, ops
from tensorflow.python.framework.auto_control_deps_utils import READ_ONLY_RESOURCE_INPUTS_ATTR
from tensorflow.python.ops import handle_data_util

from shared_vars._tf.called_names import names_in
from shared_vars._tf.protos import AttrValue, FunctionDef

# These speak of the graph that the op is copied from.
_NOT_COPIED = ("_class", "_output_shapes", "_has_manual_control_dependencies")
_MUST_COMPILE = "_XlaMustCompile"


def new_graph(name: str) -> Any:
    """An empty graph that can capture tensors of the current one."""
    graph = func_graph.FuncGraph(name)
    graph._add_control_dependencies = True  # Conds and loops in it keep their effects.
    return graph


def copy_op(op: Any, inputs: Sequence[Any], device: str, **attributes: Any) -> Any:
    """An op like `op` in the current graph. It keeps the name, which errors show."""
    graph, node = tf.compat.v1.get_default_graph(), op.node_def
    node.name, node.device = graph.unique_name(node.name), device
    del node.input[:]
    for name in _NOT_COPIED:
        node.attr.pop(name, None)
    for name, value in attributes.items():
        node.attr[name].CopyFrom(value)
    for name in _names_called(op.graph, node):
        function = _function(op.graph, name)
        if isinstance(function, atomic_function.AtomicFunction):
            graph._add_function_recursive(function)
        else:
            function.add_to_graph(graph)
    if "PyFunc" in op.type:
        _keep_python_functions(op.graph, graph)
    inputs = [x if x.graph is graph else graph.capture(x) for x in inputs]
    made = ops._create_c_op(graph, node, inputs, [], op.op_def, extract_traceback=False)
    return graph._create_op_from_tf_operation(made, compute_device=False)


def _names_called(graph: Any, node: Any) -> list[str]:
    """The functions that a NodeDef calls, by an attribute or as its op."""
    op, *in_attributes = names_in(node)
    return [*in_attributes, op] if graph._is_function(op) else in_attributes


def nodes_run_by(op: Any) -> Iterator[Any]:
    """The NodeDefs of an op, and of all in the functions that it calls, at any depth."""
    unseen = [op.node_def]
    seen: set[str] = set()
    while unseen:
        node = unseen.pop()
        if not op.graph._is_function(node.op):
            yield node
        for name in sorted({*_names_called(op.graph, node)} - seen):
            seen.add(name)
            unseen += _function(op.graph, name).definition.node_def


def scope_of(op: Any) -> str:
    """The name scopes around an op, such as "model/dense", or around the op that it differentiates.

    A scope that was opened again has had a number added to its name, which this takes off.
    """
    used, scopes, plain = op.graph._names_in_use, "", []
    for name in op.name.removeprefix("gradient_tape/").split("/")[:-1]:
        numbered = re.fullmatch(r"(.+)_\d+", name)
        is_repeat = numbered and used.get((scopes + numbered[1]).lower(), 0) > 1
        plain.append(numbered[1] if numbered and is_repeat else name)
        scopes += name + "/"
    return "/".join(plain)


def _keep_python_functions(source: Any, graph: Any) -> None:
    """A `py_function` can be called only while the graph that it was made in holds it."""
    functions = getattr(source, "_py_funcs_used_in_graph", [])
    while graph.building_function:
        graph._py_funcs_used_in_graph = getattr(graph, "_py_funcs_used_in_graph", []) + functions
        graph = graph.outer_graph


def body_of(op: Any, function: Any) -> Any:
    """The graph of a function that one of `op`'s attributes names.

    A TF1 Defun keeps none, so one is made. With state it gives None, as it lists no effects.
    """
    found = _function(op.graph, function.name)
    graph = getattr(found, "graph", None)
    if graph is not None or found.definition.signature.is_stateful:
        return graph
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(found.definition)


def body_called_by_type(op: Any) -> Any:
    """As `body_of`, for an op whose type is a function's name, as a Defun's call is."""
    is_call = op.graph._is_function(op.type)
    return body_of(op, AttrValue(func={"name": op.type}).func) if is_call else None


def is_compiled_call(op: Any) -> bool:
    """Whether XLA must compile the function that `op` calls."""
    attributes = _function(op.graph, op.get_attr("f").name).definition.attr
    return any(_MUST_COMPILE in x and x[_MUST_COMPILE].b for x in (op.node_def.attr, attributes))


def _function(graph: Any, name: str) -> Any:
    while not graph._is_function(name):
        graph = graph.outer_graph
    return graph._get_function(name)


def without_names(op: Any) -> bytes:
    """An op's type, device and attributes."""
    node = op.node_def
    node.ClearField("name")
    node.ClearField("input")
    node.ClearField("experimental_debug_info")
    return node.SerializeToString(deterministic=True)


def replace_input(op: Any, old: Any, new: Any) -> None:
    for at in [at for at, x in enumerate(op.inputs) if x is old]:
        op._update_input(at, new)


def run_after(op: Any, earlier: Iterable[Any]) -> None:
    op._add_control_inputs(list(earlier))


def mark(op: Any, name: str) -> None:
    """Sets a private attribute, which `is_marked` finds in every copy of the op's graph."""
    op._set_attr(name, AttrValue(b=True))


def is_marked(op: Any, name: str) -> bool:
    return name in op.node_def.attr


class Piece:
    """Some ops of a graph as a function, which any device can call. It has no gradient.

    Args:
        body: The ops.
        inputs: The tensors that they take from the rest of the graph.
        outputs: The tensors to return.
        effects: The ops that must run even if no output needs them.
        read_only: The indices of the resources among the inputs that no op changes.
        compiled: Whether XLA compiles it, for whichever device calls it.
    """

    def __init__(
        self,
        body: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        effects: Sequence[Any],
        read_only: Collection[int],
        compiled: bool,
    ) -> None:
        graph, name = body[0].graph, f"__inference_stage_{ops.uid()}"
        with graph._c_graph.get() as c_graph:
            made = pywrap_tf_session.TF_GraphToFunction_wrapper(
                c_graph,
                name,
                False,
                [op._c_op for op in body],
                [x._as_tf_output() for x in inputs],
                [x._as_tf_output() for x in outputs],
                [],
                [op._c_op for op in effects],
                [],
                None,
                b"",
            )
        owned = c_api_util.ScopedTFFunction(made, name)
        with owned.get() as function, c_api_util.tf_buffer() as buffer:
            pywrap_tf_session.TF_FunctionToFunctionDef(function, buffer)
            definition = FunctionDef.FromString(pywrap_tf_session.TF_GetBuffer(buffer))
        definition.ClearField("arg_attr")
        for at, tensor in enumerate(inputs):
            shapes = definition.arg_attr[at].attr["_output_shapes"].list.shape
            shapes.append(tensor.shape.as_proto())
            if tensor.dtype == tf.resource:
                for held in handle_data_util.get_resource_handle_data(tensor).shape_and_type:
                    definition.signature.input_arg[at].handle_data.add(
                        dtype=held.dtype, shape=held.shape
                    )
        self._outputs = [(x.dtype, x.shape) for x in outputs]
        # Grappler would fold a stateless call on constants, with the runtime's kernels.
        definition.signature.is_stateful |= compiled
        self._read_only, self._stateful = sorted(read_only), definition.signature.is_stateful
        self._compiled = {_MUST_COMPILE: AttrValue(b=True)} if compiled else {}
        if compiled:
            definition.attr[_MUST_COMPILE].b = definition.attr["_noinline"].b = True
        runtime = context.context()
        runtime.add_function_def(definition)
        options = atomic_function.CallOptions(is_stateful=self._stateful)
        self._function = atomic_function.AtomicFunction(name, runtime, None, _called(body), options)

    def call(self, inputs: Sequence[Any]) -> Any:
        """The op that calls it, in the current graph."""
        caller = tf.compat.v1.get_default_graph()
        caller._add_function_recursive(self._function)
        inputs = [tf.convert_to_tensor(x) for x in inputs]
        config = context.context().function_call_options.config_proto_serialized
        attributes = {
            "f": AttrValue(func={"name": self._function.name}),
            "Tin": AttrValue(list={"type": [x.dtype.as_datatype_enum for x in inputs]}),
            "Tout": AttrValue(list={"type": [x.as_datatype_enum for x, _ in self._outputs]}),
            "config_proto": AttrValue(s=config),
            READ_ONLY_RESOURCE_INPUTS_ATTR: AttrValue(list={"i": self._read_only}),
            # Inferring the body's shapes again takes time, and knows less than the graph that the
            # ops come from. Some ops fail on that.
            "_disable_call_shape_inference": AttrValue(b=True),
            **self._compiled,
        }
        kind = "StatefulPartitionedCall" if self._stateful else "PartitionedCall"
        call = caller.create_op(
            kind, inputs, [x for x, _ in self._outputs], name=kind, attrs=attributes
        )
        call._gradient_function = _no_gradient
        for (_, shape), output in zip(self._outputs, call.outputs):
            output.set_shape(shape)
        orderer = getattr(caller, "experimental_acd_manager", None)
        if self._stateful and orderer and all(x.dtype != tf.resource for x in inputs):
            orderer.run_independently(call)  # Or each device would wait for the one before.
        return call


def _no_gradient(call: Any, *gradients: Any) -> Any:
    raise LookupError(
        "A partitioned function has no gradient. Open the GradientTape inside the function."
    )


def traced(fn: Any, specs: Sequence[tf.TensorSpec]) -> Any:
    """The graph of a function that captures nothing and has no effects."""
    graph = func_graph.FuncGraph("expansion")
    with graph.as_default(), graph.device(None):
        graph.inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in specs]
        graph.outputs = list(fn(*graph.inputs))
    return graph


def variable_spec(handle: Any) -> tf.TensorSpec | None:
    """The dtype and shape of the variable behind a handle, if the handle tells them."""
    held = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return (
        tf.TensorSpec(held[0].shape, held[0].dtype)
        if len(held) == 1 and handle.dtype == tf.resource
        else None
    )


def _called(body: Sequence[Any]) -> list[Any]:
    """The functions that some ops may call, at any depth."""
    graph = body[0].graph
    calls = any(x.type in ("func", "list(func)") for op in body for x in op.op_def.attr)
    calls = calls or any(graph._is_function(op.type) for op in body)
    return list(graph._functions.values()) if calls else []


def position(op: Any) -> int:
    """Grows with each op that is made in a graph."""
    return op._id
