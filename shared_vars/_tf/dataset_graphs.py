"""Private parts of `tf.data`: the stages of a pipeline, and its graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gen_experimental_dataset_ops

from shared_vars._tf.protos import GraphDef, NodeDef

# Where stages keep the tensors that they take their rows from.
_DATA = ("_tensors", "_filenames")


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step of a pipeline, as Python built it. Looking at it copies no data.

    Attributes:
        kind: The name of its class, cut down to "Map", "Shuffle", "TensorSlice" and so on.
        inputs: The datasets that it reads.
        functions: The nodes of each function that it runs, directly or not, by name.
        captures: The tensors that each of its own functions captures, by name.
        settings: The tensors among its arguments, such as "batch_size".
        data: The tensors that it takes its rows from.
        map_function: For a map, its concrete function, from flat tensors to flat tensors.
        may_race: Whether it may have been told to give its elements as they become ready.
    """

    kind: str
    inputs: list[Any]
    functions: dict[str, list[NodeDef]]
    captures: dict[str, list[Any]]
    settings: dict[str, Any]
    data: list[Any]
    map_function: Any
    may_race: bool

    @property
    def nodes(self) -> list[NodeDef]:
        return [node for function in self.functions.values() for node in function]

    @property
    def captured(self) -> list[Any]:
        return [tensor for tensors in self.captures.values() for tensor in tensors]

    @property
    def seeds(self) -> list[int]:
        """Its two seeds, if it draws. Zeros mean that it is not seeded."""
        return [int(self.settings[name]) for name in ("seed", "seed2") if name in self.settings]


def stage_of(dataset: Any) -> Stage:
    """The last stage of a dataset that was made eagerly."""
    for wrapped in ("_impl", "_dataset"):  # Readers and adapters only stand for another dataset.
        inner = vars(dataset).get(wrapped)
        if inner is not None and getattr(inner, "_variant_tensor", None) is dataset._variant_tensor:
            return stage_of(inner)
    own = vars(dataset)
    functions, captures = {}, {}
    for member in own.values():
        if isinstance(member, structured_function.StructuredFunctionWrapper):
            captures[member.function.function_def.signature.name] = member.function.captured_inputs
            called = member.function.graph.as_graph_def().library.function
            for function in (member.function.function_def, *called):
                functions[function.signature.name] = list(function.node_def)
    held = tf.nest.flatten([own.get(name) for name in _DATA], expand_composites=True)
    kind = type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")
    return Stage(
        kind=kind,
        inputs=list(dataset._inputs()),
        functions=functions,
        captures=captures,
        settings={name.lstrip("_"): x for name, x in own.items() if isinstance(x, tf.Tensor)},
        data=[tensor for tensor in held if isinstance(tensor, tf.Tensor)],
        map_function=getattr(own.get("_map_func"), "function", None),
        may_race=kind.startswith("Parallel") and own.get("_deterministic", "false") == "false",
    )


def reads_state(node: NodeDef) -> bool:
    """Whether an op's results depend on more than its inputs and the functions that it calls."""
    op = op_def_registry.get(node.op)
    if op is None:
        return False  # It is a function, whose nodes speak for themselves.
    only_calls = "Dataset" not in node.op and any("func" in attr.type for attr in op.attr)
    return op.is_stateful and bool(op.output_arg) and not only_calls


def tables_of(stage: Stage) -> list[tuple[Any, Any]] | None:
    """The keys and values of each lookup table that a stage captures. None if they cannot be read.

    A handle does not say its table's dtypes, and to ask for the wrong ones ends the process.
    """
    handles = [x for x in stage.captured if x.dtype == tf.resource]
    handles = [x for x in handles if b"LookupInterface" in serialized(x)]
    lookups = [node for node in stage.nodes if node.op == "LookupTableFindV2"]
    dtypes = {(node.attr["Tin"].type, node.attr["Tout"].type) for node in lookups}
    if handles and (len(dtypes) != 1 or len(lookups) < len(handles)):
        return None
    with tf.device("CPU:0"):
        return [
            tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            for handle in handles
            for keys, values in dtypes
        ]


def graph_of(dataset: Any) -> GraphDef:
    """The whole pipeline, with a copy of its data."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    return GraphDef.FromString(dataset._as_serialized_graph(external_state_policy=ignore).numpy())


def serialized(handle: Any) -> bytes:
    """A resource's handle as a `TensorProto`, by which this process finds the resource again."""
    with tf.device("CPU:0"):
        return tf.io.serialize_tensor(handle).numpy()


def from_graph(graph: Any, element_spec: Any) -> Any:
    """The dataset that a serialized `graph_of` stands for."""
    variant = gen_experimental_dataset_ops.dataset_from_graph(graph)
    return dataset_ops._VariantDataset(variant, element_spec)
