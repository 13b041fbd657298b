"""Rebuilds a pipeline so that its draws follow from one seed, and none of its stages races.

A dataset cannot be changed once it is made, so this edits a copy of its graph.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import dataset_graphs
from shared_vars._tf.called_names import names_in
from shared_vars._tf.protos import GraphDef, NodeDef
from shared_vars.input import survey
from shared_vars.input.survey import Survey

_LARGEST_GRAPH = 2**31 - 2**24
_HAS_SEED_GENERATOR = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2", "RandomDatasetV2")
# The seeds of shuffles that keep one order, by the name of TensorFlow's generator. Two datasets
# that `take` and `skip` from such a shuffle must both see that order.
_kept_seeds: dict[str, list[int]] = {}


def reseeded(dataset: Any, found: Survey, seed: int, *, keep_seeds: bool) -> Any:
    """A dataset that gives the same rows in every process that passes the same `seed`.

    Each pass over it draws anew. With `keep_seeds`, draws that have seeds of their own keep them.
    """
    unseeded = not keep_seeds or [0, 0] in found.seeds
    too_large = sum(map(_bytes_in, found.data)) > _LARGEST_GRAPH
    if unseeded and too_large:
        raise ValueError(
            "The workers must shuffle this dataset alike, but it holds over 2 GB, which is too "
            "much to seed afterwards. Call `keras.utils.set_random_seed` with the same number on "
            "every worker before making it."
        )
    if not unseeded and (too_large or not found.may_race):
        return dataset
    graph = dataset_graphs.graph_of(dataset)
    _keep_captures(graph, dataset)
    raced = _stop_races(graph)
    draws = list(_open_draws(graph, found, keep_seeds))
    if not raced and not draws:
        return dataset
    _run_draws_in_turn(graph, found)
    _set_seeds([draw for draw in draws if draw.kept_as], seed)
    lock = threading.Lock()

    def graph_for(pass_seed: Any) -> bytes:
        with lock:
            _set_seeds([draw for draw in draws if not draw.kept_as], int(pass_seed))
            return graph.SerializeToString()

    # The graph's handles and Python functions last only as long as the original does.
    graph_for.original = dataset  # type: ignore[attr-defined]
    spec = dataset.element_spec
    if all(draw.kept_as for draw in draws):
        rebuilt = dataset_graphs.from_graph(graph_for(0), spec)
        rebuilt.shared_vars_original = dataset
        return rebuilt.with_options(dataset.options())

    @tf.autograph.experimental.do_not_convert
    def one_pass(pass_seed: tf.Tensor) -> Any:
        serialized = tf.numpy_function(graph_for, [pass_seed], tf.string)
        return dataset_graphs.from_graph(tf.reshape(serialized, []), spec)

    rebuilt = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    rebuilt = rebuilt.flat_map(one_pass)
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        rebuilt = rebuilt.apply(tf.data.experimental.assert_cardinality(dataset.cardinality()))
    return rebuilt.with_options(dataset.options())


class _Draw:
    """A node that draws, changed so that its seeds can be set.

    Attributes:
        kept_as: For a shuffle that keeps one order, its name in this process. Otherwise "".
    """

    def __init__(self, node: NodeDef, nodes: Any, output: str) -> None:
        self._node, self._constants, self.kept_as = node, [], ""
        for at in survey.seed_inputs(node):
            self._constants.append(_constant(nodes, f"{node.name}/shared_seed_{at}", 0))
            node.input[at] = self._constants[-1].name + (output and ":output:0")
        if node.op in _HAS_SEED_GENERATOR:
            at = max(at for at, name in enumerate(node.input) if not name.startswith("^"))
            generator = survey.source_of(node, at, nodes)
            if generator is not None and generator.op == "Const":
                changes = (flag.b for key, flag in node.attr.items() if "each_iteration" in key)
                if not any(changes):
                    self.kept_as = generator.attr["value"].tensor.resource_handle_val[0].name
                # The old generator would ignore the new seeds.
                fresh = nodes.add(name=f"{node.name}/shared_generator", op="DummySeedGenerator")
                node.input[at] = fresh.name

    def set_seeds(self, seeds: list[int]) -> None:
        for constant, seed in zip(self._constants, seeds):
            constant.attr["value"].tensor.int64_val[:] = [seed]
        if not self._constants:
            self._node.attr["seed"].i, self._node.attr["seed2"].i = seeds


def _set_seeds(draws: list[_Draw], seed: int) -> None:
    source = random.Random(seed)
    for draw in draws:
        seeds = [source.randrange(1, 2**31) for _ in range(2)]
        draw.set_seeds(_kept_seeds.setdefault(draw.kept_as, seeds) if draw.kept_as else seeds)


def _open_draws(graph: GraphDef, found: Survey, keep_seeds: bool) -> Iterator[_Draw]:
    """The draws that need seeds, in an order that does not depend on any function's name."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    pending = [(graph.node, "")]
    for nodes, function in pending:
        for node in list(nodes):
            called = sorted((key, value.func.name) for key, value in node.attr.items())
            names = [*(name for _, name in called), *names_in(node)]
            pending += [(bodies.pop(name), name) for name in names if name in bodies]
            wanted = survey.draws(node) and (not function or function in found.functions)
            if wanted and not (keep_seeds and any(survey.seeds_of(node, nodes))):
                yield _Draw(node, nodes, function)


def _stop_races(graph: GraphDef) -> bool:
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    racing = [node for nodes in bodies for node in nodes if survey.races(node)]
    for node in racing:
        if "sloppy" in node.attr:
            node.attr["sloppy"].b = False
        else:
            node.attr["deterministic"].s = b"true"
    return bool(racing)


def _run_draws_in_turn(graph: GraphDef, found: Survey) -> None:
    """Calls of a function that run side by side would take its random numbers in any order."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}

    def has_draws(node: NodeDef) -> bool:
        called = (bodies[name] for name in names_in(node) if name in found.functions)
        return "seed2" in node.attr or any(has_draws(each) for body in called for each in body)

    for node in list(graph.node):
        if node.op.startswith(("ParallelMap", "ParallelInterleaveDatasetV4")) and has_draws(node):
            node.input[-1] = _constant(graph.node, f"{node.name}/one_call", 1).name


def _keep_captures(graph: GraphDef, dataset: Any) -> None:
    """Points functions back at their own variables and tables, of which the graph has copies."""
    captures, pending = {}, [dataset]
    while pending:
        stage = dataset_graphs.stage_of(pending.pop())
        captures.update(stage.captures)
        pending += stage.inputs
    for node in list(graph.node):
        functions = [value.func.name for value in node.attr.values() if value.func.name]
        if len(functions) != 1:
            continue
        first = 1 + (len(node.attr["Tstate"].list.type) if "Tstate" in node.attr else 0)
        for at, tensor in enumerate(captures.get(functions[0], ()), first):
            if tensor.dtype == tf.resource:
                handle = graph.node.add(name=f"{node.name}/handle_{at}", op="Const")
                handle.attr["dtype"].type = tf.resource.as_datatype_enum
                handle.attr["value"].tensor.ParseFromString(dataset_graphs.serialized(tensor))
                node.input[at] = handle.name


def _constant(nodes: Any, name: str, value: int) -> NodeDef:
    node = nodes.add(name=name, op="Const")
    node.attr["dtype"].type = tf.int64.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    return node


def _bytes_in(tensor: Any) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64) + 5))
    return tensor.shape.num_elements() * tensor.dtype.size
