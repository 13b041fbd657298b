"""Applies the rewrite to each MetaGraph of a SavedModel. Protos in, protos out."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from shared_vars._tf import kernels
from shared_vars._tf.saved_model_internals import MetaGraphDef, SavedModel
from shared_vars.rewrite import GraphView, Mode, Options, Report, producer, rewrite_graph
from shared_vars.saved_models import references

_UNLISTED = "it is in no variable collection, so two tf.saved_model.load calls would share it"


@dataclasses.dataclass(frozen=True)
class TagSet:
    """What was merged in one MetaGraph."""

    tags: tuple[str, ...]
    signatures: tuple[str, ...]
    report: Report


def merge_model(
    model: SavedModel, merge: Mode, device_type: str
) -> tuple[SavedModel, list[TagSet]]:
    """Returns a merged copy of a model, and a report for each of its tag sets."""
    merged = SavedModel()
    merged.CopyFrom(model)
    tag_sets = []
    for meta_graph in merged.meta_graphs:
        has_objects = len(model.meta_graphs) == 1 and meta_graph.HasField("object_graph_def")
        unlisted = set() if has_objects else _unlisted_handles(meta_graph)
        report = _merge_in_place(meta_graph, unlisted, Options(merge, device_type))
        tags = tuple(meta_graph.meta_info_def.tags)
        tag_sets.append(TagSet(tags, tuple(references.signatures(meta_graph)), report))
    return merged, tag_sets


def _merge_in_place(
    meta_graph: MetaGraphDef, unlisted: Collection[str], options: Options
) -> Report:
    graph, signatures = meta_graph.graph_def, references.signatures(meta_graph)
    if not signatures:
        return Report(notes=("It has no signatures, so a server has nothing to run.",))
    fetches = {name: references.tensors(x.outputs.values()) for name, x in signatures.items()}
    inputs = references.tensors(info for x in signatures.values() for info in x.inputs.values())
    # Two kinds of reads must not merge with the rest: those that loading runs, while some variables
    # have no value yet, and each variable's cached value, behind which TensorFlow's importer
    # expects a ReadVariableOp. Listing them as feeds does that.
    kept_apart = references.loader_ops(meta_graph)
    kept_apart += (variable.snapshot_name for variable in references.variables(meta_graph))
    view = GraphView(graph)

    merged, report = rewrite_graph(
        view,
        runs={name: [*map(producer, tensors)] for name, tensors in fetches.items()},
        feeds=sorted(view.nodes.keys() & map(producer, (*inputs, *kept_apart))),
        keep=sorted(view.nodes.keys() & references.names(meta_graph)),
        options=options,
        left_alone=dict.fromkeys(unlisted, _UNLISTED),
    )
    if report.changed:
        graph.CopyFrom(merged)
        _list_new_ops(meta_graph)
    return report


def _unlisted_handles(meta_graph: MetaGraphDef) -> set[str]:
    """The handles that must stay as they are in a model that loads without an object graph.

    `tf.saved_model.load` replaces the variables in these collections with new ones. It keeps the
    others apart from another load's by renaming them, which it does only in a VarHandleOp.
    """
    listed = references.variables(meta_graph, "variables", "local_variables")
    handles = {node.name for node in meta_graph.graph_def.node if node.op == "VarHandleOp"}
    return handles - {producer(variable.variable_name) for variable in listed}


def _list_new_ops(meta_graph: MetaGraphDef) -> None:
    """A MetaGraph carries the definition of each op that it uses."""
    listed = meta_graph.meta_info_def.stripped_op_list.op
    if listed:
        new = {node.op for node in references.all_nodes(meta_graph)} - {op.name for op in listed}
        listed.extend(filter(None, map(kernels.op_def, sorted(new))))
        listed.sort(key=lambda op: op.name)
