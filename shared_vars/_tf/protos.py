"""TensorFlow's protocol buffers, some of which have no public name."""

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

__all__ = ["AttrValue", "FunctionDef", "GraphDef", "NodeDef"]
