"""Private modules of TensorFlow, for features that subclass or drive its machinery."""

from tensorflow.python.distribute import distribute_lib, values
from tensorflow.python.eager import context, lift_to_graph, record
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import auto_control_deps_utils, func_graph
from tensorflow.python.ops import control_flow_v2_func_graphs, resource_variable_ops
from tensorflow.python.training.saving import saveable_object
from tensorflow.python.util import dispatch

__all__ = [
    "auto_control_deps_utils",
    "context",
    "control_flow_v2_func_graphs",
    "dispatch",
    "distribute_lib",
    "func_graph",
    "function_context",
    "lift_to_graph",
    "record",
    "resource_variable_ops",
    "saveable_object",
    "values",
]
