"""Private parts of Keras 3's `fit`, `predict` and callbacks. Keras is imported only by callers."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops.lookup_ops import LookupInterface

from shared_vars._tf.classes import require, wrap_method

TRAINER = "keras.src.backend.tensorflow.trainer"
LEGACY_TRAINER = "tf_keras.src.engine.training"
_BACKUP_FILES = (
    "_weights_path",
    "_training_metadata_path",
    "_prev_weights_path",
    "_prev_training_metadata_path",
)
_SAVING_BY_STEPS = ("_batches_seen_since_last_saving", "_last_batch_seen")
# By the name of their class, what Keras's callbacks count while `fit` runs.
CALLBACK_COUNTS = {
    "BackupAndRestore": _SAVING_BY_STEPS,
    "CSVLogger": ("keys",),
    "EarlyStopping": ("best", "best_epoch", "stopped_epoch", "wait"),
    "ModelCheckpoint": ("best", *_SAVING_BY_STEPS),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
}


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
        if name in ("fit", "evaluate", "predict") and module in (TRAINER, LEGACY_TRAINER):
            own, is_legacy = frame.f_locals, module == LEGACY_TRAINER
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


def spare_copies(backup: Any) -> dict[str, str]:
    """By a file's name, where a backup with `double_checkpoint` keeps the one before."""
    paths = [os.fspath(getattr(backup, name)) for name in _BACKUP_FILES]
    names = map(os.path.basename, paths[:2])
    return dict(zip(names, paths[2:])) if backup.double_checkpoint else {}


def back_up(backup: Any, epoch: int, folder: str) -> None:
    """Has a `BackupAndRestore` save its files in `folder` now, for a restart in `epoch`."""
    backup._current_epoch = epoch
    with replaced(backup, backup_paths(backup, folder)):
        type(backup)._save_model(backup)


def deferring(backup: Any, notify: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """In this block, a `BackupAndRestore` calls `notify` whenever it would save."""
    require(backup, "_save_model")
    return replaced(backup, {"_save_model": notify})


@contextlib.contextmanager
def replaced(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Gives a callback or a model other attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def may_overwrite(path: Any) -> bool:
    """Asks the user, as Keras does for `overwrite=False`."""
    from keras.src.utils import io_utils

    return io_utils.ask_to_proceed_with_overwrite(path)


def fast_forward(epochs: Any, ends: Sequence[int | None], steps: int) -> None:
    """Makes the next epoch go on where the data would be after some epochs and further steps.

    Keras opens a new iterator, and so draws a new order, at moments that depend on where the data
    has run out. So its own loop is run, with the same ends.

    Args:
        epochs: The iterator of `fit`.
        ends: How many steps each earlier epoch had, or None if that is not known.
        steps: How many steps of the next epoch are done.
    """

    def read(step: tuple[Any, ...]) -> int:
        return sum(1 for _ in zip(range(epochs.steps_per_execution), step[-1]))

    def once(_: Any, enumerate_steps: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        del vars(epochs)["_enumerate_iterator"]
        for end in ends:
            with epochs.catch_stop_iteration():
                for step in enumerate_steps():
                    # An epoch that has an iterator to itself need only be started.
                    reads = step[0] == 0 or end is None or epochs.steps_per_epoch
                    if not (read(step) if reads else step[0] < end):
                        raise StopIteration
        for step in enumerate_steps():
            if step[0] >= steps:
                yield step
            else:
                read(step)

    wrap_method(epochs, "_enumerate_iterator", once)


def calling_in_turn(own: Any, callbacks: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Has a program's `CallbackList` call other callbacks for a while, all on the main thread."""
    require(own, "_async_train")
    return replaced(own, {"callbacks": callbacks, "_async_train": False})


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
