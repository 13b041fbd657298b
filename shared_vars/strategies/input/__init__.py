"""Splits batches among the replicas.

TensorFlow still rebatches and shards the data, so each replica gets the rows that it would get
there. What we replace is the way in which those shares are fetched.
"""

from __future__ import annotations

from typing import Any

from shared_vars.strategies.input import hooks


def distribute_dataset(strategy: Any, stock: Any, dataset: Any, options: Any) -> Any:
    """`strategy.experimental_distribute_dataset`. `stock(dataset, options)` is TensorFlow's."""
    return hooks.specialized(stock(dataset, options))


def datasets_from_function(strategy: Any, stock: Any, dataset_fn: Any, options: Any) -> Any:
    """`strategy.distribute_datasets_from_function`, likewise."""
    return hooks.specialized(stock(dataset_fn, options))
