"""Splits batches among the replicas."""

from __future__ import annotations

from typing import Any


def distribute_dataset(strategy: Any, stock: Any, dataset: Any, options: Any) -> Any:
    """`strategy.experimental_distribute_dataset`. `stock(dataset, options)` is TensorFlow's."""
    return stock(dataset, options)


def datasets_from_function(strategy: Any, stock: Any, dataset_fn: Any, options: Any) -> Any:
    """`strategy.distribute_datasets_from_function`, likewise."""
    return stock(dataset_fn, options)
