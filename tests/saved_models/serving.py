"""Opens SavedModels as plain TensorFlow does, and looks inside them."""

import collections
import pathlib

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

v1 = tf.compat.v1


class Server:
    """A model in a Session. `ops` counts what the last call ran."""

    def __init__(self, path, tags=("serve",)):
        self.session = v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            self.meta_graph = v1.saved_model.load(self.session, tags, str(path))

    def __call__(self, name="serving_default", **inputs):
        signature, metadata = self.meta_graph.signature_def[name], v1.RunMetadata()
        outputs = self.session.run(
            {key: info.name for key, info in signature.outputs.items()},
            {signature.inputs[key].name: value for key, value in inputs.items()},
            options=v1.RunOptions(output_partition_graphs=True),
            run_metadata=metadata,
        )
        self.ops = collections.Counter(n.op for g in metadata.partition_graphs for n in g.node)
        return {key: value.tolist() for key, value in outputs.items()}


def proto(path):
    return SavedModel.FromString(pathlib.Path(path, "saved_model.pb").read_bytes())


def rewrite(path, model):
    pathlib.Path(path, "saved_model.pb").write_bytes(model.SerializeToString())


def stored_ops(path):
    """Counts the ops in all of a model's graphs and functions."""
    graphs = [meta_graph.graph_def for meta_graph in proto(path).meta_graphs]
    bodies = [g.node for g in graphs] + [f.node_def for g in graphs for f in g.library.function]
    return collections.Counter(node.op for nodes in bodies for node in nodes)


def files(path):
    """The contents of every file under a directory."""
    found = (file for file in path.rglob("*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in found}


def values(outputs):
    return tf.nest.map_structure(lambda tensor: tensor.numpy().tolist(), outputs)
