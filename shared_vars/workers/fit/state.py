"""Starts every worker's `fit` from the chief's weights, slots and epoch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shared_vars._tf import keras_fit, variable_copies
from shared_vars.workers.peers import BATCH_BYTES, Peers

_DOING = "taking the chief's state at the start of fit"


class FromChief(keras.callbacks.Callback):
    """Listed after the callbacks that may load a state."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        variables = [*model.variables, *getattr(model.optimizer, "variables", ())]
        epoch = take_chiefs(self._peers, variables, keras_fit.restored_epoch(model))
        keras_fit.set_restored_epoch(model, epoch)


def take_chiefs(peers: Peers, variables: Sequence[Any], epoch: int | None) -> int | None:
    """Gives the Keras variables the chief's values, and returns the chief's epoch.

    It takes one exchange of digests, and one broadcast for each batch of variables that differ.
    """
    shared = [variable for variable in variables if _is_mirrored(variable.value)]
    digests = [hashlib.sha256(_read(variable).tobytes()).hexdigest()[:32] for variable in shared]
    everyone = peers.exchange("state", [epoch, digests], _DOING, patient=True)
    epochs, by_worker = zip(*everyone)
    if len(set(map(len, by_worker))) > 1:
        counts = (f"{peers.roster.name(r)} has {len(each)}" for r, each in enumerate(by_worker))
        raise ValueError(
            f"The workers must fit the same model, but of its variables {', '.join(counts)}."
        )
    differing = [v for v, each in zip(shared, zip(*by_worker)) if len(set(each)) > 1]
    for batch in _batches(differing):
        data = b"".join(array.tobytes() for _, array in batch)
        data, start = peers.broadcast(data, len(data), _DOING), 0
        for variable, own in batch if peers.roster.rank else ():
            variable.assign(np.frombuffer(data, own.dtype, own.size, start).reshape(own.shape))
            start += own.nbytes
    return epochs[0]


def _is_mirrored(variable: Any) -> bool:
    return (
        variable.synchronization != tf.VariableSynchronization.ON_READ
        and variable_copies.strategy_of(variable) is not None
    )


def _read(variable: Any) -> Any:
    return np.asarray(variable_copies.read_copies(variable.value)[0][1])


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
