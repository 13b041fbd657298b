"""Splits batches among the replicas.

On one machine TensorFlow still rebatches the data, and we replace the way in which those shares
are fetched. Several workers check that they read the same batches, and take each row once.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars._tf import distributed_input
from shared_vars.input import auto_shard, datasets
from shared_vars.workers.peers import peers_of


def distribute_dataset(
    strategy: Any, stock: Any, dataset: Any, options: Any, for_keras: datasets.KerasReading
) -> Any:
    """`strategy.experimental_distribute_dataset`. `stock(dataset, options)` is TensorFlow's."""

    def distribute(ready: Any) -> Any:
        return datasets.specialized(stock(ready, options), for_keras)

    dataset = _with_plain_none(dataset)
    if not (
        isinstance(dataset, tf.data.Dataset) and tf.compat.v1.executing_eagerly_outside_functions()
    ):
        return distribute(dataset)
    peers = peers_of(strategy)
    if peers is not None:
        return auto_shard.deal(peers, dataset, distribute)
    if options is None and _needs_only_rebatching(strategy, dataset):
        return datasets.specialized(distributed_input.rebatched(strategy, dataset), for_keras)
    return distribute(dataset)


def datasets_from_function(
    strategy: Any, stock: Any, dataset_fn: Any, options: Any, for_keras: datasets.KerasReading
) -> Any:
    """`strategy.distribute_datasets_from_function`, likewise."""
    return datasets.specialized(stock(dataset_fn, options), for_keras)


def _needs_only_rebatching(strategy: Any, dataset: Any) -> bool:
    """True for the datasets that Keras makes of arrays, on several devices of one host."""
    return (
        tf.executing_eagerly()
        and isinstance(strategy, tf.distribute.MirroredStrategy)
        and len(strategy.extended.worker_devices) > 1
        and distributed_input.has_one_host(strategy)
        and dataset.options().experimental_distribute.auto_shard_policy == auto_shard.Policy.DATA
    )


def _with_plain_none(dataset: Any) -> Any:
    """Keras turns a generator's None into an Optional of no type, which cannot be rebatched."""
    untyped = tf.OptionalSpec(None)
    spec = dataset.element_spec if isinstance(dataset, tf.data.Dataset) else None
    if untyped not in tf.nest.flatten(spec):
        return dataset

    @tf.autograph.experimental.do_not_convert
    def plain(*parts: Any) -> Any:
        element = parts if type(spec) is tuple else parts[0]
        return tf.nest.map_structure(lambda x, its: None if its == untyped else x, element, spec)

    return dataset.map(plain)
