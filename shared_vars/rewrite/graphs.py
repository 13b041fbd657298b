"""Rewrites a GraphDef: a TF1 graph, or the graph of a SavedModel."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Union

import tensorflow as tf

from shared_vars._tf.protos import FunctionDef, GraphDef, NodeDef
from shared_vars.rewrite import requirements, variables
from shared_vars.rewrite.eligibility import Eligibility
from shared_vars.rewrite.graph_view import Edit, GraphView, copy_attrs, producer
from shared_vars.rewrite.handle_analysis import ALIAS_OP, Handle, HandleAnalysis, Scope
from shared_vars.rewrite.merge_report import Report
from shared_vars.rewrite.options import Mode, Options, checked_mode
from shared_vars.rewrite.passes import Rewrite
from shared_vars.rewrite.placement import places
from shared_vars.rewrite.variables import Variable

Names = Union[str, tf.Tensor, tf.Operation, Iterable[Union[str, tf.Tensor, tf.Operation]]]


def merge_graph(
    graph_def: GraphDef,
    fetches: Names | Mapping[str, Names],
    *,
    feeds: Names = (),
    keep: Names = (),
    merge: Mode = "auto",
    device_type: str = "CPU",
) -> tuple[GraphDef, Report]:
    """Returns a merged copy of a graph, and a report. Merging the result again changes nothing.

    >>> with tf.Graph().as_default() as graph:
    ...     total = tf.add(tf.Variable(1.0), tf.Variable(2.0), name="total")
    >>> merged, report = merge_graph(graph.as_graph_def(), ["total:0"])
    >>> report.devices["unplaced"].handles_merged
    2

    Args:
        graph_def: The graph. It is not changed.
        fetches: The tensors or ops that will be run, or their names. Each may be run alone. In a
            dict, each value lists what is always run together, as a signature's outputs are.
        feeds: Tensors that will be fed. Placeholders need not be listed.
        keep: Other nodes that are known by name, such as those in collections. Only reads and
            constants can lose their names; variables and all other nodes keep theirs.
        merge: "auto", "all" or "off".
        device_type: Where variables that have no device will run: "CPU", "GPU" or "TPU".
            It decides what is worth merging. On any machine, each variable keeps its device.
    """
    if not isinstance(graph_def, GraphDef):
        raise TypeError(
            f"graph_def must be a GraphDef, not {type(graph_def).__name__}. "
            "Use graph.as_graph_def(), or a MetaGraphDef's graph_def."
        )
    if not isinstance(device_type, str) or device_type.upper() not in ("CPU", "GPU", "TPU"):
        raise ValueError(f"device_type must be 'CPU', 'GPU' or 'TPU', not {device_type!r}.")
    options = Options(checked_mode(merge), device_type.upper())
    view = GraphView(graph_def)
    if isinstance(fetches, Mapping):
        runs = {key: _nodes(view, names, "fetches") for key, names in fetches.items()}
    else:
        runs = {name: [name] for name in _nodes(view, fetches, "fetches")}
    if not runs:
        raise ValueError("fetches is empty. List the tensors or ops that you will run.")
    return rewrite_graph(
        view, runs, _nodes(view, feeds, "feeds"), _nodes(view, keep, "keep"), options, {}
    )


def rewrite_graph(
    view: GraphView,
    runs: Mapping[str, list[str]],
    feeds: list[str],
    keep: list[str],
    options: Options,
    left_alone: Mapping[str, str],
) -> tuple[GraphDef, Report]:
    """`merge_graph`, for names of nodes that the graph is known to have.

    `left_alone` gives the handle ops whose variables must stay as they are, each with its reason.
    """
    notes = []
    if options.merge != "off" and (lack := requirements.missing_kernel()):
        options, notes = dataclasses.replace(options, merge="off"), [lack]
    if any(node.op in ("Variable", "VariableV2") for node in view.nodes.values()):
        notes.append(
            "Ref variables have no handles or reads, so there is nothing of them to merge."
        )

    handles, sources = {}, {}
    for name, node in view.nodes.items():
        if node.op in ("VarHandleOp", variables.HANDLES_OP):
            for at, variable in enumerate(variables.made_by(node)):
                handles[view.tensor(name, "", at)] = Handle(variable, direct=not node.input)
                sources[variable] = name
    library = {function.signature.name: function for function in view.proto.library.function}
    analysis = HandleAnalysis(Scope(view, handles), library.get)
    analysis.why_unmerged.update({v: left_alone[x] for v, x in sources.items() if x in left_alone})
    needs = _needs(view, runs, feeds)
    # An assignment that no fetch runs may be an initializer, run while others have no value yet.
    assignments = (
        name
        for name, node in view.nodes.items()
        if node.op in ("Assign", "AssignVariableOp") and name not in needs
    )
    initial = view.upstream(assignments, controls=False)
    rules = Eligibility(analysis, places(analysis, sources, options.device_type), options, initial)

    named = {*feeds, *keep, *(name for run in runs.values() for name in run)}
    rewrite = Rewrite(rules, Edit(view, named), lambda name: needs.get(name, frozenset()))
    used = _fetches_by_variable(analysis.top, needs)
    tensors = rewrite.merge_handles(
        {v: rules.of_handle_op(v, view.nodes[name]) for v, name in sources.items()},
        lambda variable: used[variable],
    )
    for variable, tensor in tensors.items():
        rewrite.edit.put(_alias(view.nodes[sources[variable]], tensor))
        if not view.controls.get(variable.snapshot):
            rewrite.edit.keep_inputs(variable.snapshot)
        if sources[variable] not in named:
            rewrite.edit.rewire(sources[variable], tensor)
    rewrite.rewrite_scopes()

    merged = rewrite.edit.apply()
    added = {**rewrite.functions, ALIAS_OP: _alias_function()} if tensors else rewrite.functions
    for name, function in added.items():
        if name not in library:
            merged.library.function.append(function)
    return merged, Report(tuple(rewrite.entries), tuple(notes))


def _nodes(view: GraphView, names: Names, role: str) -> list[str]:
    if isinstance(names, (str, tf.Tensor)) or not isinstance(names, Iterable):
        names = [names]
    nodes = []
    for item in names:
        name = getattr(item, "name", item)
        if not isinstance(name, str):
            raise TypeError(f"{role} must hold tensors, ops or their names, not {item!r}.")
        if producer(name) not in view.nodes:
            raise ValueError(f"{role} names {name!r}, but the graph has no such node.")
        nodes.append(producer(name))
    return nodes


def _needs(
    view: GraphView, runs: Mapping[str, list[str]], feeds: Collection[str]
) -> dict[str, frozenset[str]]:
    """The fetches that need each node, and the feeds that would make it unnecessary."""
    labels = collections.defaultdict(list)
    for label, roots in runs.items():
        for name in view.upstream(roots):
            labels[name].append(label)
    for feed in feeds:
        for name in view.upstream([feed]):
            if name in labels:
                labels[name].append(f"unless {feed} is fed")
    return {name: frozenset(found) for name, found in labels.items()}


def _fetches_by_variable(
    top: Scope, needs: Mapping[str, frozenset[str]]
) -> dict[Variable, frozenset[str]]:
    used: dict[Variable, frozenset[str]] = collections.defaultdict(frozenset)
    for name, fetches in needs.items():
        for tensor in top.view.data[name]:
            if tensor in top.handles:
                used[top.handles[tensor].variable] |= fetches
    return used


def _alias(handle_op: NodeDef, tensor: str) -> NodeDef:
    """Keeps a VarHandleOp's name for its handle.

    An Identity will not do: TensorFlow rebuilds a variable from a collection by reading `dtype`
    and `shape` off the node that it names. So this calls a function that has those attributes.
    """
    alias = NodeDef(name=handle_op.name, op=ALIAS_OP, input=[tensor], device=handle_op.device)
    copy_attrs(handle_op, alias, ("dtype", "shape", "_class", "_output_shapes"))
    return alias


def _alias_function() -> FunctionDef:
    resource = tf.resource.as_datatype_enum
    function = FunctionDef(ret={"output": "forward:output:0"})
    signature = function.signature
    signature.name = ALIAS_OP
    signature.input_arg.add(name="handle", type=resource)
    signature.output_arg.add(name="output", type=resource)
    # TensorFlow logs an error for a function that it cannot instantiate without attributes. No
    # variable has these values, so stripping default attributes from a graph loses nothing.
    signature.attr.add(name="dtype", type="type").default_value.type = resource
    signature.attr.add(name="shape", type="shape").default_value.shape.dim.add(size=2**62)
    function.node_def.add(name="forward", op="Identity", input=["handle"]).attr["T"].type = resource
    return function
