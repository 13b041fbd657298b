"""Private parts of distributed datasets, their iterators and their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.data.ops import dataset_ops, optional_ops
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import device_util, input_lib, values
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_dataset_ops

Iterator: Any = input_lib.DistributedIterator
IteratorSpec: Any = input_lib.DistributedIteratorSpec
DatasetSpec: Any = input_lib.DistributedDatasetSpec
Optional: Any = optional_ops._OptionalImpl
PerReplica: Any = values.PerReplica


def pipelines(distributed: Any) -> list[Any]:
    """The datasets behind a distributed one of TensorFlow 2. Any other object has none."""
    if type(distributed).__name__.endswith("V1"):
        return []
    if isinstance(distributed, input_lib.DistributedDataset):
        return distributed._cloned_datasets
    if isinstance(distributed, input_lib.DistributedDatasetsFromFunction):
        return distributed._datasets
    return []


def shares_of(distributed: Any) -> Any:
    """The dataset that TensorFlow deals to this worker's replicas in turn, an element each.

    It is None unless one pipeline feeds all replicas in their own order.
    """
    datasets = pipelines(distributed)
    return datasets[0] if len(datasets) == 1 and distributed._replica_order is None else None


def rebatched(strategy: Any, dataset: Any) -> Any:
    """What a MirroredStrategy on one host makes of a dataset whose `auto_shard_policy` is DATA.

    TensorFlow gets there by rewriting a copy of the dataset's graph, with all its arrays.
    """
    extended, cardinality = strategy.extended, dataset.cardinality().numpy()
    replicas = len(extended.worker_devices)
    shares = distribute._LegacyRebatchDataset(dataset, replicas).prefetch(replicas)
    may_run_out = input_lib._enable_get_next_as_optional(strategy, dataset, cardinality)
    distributed = input_lib.DistributedDataset(
        extended._input_workers,
        strategy,
        components=[shares],
        element_spec=spec_of_batch(strategy, shares.element_spec),
        enable_get_next_as_optional=may_run_out,
    )
    distributed._cardinality = cardinality
    return distributed


def has_one_host(strategy: Any) -> bool:
    return strategy.extended._input_workers.num_workers == 1


def local_replicas(distributed: Any) -> int:
    return len(distributed._strategy.extended.worker_devices)


def cut(value: Any, bounds: Callable[[Any], list[tuple[Any, Any]]]) -> list[Any]:
    """Runs of a batched value's rows. `bounds` gives their starts and stops, from its length."""
    if value is None:
        return [None] * len(bounds(0))
    if isinstance(value, tf.SparseTensor):
        rest = value.dense_shape[1:]
        return [
            tf.sparse.slice(value, tf.concat([[a], 0 * rest], 0), tf.concat([[b - a], rest], 0))
            for a, b in bounds(value.dense_shape[0])
        ]
    if isinstance(value, (tf.Tensor, tf.RaggedTensor)):
        rows = tf.shape(value)[0] if isinstance(value, tf.Tensor) else value.nrows()
        return [value[start:stop] for start, stop in bounds(rows)]
    spec = tf.type_spec_from_value(value)
    columns = [cut(column, bounds) for column in spec._to_batched_tensor_list(value)]
    share = spec._unbatch()._batch(None)
    return [share._from_compatible_tensor_list(list(tensors)) for tensors in zip(*columns)]


def map_encoded(dataset: Any, fn: Callable[..., Any]) -> Any:
    """As `dataset.map`, but `fn` takes and returns the tensors that stand for an element."""
    spec = dataset.element_spec
    flat = tuple(tf.TensorSpec(None, dtype) for dtype in structure.get_flat_tensor_types(spec))
    mapped = dataset_ops._RestructuredDataset(dataset, flat).map(fn)
    return dataset_ops._RestructuredDataset(mapped, spec)


def tensor_count(element_spec: Any) -> int:
    """How many tensors stand for an element in a dataset."""
    return len(structure.get_flat_tensor_types(element_spec))


def encoded(element_spec: Any, element: Any) -> list[Any]:
    """The tensors that stand for an element in a dataset."""
    return structure.to_tensor_list(element_spec, element)


def always_wraps(strategy: Any) -> bool:
    """Whether the strategy's batches hold PerReplica values, and not one replica's tensors."""
    return input_lib._always_wrap(strategy)


def empty_share(element_spec: Any) -> Any:
    """What a replica gets when the data has run out for it, but not for all others."""
    return input_lib._dummy_tensor_fn(element_spec)


def let_none_be_empty(element_spec: Any) -> None:
    """Tells TensorFlow what an empty share holds where an element has None."""
    for spec in tf.nest.flatten(element_spec):
        if spec == tf.type_spec_from_value(None):
            spec._create_empty_value = type(None)


def next_tensors(iterator: Any) -> list[Any]:
    """The next element of a `tf.data.Iterator`, flat and not yet decoded."""
    return gen_dataset_ops.iterator_get_next(
        iterator._iterator_resource, iterator._flat_output_types, iterator._flat_output_shapes
    )


def decoded(element_spec: Any, tensors: list[Any]) -> Any:
    """The element that `next_tensors` stands for."""
    return structure.from_compatible_tensor_list(element_spec, tensors)


def full_name(device: str) -> str:
    """A device's name with its job, replica and task, as `moved` needs it."""
    return device_util.canonicalize(device)


def moved(tensor: Any, device: str) -> Any:
    """An eager tensor on another device. Between CPUs the memory is shared, and no op runs."""
    return tensor._copy_to_device(device)


def tensor_on(device: str, array: Any) -> Any:
    """An array as an eager tensor on a device, in a fraction of the time of `tf.constant`."""
    return ops.EagerTensor(array, device, None)


def spec_of_batch(strategy: Any, share_spec: Any) -> Any:
    return input_lib._create_distributed_tensor_spec(strategy, share_spec)


def is_synchronous() -> bool:
    """Whether an op that is called now has run when the call returns."""
    runtime = context.context()
    return runtime.executing_eagerly() and not runtime.is_async()


def first_spec(spec: Any) -> Any:
    """The type of the first replica's share, given that of a distributed value."""
    return spec._value_specs[0] if spec.value_type is PerReplica else spec
