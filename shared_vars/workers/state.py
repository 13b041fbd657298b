"""Gives every worker the chief's weights, slots and epoch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.variables import variable_copies
from shared_vars.workers.peers import BATCH_BYTES, Peers

_DOING = "taking the chief's state"


def take_chiefs(peers: Peers, variables: Sequence[Any], epoch: int | None) -> int | None:
    """Gives a model's variables the chief's values, and returns the chief's epoch.

    It takes one exchange of digests, and one broadcast for each batch of variables that differ.
    """
    shared = [variable for variable in variables if _is_mirrored(_inner(variable))]
    digests = [hashlib.sha256(_read(variable).tobytes()).hexdigest()[:32] for variable in shared]
    everyone = peers.exchange("state", [epoch, digests], _DOING, patient=True)
    epochs, by_worker = zip(*everyone)
    if len(set(map(len, by_worker))) > 1:
        counts = (f"{peers.roster.name(r)} has {len(each)}" for r, each in enumerate(by_worker))
        raise ValueError(
            f"The workers must run the same model, but of its variables {', '.join(counts)}."
        )
    differing = [v for v, each in zip(shared, zip(*by_worker)) if len(set(each)) > 1]
    for batch in _batches(differing):
        data = b"".join(array.tobytes() for _, array in batch)
        data, start = peers.broadcast(data, len(data), _DOING), 0
        for variable, own in batch if peers.roster.rank else ():
            variable.assign(np.frombuffer(data, own.dtype, own.size, start).reshape(own.shape))
            start += own.nbytes
    return epochs[0]


def _inner(variable: Any) -> Any:
    """Keras 3's variables hold TensorFlow's."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def _is_mirrored(variable: Any) -> bool:
    return (
        variable.synchronization != tf.VariableSynchronization.ON_READ
        and variable_copies.strategy_of(variable) is not None
    )


def _read(variable: Any) -> Any:
    return np.asarray(variable_copies.read_copies(_inner(variable))[0][1])


def _batches(variables: Sequence[Any]) -> Iterator[list[tuple[Any, Any]]]:
    batch, size = [], 0
    for variable in variables:
        batch.append((variable, _read(variable)))
        size += batch[-1][1].nbytes
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
