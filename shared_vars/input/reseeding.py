"""Rebuilds a pipeline so that its draws follow from one seed, and none of its stages races.

Workers then read the same batches, and need not be sent the chief's. A dataset cannot be changed
once it is made, so this edits a copy of its graph.
"""

from __future__ import annotations

import random
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from shared_vars._tf import dataset_graphs
from shared_vars._tf.called_names import names_in
from shared_vars._tf.dataset_graphs import Stage
from shared_vars._tf.protos import GraphDef, NodeDef
from shared_vars.input import survey

_LARGEST_GRAPH = 2**31 - 2**24
_SEEDED_BY_INPUTS = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDataset")
_HAS_SEED_GENERATOR = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2", "RandomDatasetV2")
_SHIFT = 1_000_003  # Programs often give their draws consecutive seeds.
# The seeds of shuffles that keep one order, by the name of TensorFlow's generator. Two datasets
# that `take` and `skip` from such a shuffle must both see that order.
_kept_seeds: dict[str, list[int]] = {}
# What each copy needs: a graph's handles and Python functions last only as long as the original.
_originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def can_copy(arrays: Iterable[Any]) -> bool:
    """Whether a pipeline with these arrays fits in a graph."""
    return sum(map(_bytes_in, arrays)) <= _LARGEST_GRAPH


def reseeded(dataset: Any, seed: int, *, keep_seeds: bool, shifts: Mapping[str, int]) -> Any:
    """A dataset that should give the same rows in every process that passes the same `seed`.

    Each pass over it draws anew.

    Args:
        dataset: The original, which is returned if it needs no change or is too large to copy.
        seed: The source of all new seeds.
        keep_seeds: Whether shuffles that have seeds of their own keep them.
        shifts: The functions that should instead draw other numbers in each process, with a number
            for this one.
    """
    stages = list(survey.stages_of(dataset))
    has_draws = any(x.seeds and not (keep_seeds and any(x.seeds)) for x in stages)
    functions = [function for stage in stages for function in stage.functions.items()]
    for name, nodes in functions:
        has_draws |= any(
            _needs_seeds(x, nodes, keep_seeds) != (name in shifts) for x in _draws(nodes)
        )
    may_race = any(x.may_race or any(map(_races, x.nodes)) for x in stages)
    if not (has_draws or may_race) or not can_copy(survey.arrays_in(stages)):
        return dataset
    graph = dataset_graphs.graph_of(dataset)
    _keep_captures(graph, stages)
    if not (_stop_races(graph) or has_draws):
        return dataset
    draws = []
    for name, nodes in _bodies(graph):
        for node in _draws(nodes):
            needs_seeds = _needs_seeds(node, nodes, keep_seeds)
            if name not in shifts and needs_seeds:
                draws.append(_Draw(node, nodes, name))
            elif name in shifts and not needs_seeds:  # Draws with equal seeds still draw alike.
                node.attr["seed2"].i += _SHIFT * shifts[name]
    _set_seeds([draw for draw in draws if draw.kept_as], seed)
    lock = threading.Lock()

    def graph_for(pass_seed: Any) -> bytes:
        with lock:
            _set_seeds([draw for draw in draws if not draw.kept_as], int(pass_seed))
            return graph.SerializeToString()

    spec = dataset.element_spec
    if all(draw.kept_as for draw in draws):
        rebuilt = dataset_graphs.from_graph(graph_for(0), spec)
        _originals[rebuilt] = dataset
        return rebuilt
    weak: Any = weakref.ref(graph_for)  # TensorFlow keeps a `numpy_function` for ever.

    @tf.autograph.experimental.do_not_convert
    def one_pass(pass_seed: tf.Tensor) -> Any:
        serialized = tf.numpy_function(lambda x: weak()(x), [pass_seed], tf.string)
        return dataset_graphs.from_graph(tf.reshape(serialized, []), spec)

    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    rebuilt = seeds.take(1).flat_map(one_pass)
    _originals[rebuilt] = dataset, graph_for
    return rebuilt


class _Draw:
    """A node that draws, changed so that its seeds can be set.

    Attributes:
        kept_as: For a shuffle that keeps one order, its name in this process. Otherwise "".
    """

    def __init__(self, node: NodeDef, nodes: Any, output: str) -> None:
        self._node, self._constants, self.kept_as = node, [], ""
        for at in _seed_inputs(node):
            self._constants.append(_constant(nodes, f"{node.name}/shared_seed_{at}", 0))
            node.input[at] = self._constants[-1].name + (output and ":output:0")
        if node.op in _HAS_SEED_GENERATOR:
            at = max(at for at, name in enumerate(node.input) if not name.startswith("^"))
            generator = _constant_input(node, at, nodes)
            if generator is not None:
                changes = (flag.b for key, flag in node.attr.items() if "each_iteration" in key)
                if not any(changes):
                    self.kept_as = generator.resource_handle_val[0].name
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


def _bodies(graph: GraphDef) -> Iterator[tuple[str, Any]]:
    """The nodes of the graph and of each function, in an order that no function's name decides."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    pending = [("", graph.node)]
    for function, nodes in pending:
        for node in nodes:
            called = sorted((key, value.func.name) for key, value in node.attr.items())
            names = [*(name for _, name in called), *names_in(node)]
            pending += [(name, bodies.pop(name)) for name in names if name in bodies]
        yield function, nodes


def _draws(nodes: Iterable[NodeDef]) -> list[NodeDef]:
    return [x for x in nodes if "seed2" in x.attr or x.op.startswith(_SEEDED_BY_INPUTS)]


def _seed_inputs(node: NodeDef) -> range:
    """Which of the inputs of a node that draws are its seeds. Most ops have attributes instead."""
    if "seed2" in node.attr:
        return range(0)
    return range(2) if node.op.startswith("RandomDataset") else range(2, 4)


def _needs_seeds(node: NodeDef, nodes: Iterable[NodeDef], keep_seeds: bool) -> bool:
    """An op's own seeds always stay, since an image and its mask may be cropped alike by them."""
    if "seed2" in node.attr:
        return not (node.attr["seed"].i or node.attr["seed2"].i)
    seeds = [_constant_input(node, at, nodes) for at in _seed_inputs(node)]
    return not keep_seeds or all(x is not None and not tf.make_ndarray(x) for x in seeds)


def _constant_input(node: NodeDef, at: int, nodes: Iterable[NodeDef]) -> Any:
    """An input's `TensorProto`, or None if it is worked out when the node runs."""
    name = node.input[at].partition(":")[0]
    return next((x.attr["value"].tensor for x in nodes if (x.name, x.op) == (name, "Const")), None)


def _races(node: NodeDef) -> bool:
    """Whether a node was told to give its elements in the order in which they are ready."""
    sloppy = "sloppy" in node.attr and node.attr["sloppy"].b
    return sloppy or ("deterministic" in node.attr and node.attr["deterministic"].s == b"false")


def _stop_races(graph: GraphDef) -> bool:
    racing = [node for _, nodes in _bodies(graph) for node in nodes if _races(node)]
    for node in racing:
        if "sloppy" in node.attr:
            node.attr["sloppy"].b = False
        else:
            node.attr["deterministic"].s = b"true"
    return bool(racing)


def _keep_captures(graph: GraphDef, stages: list[Stage]) -> None:
    """Points functions back at their own variables and tables, of which the graph has copies."""
    captures = {name: tensors for stage in stages for name, tensors in stage.captures.items()}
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
