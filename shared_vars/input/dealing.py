"""Deals a dataset out to several workers so that each row goes to exactly one.

Either each worker takes whole files, or each reads everything and keeps its part of every batch.
TensorFlow does both. We choose between them, and see that all workers read rows in one order.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, keras_fit
from shared_vars._tf.classes import mix_in
from shared_vars.input import comparing, following, reseeding, survey
from shared_vars.input.survey import Survey
from shared_vars.workers.peers import Peers

Policy = tf.data.experimental.AutoShardPolicy

# The stages in `Survey.restarted` that an iterator has been made over.
_read_before: weakref.WeakSet[Any] = weakref.WeakSet()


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
    same_arrays = comparing.are_alike(peers, found.data, described)

    @functools.cache
    def seeded() -> Any:
        keep_seeds = all(each == seeds[0] for each in seeds)
        alike = reseeding.reseeded(dataset, found, seed, keep_seeds=keep_seeds)
        return _with_policy(alike, Policy.DATA)

    @functools.cache
    def from_chief() -> Any:
        with tf.init_scope():
            batches = following.chiefs_batches(seeded(), peers.roster, seed)
            distributed = distribute(batches)
            following.read_evenly(distributed, batches, peers.roster)
        return distributed

    @functools.cache
    def by_rows() -> Any:
        if found.unseedable or not same_arrays:
            return from_chief()
        distributed = distribute(seeded())
        if found.restarted:
            mix_in(distributed, _AlikeOnce)
            distributed.shared_vars_restarted = found.restarted
            distributed.shared_vars_from_chief = from_chief
        return distributed

    count, separable = survey.files_in(dataset)
    too_few = count is not None and count < len(peers.roster.tasks)
    wants_files = policy == Policy.FILE or (policy == Policy.AUTO and separable)
    if too_few or not same_arrays or not wants_files:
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


class _AlikeOnce(Iterable[Any]):
    """For a distributed dataset with a seeded shuffle before, say, a `repeat`.

    An iterator leaves that shuffle at the last order that it has read ahead into, which may differ
    between workers. So every iterator but the first follows the chief.
    """

    @autograph.unconverted
    def __iter__(self: Any) -> Any:
        if tf.executing_eagerly():
            return super().__iter__()
        _read_before.update(self.shared_vars_restarted)  # A function may be called many times.
        return iter(self.shared_vars_from_chief())

    def _iterate(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_first = _read_before.isdisjoint(self.shared_vars_restarted)
        _read_before.update(self.shared_vars_restarted)
        source: Any = super() if is_first else self.shared_vars_from_chief()
        return source._iterate(*args, **kwargs)  # noqa: SLF001 (`hooks` adds this method.)
