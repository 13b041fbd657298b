"""Looks at what a pipeline is made of. What it misses can cost time, but never rows."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from shared_vars._tf import dataset_graphs
from shared_vars._tf.dataset_graphs import Stage
from shared_vars._tf.protos import NodeDef
from shared_vars.input import comparing

_HANDLES = (tf.resource, tf.variant)
# Attributes that differ between processes that run the same code.
_LOCAL_ATTRIBUTES = ("_", "seed", "token", "shared_name", "config")


def stages_of(dataset: Any) -> Iterator[Stage]:
    """All of them, from the last to the first."""
    stage = dataset_graphs.stage_of(dataset)
    yield stage
    for source in stage.inputs:
        yield from stages_of(source)


def arrays_in(stages: Iterable[Stage]) -> list[Any]:
    """The arrays and lists of files that the rows come from."""
    return [x for stage in stages for x in stage.data if x.shape.rank and x.dtype not in _HANDLES]


def files_in(stages: list[Stage]) -> list[bytes]:
    """The first list of strings in a pipeline, without the folder that they have in common."""
    names: Any = next((x for x in arrays_in(stages) if x.dtype == tf.string), [])
    paths = tf.reshape(names, [-1]).numpy().tolist()
    common = len(os.path.commonprefix(paths))  # noqa: RUF071 (They may be URLs.)
    return [path[common:] for path in paths]


def calls_python(stage: Stage) -> bool:
    return any("token" in node.attr for node in stage.nodes)


def shows_its_data(stages: list[Stage]) -> bool:
    """Whether workers whose arrays and `digest_of` are equal have the same data."""
    held = (x for stage in stages for x in (*stage.data, *stage.captured))
    if any(x.dtype == tf.variant for x in held) or any(x.kind == "Variant" for x in stages):
        return False
    if any(node.op == "GeneratorDataset" for stage in stages for node in stage.nodes):
        return False
    return bool(arrays_in(stages)) or not any(map(calls_python, stages))


def digest_of(stage: Stage) -> list[Any]:
    """Of a stage's functions, the tensors and tables that they capture, and the ends of a range."""
    tensors = [x for x in stage.captured if x.dtype not in _HANDLES]
    tensors += [stage.settings[name] for name in ("start", "stop") if name in stage.settings]
    rows = [tf.reduce_sum(_pair_digests(*table)) for table in dataset_graphs.tables_of(stage) or ()]
    functions = sorted(zlib.crc32(b"".join(map(_text, x))) for x in stage.functions.values())
    return [functions, [int(comparing.digest(x)) for x in (*tensors, *rows)]]


def _pair_digests(keys: Any, values: Any) -> Any:
    return tf.bitcast(tf.fingerprint(tf.concat([*map(tf.fingerprint, (keys, values))], 1)), "int64")


def _text(node: NodeDef) -> bytes:
    return node.op.encode() + b"".join(
        value.SerializeToString()
        for name, value in sorted(node.attr.items())
        if not (name.startswith(_LOCAL_ATTRIBUTES) or value.func.name or value.list.func)
    )
