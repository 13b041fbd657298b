"""Private parts of Keras 3's `fit`, `predict` and callbacks. Keras is imported only by callers."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops.lookup_ops import LookupInterface

from shared_vars._tf.classes import require, wrap_method

_TRAINER = "keras.src.backend.tensorflow.trainer"
_LEGACY_TRAINER = "tf_keras.src.engine.training"
_BACKUP_FILES = (
    "_weights_path",
    "_training_metadata_path",
    "_prev_weights_path",
    "_prev_training_metadata_path",
)


class Loop(NamedTuple):
    """A running call of `fit`, `evaluate` or `predict`.

    Attributes:
        name: The method's.
        is_tf_keras: Whether the model is tf_keras's, and not Keras 3's.
        model: Whose method it is.
        epochs: The object from which it takes its data, once it has one.
    """

    name: str
    is_tf_keras: bool
    model: Any
    epochs: Any


def running_loops() -> list[Loop]:
    """Those that this thread is in, from the innermost outwards."""
    loops = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if name in ("fit", "evaluate", "predict") and module in (_TRAINER, _LEGACY_TRAINER):
            own, is_legacy = frame.f_locals, module == _LEGACY_TRAINER
            epochs = own.get("data_handler" if is_legacy else "epoch_iterator")
            loops.append(Loop(name, is_legacy, own["self"], epochs))
    return loops


def is_predicting() -> bool:
    """Whether the innermost of Keras's loops that this thread is in is that of `predict`."""
    return any(loop.name == "predict" for loop in running_loops()[:1])


def optimizer_variables(model: Any) -> list[Any]:
    """Of tf_keras's legacy optimizers, `variables` is a method."""
    variables = getattr(model.optimizer, "variables", ())
    return list(variables() if callable(variables) else variables)


def inner_lookup(layer: Any) -> Any:
    """The layer in which a `TextVectorization` keeps its vocabulary. None for other layers."""
    return vars(layer).get("_lookup_layer")


def tables_in(value: Any) -> list[Any]:
    """The lookup tables that an attribute's value is, or holds in a flat list or dict."""
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, (dict, list, tuple)):
        items = [value]
    # Stopping at the first other item spares a walk over a list of a million words.
    found = itertools.takewhile(lambda item: isinstance(item, LookupInterface), items)
    tables = (x._table if isinstance(x, tf.lookup.StaticVocabularyTable) else x for x in found)
    return [table for table in tables if hasattr(table, "export")]


def restored_epoch(model: Any) -> int | None:
    """The epoch that a backup has set. `fit` prefers it to its `initial_epoch`."""
    return model._initial_epoch


def set_restored_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


def backup_paths(backup: Any, folder: str) -> dict[str, str]:
    """The attributes that make a `BackupAndRestore` keep its files in `folder`."""
    require(backup, *_BACKUP_FILES)
    names = {name: os.path.basename(getattr(backup, name)) for name in _BACKUP_FILES}
    return {"backup_dir": folder, **{key: os.path.join(folder, n) for key, n in names.items()}}


def has_backup(backup: Any) -> bool:
    """Whether a `BackupAndRestore` has weights to load."""
    return tf.io.gfile.exists(os.fspath(backup._weights_path))


def back_up(backup: Any, epoch: int) -> None:
    """Has a `BackupAndRestore` save now, for a restart in `epoch`."""
    backup._current_epoch = epoch
    backup._save_model()


def fast_forward(epochs: Any, whole_epochs: int, steps: int) -> None:
    """Makes the next epoch go on where the data would be after so many epochs and further steps."""

    def read(step: tuple[Any, ...]) -> None:
        for _ in range(epochs.steps_per_execution):
            next(step[-1])

    def once(_: Any, enumerate_steps: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        del vars(epochs)["_enumerate_iterator"]
        for _ in range(whole_epochs):
            # An epoch of known length that has an iterator to itself need only be started.
            in_full = epochs.steps_per_epoch or epochs.num_batches is None
            with epochs.catch_stop_iteration():
                for step in enumerate_steps():
                    if in_full or step[0] == 0:
                        read(step)
        for step in enumerate_steps():
            if step[0] >= steps:
                yield step
                continue
            for _ in zip(range(epochs.steps_per_execution), step[-1]):
                pass

    wrap_method(epochs, "_enumerate_iterator", once)


@contextlib.contextmanager
def calling_in_turn(callback_list: Any) -> Iterator[None]:
    """Keeps a `CallbackList` from ending a training step's callbacks on another thread."""
    before, callback_list._async_train = callback_list._async_train, False
    try:
        yield
    finally:
        callback_list._async_train = before


def set_value(variable: Any, value: Any) -> None:
    """Assigns to a Keras variable. Of one that is summed when read, one copy gets all of it."""
    inner = variable.value
    summed = inner.synchronization == tf.VariableSynchronization.ON_READ
    if not (summed and inner.aggregation == tf.VariableAggregation.SUM):
        variable.assign(value)
        return
    is_chief = inner.distribute_strategy.extended.should_checkpoint
    for at, copy in enumerate(inner.values):
        copy.assign(value if is_chief and at == 0 else tf.zeros_like(value))
