"""Runs Grappler on one function, ahead of the runtime."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.eager import context
from tensorflow.python.grappler import cluster, tf_optimizer

from shared_vars._tf.protos import FunctionDef

_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:1"


def usual_config() -> tf.compat.v1.ConfigProto:
    """The options with which the runtime would optimize a function now."""
    serialized = context.context().function_call_options.config_proto_serialized
    return tf.compat.v1.ConfigProto.FromString(serialized)


def optimized_for_cpu(function: FunctionDef, callees: Iterable[FunctionDef]) -> FunctionDef:
    """A `_noinline` function as Grappler leaves it on a CPU.

    Grappler gets it as the callee of a graph, and so keeps its signature and its side effects.
    """
    model = tf.compat.v1.MetaGraphDef()
    graph, signature = model.graph_def, function.signature
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    graph.library.function.extend([function, *callees])
    for member in graph.library.function:
        member.attr["_nospecialize"].b = True  # So the result calls no function that is new.
    for node in graph.library.function[0].node_def:
        node.device = node.device or _DEVICE  # Ops are fused only where the device is known.
    call = graph.node.add(name="call", op=signature.name)
    for at, argument in enumerate(signature.input_arg):
        fed = graph.node.add(name=f"input_{at}", op="Placeholder")
        fed.attr["dtype"].type = argument.type
        fed.attr["shape"].shape.unknown_rank = True
        call.input.append(fed.name)
    model.collection_def["train_op"].node_list.value.append(call.name)

    config = usual_config()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    cpu = device_properties_pb2.NamedDevice(name=_DEVICE, properties={"type": "CPU"})
    result = tf_optimizer.OptimizeGraph(
        config, model, verbose=False, cluster=cluster.Cluster(devices=[cpu])
    )
    optimized = next(x for x in result.library.function if x.signature.name == signature.name)
    for node in optimized.node_def:
        if node.device == _DEVICE:
            node.device = ""
    return optimized
