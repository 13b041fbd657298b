"""Private parts of `tf.data`: the stages of a pipeline, and its graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.ops import gen_experimental_dataset_ops

from shared_vars._tf.protos import GraphDef, NodeDef

# Where stages keep the tensors that they take their rows from.
_DATA = ("_tensors", "_filenames")
_REDRAWS = ("_reshuffle_each_iteration", "_rerandomize")


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step of a pipeline, as Python built it. Looking at it copies no data.

    Attributes:
        kind: The name of its class, cut down to "Map", "Shuffle", "TensorSlice" and so on.
        inputs: The datasets that it reads.
        functions: The nodes of each function that it runs, directly or not, by name.
        captures: The tensors that each of its own functions captures, by name.
        seeds: Its two seeds, if it draws. Zeros mean that it is not seeded.
        redraws: Whether each of its iterators draws other numbers than the one before.
        data: The tensors that it holds.
    """

    kind: str
    inputs: list[Any]
    functions: dict[str, list[NodeDef]]
    captures: dict[str, list[Any]]
    seeds: list[int]
    redraws: bool
    data: list[Any]


def stage_of(dataset: Any) -> Stage:
    """The last stage of a dataset. Of one that is made in a trace, the seeds may be unknown."""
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
    seeds = [tf.get_static_value(own[name]) for name in ("_seed", "_seed2") if name in own]
    held = tf.nest.flatten([own.get(name) for name in _DATA], expand_composites=True)
    return Stage(
        kind=type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset"),
        inputs=list(dataset._inputs()),
        functions=functions,
        captures=captures,
        seeds=[int(seed) for seed in seeds if seed is not None],
        redraws=any(own.get(name) for name in _REDRAWS),
        data=[tensor for tensor in held if isinstance(tensor, tf.__internal__.EagerTensor)],
    )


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


def split_for_replicas(batches: Any, distributed: Any) -> Any:
    """Each batch cut into a share for every replica of a distributed dataset's strategy."""
    return distribute._LegacyRebatchDataset(batches, distributed._strategy.num_replicas_in_sync)
