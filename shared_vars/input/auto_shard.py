"""Deals a dataset out to several workers so that each row goes to exactly one.

Each worker reads all rows and keeps its share of every batch, which `following` checks. What is
settled here, once, saves those checks work and refuses data that is plainly a worker's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, distributed_input, keras_fit
from shared_vars._tf.classes import mix_in
from shared_vars.input import comparing, datasets, reseeding, survey
from shared_vars.input.dividing import Cutter, TrailingMaps
from shared_vars.input.following import DealtRows
from shared_vars.workers.peers import Peers

Policy = tf.data.experimental.AutoShardPolicy
_DOING = "distributing a dataset"


def deal(peers: Peers, dataset: Any, distribute: Callable[[Any], Any]) -> Any:
    """`distribute` makes a distributed dataset by the policy in a dataset's options."""
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy not in (Policy.AUTO, Policy.FILE, Policy.DATA):
        return distribute(dataset)
    if not tf.executing_eagerly():
        return _deal_in_trace(peers, dataset, distribute)

    stages, tail = list(survey.stages_of(dataset)), TrailingMaps.of(dataset)
    arrays = survey.arrays_in(stages)
    files = survey.files_in(stages) if policy == Policy.FILE else []
    mine = {
        "seed": peers.seeds.randrange(1, 2**31),
        "seeds": [stage.seeds for stage in stages if stage.seeds],
        "shards": [int(stage.settings["index"]) for stage in stages if stage.kind == "Shard"],
        "types": [(x.dtype.name, x.shape.rank) for x in comparing.tensors_in(dataset.element_spec)],
        "arrays": [int(comparing.digest(x)) for x in arrays],
        "code": list(map(survey.digest_of, stages)),
        "files": int(comparing.digest(tf.constant(files, tf.string))),
        "divides": tail is not None and reseeding.can_copy(arrays),
    }
    everyone = peers.exchange("dataset", mine, _DOING, patient=True)
    same = {key: all(each[key] == everyone[0][key] for each in everyone) for key in mine}
    _refuse_own_data(peers, everyone, arrays)

    @functools.cache
    def by_rows() -> Any:
        distributed, rank = distribute(_dealt_by_rows(dataset)), peers.roster.rank
        cutter, is_same_data = _cutter(peers, distributed), same["arrays"] and same["code"]
        maps = tail if is_same_data and same["divides"] and mine["divides"] else None
        pipeline = reseeding.reseeded(
            maps.pipeline(cutter, rank) if maps else cutter.pipeline(dataset, rank),
            everyone[0]["seed"],
            keep_seeds=same["seeds"],
            shifts={name: rank for x in (maps.maps if maps else ()) for name in x.functions},
        )
        rows = DealtRows(
            peers.roster,
            cutter,
            distributed_input.shares_of(distributed).element_spec,
            _ready(pipeline, dataset),
            maps.finish if maps else None,
            is_same_data and survey.shows_its_data(stages),
            int(dataset.cardinality()),
        )
        return datasets.reading_from(distributed, rows)

    too_few = 0 < len(files) < len(peers.roster.tasks)
    has_cache = any(stage.kind == "Cache" for stage in stages)  # A full one ignores the files.
    if policy != Policy.FILE or too_few or has_cache or not same["files"]:
        return by_rows()
    by_files = distribute(dataset)
    mix_in(by_files, _ByFiles)
    by_files.by_rows = by_rows
    return by_files


def _deal_in_trace(peers: Peers, dataset: Any, distribute: Callable[[Any], Any]) -> Any:
    """For a dataset that exists only while a function runs. It is checked as it is read."""
    distributed = distribute(_dealt_by_rows(dataset))
    cutter = _cutter(peers, distributed)
    pipeline = _ready(cutter.pipeline(dataset, peers.roster.rank), dataset)
    spec, element_spec = (
        distributed_input.shares_of(distributed).element_spec,
        pipeline.element_spec,
    )
    rows = DealtRows(peers.roster, cutter, spec, None)

    def hand_over(variant: Any) -> int:
        with tf.device("CPU:0"):  # The argument's own device is named as if there were no cluster.
            rows.pipeline = tf.data.experimental.from_variant(tf.identity(variant), element_spec)
        return 0

    variant = tf.data.experimental.to_variant(pipeline)
    is_ready = tf.py_function(hand_over, [variant], tf.int32)
    return datasets.reading_from(distributed, rows, after=[is_ready])


def _refuse_own_data(peers: Peers, everyone: list[dict[str, Any]], arrays: list[Any]) -> None:
    """Strings are left out of it, since the same files may have other paths on each machine."""
    chief, roster = everyone[0], peers.roster
    for rank, own in enumerate(everyone):
        if own["shards"] != chief["shards"]:
            raise comparing.own_data_error(roster, rank, "it takes another `shard`")
        if own["types"] != chief["types"] or len(own["arrays"]) != len(chief["arrays"]):
            raise comparing.own_data_error(roster, rank, "it is made of other tensors")
    digests = zip(*(own["arrays"] for own in everyone))
    differing = [x for x, each in zip(arrays, digests) if len(set(each)) > 1]
    if differing:
        samples = [[*comparing.Sample().add(x)] for x in differing if x.dtype != tf.string]
        by_rank = peers.exchange("rows", samples, _DOING, patient=True)
        for rank, own_samples in enumerate(by_rank):
            if any(set(a).isdisjoint(b) for a, b in zip(own_samples, by_rank[0]) if a):
                cause = "one of its arrays has other rows altogether"
                raise comparing.own_data_error(roster, rank, cause)


def _cutter(peers: Peers, distributed: Any) -> Cutter:
    return Cutter(len(peers.roster.tasks), distributed_input.local_replicas(distributed))


def _dealt_by_rows(dataset: Any) -> Any:
    """TensorFlow's distributed form of this has the right type and length. It is never read."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = Policy.DATA
    return dataset.with_options(options)


def _ready(pipeline: Any, dataset: Any) -> Any:
    """The pipeline, in a fixed order, with the options of the user's dataset."""
    options = tf.data.Options()
    options.deterministic = True
    return pipeline.with_options(dataset.options().merge(options))


class _ByFiles(Iterable[Any]):
    """For a distributed dataset of whole files, whose rows `predict` could not put in order."""

    @autograph.unconverted
    def __iter__(self: Any) -> Any:
        return iter(self.by_rows()) if keras_fit.is_predicting() else super().__iter__()
