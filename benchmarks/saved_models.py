"""Loaded and served SavedModels, merged against stock and frozen, at batch 1."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness, models
from shared_vars import __main__ as command_line

v1 = tf.compat.v1

_MODELS = {
    "200 dense layers": models.dense_stack,
    "MobileNetV2": models.mobilenet,
    "transformer": models.transformer,
}
_SIGNATURE = "serving_default"

Call = Callable[[], np.ndarray]


def rows() -> Iterator[harness.Row]:
    tf.get_logger().setLevel("ERROR")  # Sessions and freezing warn that they are deprecated.
    for name, build in _MODELS.items():
        for against, calls in _cases(build()).items():
            yield from _compare(name, against, calls)


def _compare(model: str, against: str, calls: dict[str, Call]) -> Iterator[harness.Row]:
    expected = calls["stock"]()
    for call in calls.values():
        np.testing.assert_allclose(call(), expected, rtol=1e-4, atol=1e-5)
    samples = harness.interleave(calls, 21)
    stock = samples.pop("stock")
    for name, seconds in samples.items():
        yield harness.Row(f"{model}: {name} against {against}", stock, seconds)


def _cases(model: keras.Model) -> dict[str, dict[str, Call]]:
    """For each way to run a model, the stock call and those to compare with it."""
    x = np.random.default_rng(0).random((1, *model.input_shape[1:]), np.float32)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        source, merged = os.path.join(directory, "source"), os.path.join(directory, "merged")
        model.export(source)
        args = command_line.parse_flags(["shared-vars", "merge", source, merged, "--noverify"])
        if command_line.main(args):
            raise RuntimeError("The merge failed.")
        stock = _Server.load(source)
        frozen = stock.frozen()
        return {
            "`tf.saved_model.load`": {
                "stock": _signature_call(tf.saved_model.load(source), x),
                "`shared_vars.load`": _signature_call(shared_vars.load(source), x),
                "frozen": frozen.function_call(x),
            },
            "the source in a Session": {
                "stock": stock.call(x),
                "merged": _Server.load(merged).call(x),
                "frozen": frozen.call(x),
            },
        }


def _signature_call(loaded: Any, x: np.ndarray) -> Call:
    tensor = tf.constant(x)
    return lambda: loaded.signatures[_SIGNATURE](tensor)["output_0"].numpy()


class _Server(NamedTuple):
    session: Any
    feed: str
    fetch: str

    @classmethod
    def load(cls, directory: str) -> _Server:
        session = v1.Session(graph=tf.Graph())
        with session.graph.as_default():
            signature = v1.saved_model.load(session, ["serve"], directory).signature_def[_SIGNATURE]
        (feed,), (fetch,) = signature.inputs.values(), signature.outputs.values()
        return cls(session, feed.name, fetch.name)

    def frozen(self) -> _Server:
        graph_def = v1.graph_util.convert_variables_to_constants(
            self.session, self.session.graph_def, [self.fetch.partition(":")[0]]
        )
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        return _Server(v1.Session(graph=graph), self.feed, self.fetch)

    def call(self, x: np.ndarray) -> Call:
        return lambda: self.session.run(self.fetch, {self.feed: x})

    def function_call(self, x: np.ndarray) -> Call:
        """The graph as a concrete function, which is how TensorFlow 2 runs a frozen model.

        A signature is a concrete function too, so all sides have TensorFlow's dispatch.
        """
        graph_def, tensor = self.session.graph_def, tf.constant(x)
        wrapped = v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
        function = wrapped.prune(self.feed, self.fetch)
        return lambda: function(tensor).numpy()
