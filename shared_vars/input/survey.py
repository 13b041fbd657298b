"""Finds what could make two workers read different rows from one pipeline."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import dataset_graphs
from shared_vars._tf.dataset_graphs import Stage
from shared_vars._tf.protos import NodeDef

_MAPS = {"Map", "ParallelMap", "MapAndBatch"}
_PASS_ON = {"Options", "Prefetch", "Shuffle", "Repeat"}
_BATCHES = {"Batch", "ParallelBatch", "PaddedBatch", "DenseToRagged", "ParseExample"}
# Where these stages put an element does not depend on what it holds.
_BLIND = {*_MAPS, *_PASS_ON, *_BATCHES, "Cache", "Concatenate", "Zip", "Take", "Skip", "Shard"}
_BLIND |= {"AssertCardinality", "Rebatch", "Restructured"}
# These give the same rows in all if each worker runs them on some of the files.
_ROW_BY_ROW = {*_MAPS, *_PASS_ON, *_BATCHES, "Cache", "Filter", "Unbatch", "IgnoreErrors"}
_ROW_BY_ROW |= {"Restructured", "GroupByWindow"}
_INTERLEAVES = {"FlatMap", "Interleave", "ParallelInterleave"}
_STARTS_INPUTS_LATE = {"Repeat", "Concatenate"}
_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "GeneratorDataset"}
_STATE = {"RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp", "IteratorGetNext"}
_SEEDED_BY_INPUTS = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDataset")


@dataclasses.dataclass
class Survey:
    """What decides the order of a pipeline's rows.

    Attributes:
        seeds: The two seeds of each draw that has a say in it. Zeros mean that it is not seeded.
        functions: The names of the functions that have a say in it.
        may_race: Whether a stage may give its elements in the order in which they are ready.
        unseedable: Whether Python code or a variable has a say in it.
        data: The tensors that the pipeline holds.
        restarted: The seeded stages that draw anew at each start, and that a later stage starts
            in the middle of a pass.
    """

    seeds: list[list[int]] = dataclasses.field(default_factory=list)
    functions: set[str] = dataclasses.field(default_factory=set)
    may_race: bool = False
    unseedable: bool = False
    data: list[Any] = dataclasses.field(default_factory=list)
    restarted: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, dataset: Any) -> Survey:
        found = cls()
        found._visit(dataset, decides=False)
        if found.unseedable:  # Whole batches will be compared, and sent if any draw differs.
            found = cls()
            found._visit(dataset, decides=True)
        return found

    def _visit(self, dataset: Any, decides: bool, restarts: bool = False) -> None:
        """`decides` is whether a later stage looks at the elements to keep or place them."""
        stage = dataset_graphs.stage_of(dataset)
        nodes = [node for function in stage.functions.values() for node in function]
        self.data += stage.data
        self.seeds += [stage.seeds] if stage.seeds else []
        if restarts and stage.redraws and any(stage.seeds):
            self.restarted.append(dataset)
        self.may_race |= stage.kind.startswith("Parallel") or any(map(races, nodes))
        self.unseedable |= stage.kind == "Variant"  # A function made it, so its stages are hidden.
        captured = (tensor for tensors in stage.captures.values() for tensor in tensors)
        self.unseedable |= any(tensor.dtype == tf.variant for tensor in captured)  # A dataset.
        # A draw that only changes a row, such as a random crop, may differ between workers.
        decides |= stage.kind not in _BLIND or any(node.op == "RandomShuffle" for node in nodes)
        if decides:
            self.functions.update(stage.functions)
            self.unseedable |= any(node.op in _PYTHON or node.op in _STATE for node in nodes)
            for function in stage.functions.values():
                self.seeds += [seeds_of(node, function) for node in function if draws(node)]
        for source in stage.inputs:
            self._visit(source, decides, restarts or stage.kind in _STARTS_INPUTS_LATE)


def draws(node: NodeDef) -> bool:
    return "seed2" in node.attr or node.op.startswith(_SEEDED_BY_INPUTS)


def seed_inputs(node: NodeDef) -> range:
    """Which of the inputs of a node that draws are its seeds. Most ops have attributes instead."""
    if "seed2" in node.attr:
        return range(0)
    return range(2) if node.op.startswith("RandomDataset") else range(2, 4)


def seeds_of(node: NodeDef, graph: Iterable[NodeDef]) -> list[int]:
    """The seeds of a node that draws. Those that are worked out when it runs count as given."""
    if "seed2" in node.attr:
        return [node.attr["seed"].i, node.attr["seed2"].i]
    sources = [source_of(node, at, graph) for at in seed_inputs(node)]
    return [
        int(tf.make_ndarray(source.attr["value"].tensor)) if source and source.op == "Const" else -1
        for source in sources
    ]


def source_of(node: NodeDef, at: int, graph: Iterable[NodeDef]) -> NodeDef | None:
    """The node that gives an input, or None for a function's argument."""
    name = node.input[at].partition(":")[0]
    return next((each for each in graph if each.name == name), None)


def races(node: NodeDef) -> bool:
    """Whether a node was told to give its elements in the order in which they are ready."""
    sloppy = "sloppy" in node.attr and node.attr["sloppy"].b
    return sloppy or ("deterministic" in node.attr and node.attr["deterministic"].s == b"false")


def files_in(dataset: Any) -> tuple[int | None, bool]:
    """How many files a pipeline's reader is given, and whether workers may each take some of them.

    The count is None unless a plain list of files leads to a reader.
    """
    stage, separable = dataset_graphs.stage_of(dataset), True
    while not _reads_files(stage):
        if len(stage.inputs) != 1:
            return None, False
        separable &= stage.kind in _ROW_BY_ROW
        stage = dataset_graphs.stage_of(stage.inputs[0])
    stage = dataset_graphs.stage_of(stage.inputs[0])
    while stage.kind in _PASS_ON:
        stage = dataset_graphs.stage_of(stage.inputs[0])
    if stage.kind != "TensorSlice" or not stage.data:
        return None, False
    return len(stage.data[0]), separable


def _reads_files(stage: Stage) -> bool:
    nodes = (node for function in stage.functions.values() for node in function)
    return stage.kind in _INTERLEAVES and any(node.op.startswith(_READERS) for node in nodes)
