"""Deals a dataset out to several workers so that each row goes to exactly one.

Either each worker takes whole files, or each reads everything and keeps its part of every batch.
TensorFlow does both. We choose between them, and see that all workers read rows in one order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, keras_fit
from shared_vars._tf.classes import mix_in
from shared_vars.input import comparing, reseeding, survey
from shared_vars.input.survey import Survey
from shared_vars.workers.peers import Peers

Policy = tf.data.experimental.AutoShardPolicy


def deal(peers: Peers, dataset: Any, distribute: Callable[[Any], Any]) -> Any:
    """`distribute` makes a distributed dataset by the policy in a dataset's options."""
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy not in (Policy.AUTO, Policy.FILE, Policy.DATA):
        return distribute(dataset)
    found = Survey.of(dataset)
    if not tf.executing_eagerly():
        if policy != Policy.FILE and [0, 0] in found.seeds:
            raise ValueError(
                "The workers must shuffle this dataset alike. Give its draws a seed, or make and "
                "distribute it outside any tf.function, where the chief can give them one."
            )
        return distribute(dataset)

    mine = [peers.seeds.randrange(1, 2**31), found.seeds, comparing.describe(found.data)]
    everyone = peers.exchange("dataset", mine, "distributing a dataset", patient=True)
    (seed, *_), seeds, described = zip(*everyone)
    comparing.require_same_data(peers.roster, described)

    @functools.cache
    def by_rows() -> Any:
        keep_seeds = all(each == seeds[0] for each in seeds)
        alike = reseeding.reseeded(dataset, found, seed, keep_seeds=keep_seeds)
        if found.unseedable:
            alike = comparing.with_batches_compared(alike, peers.roster, seed)
        return distribute(_with_policy(alike, Policy.DATA))

    count, separable = survey.files_in(dataset)
    too_few = count is not None and count < len(peers.roster.tasks)
    if too_few or not (policy == Policy.FILE or (policy == Policy.AUTO and separable)):
        return by_rows()
    by_files = distribute(_with_policy(dataset, Policy.FILE))
    mix_in(by_files, _ByFiles)
    by_files.shared_vars_by_rows = by_rows
    return by_files


def _with_policy(dataset: Any, policy: Any) -> Any:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    if policy == Policy.DATA:
        options.deterministic = True
    return dataset.with_options(options)


class _ByFiles(Iterable[Any]):
    """For a distributed dataset of whole files, whose rows `predict` could not put in order."""

    @autograph.unconverted
    def __iter__(self: Any) -> Any:
        if keras_fit.is_predicting():
            return iter(self.shared_vars_by_rows())
        return super().__iter__()
