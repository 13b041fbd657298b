"""What Keras's callbacks, and their subclasses, keep from one epoch to the next."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shared_vars._tf import keras_fit
from shared_vars.keras_steps.cluster_fit.backups import Bookmark
from shared_vars.workers import files


def by_key(callbacks: Sequence[Any]) -> dict[str, Any]:
    """A key, such as "EarlyStopping-val_loss-0", survives most changes to the list of callbacks."""
    found: dict[str, Any] = {}
    for callback in filter(_kind, callbacks):
        stem = re.sub(r"[^\w-]", "_", f"{_kind(callback)}-{getattr(callback, 'monitor', '')}-")
        found[f"{stem}{sum(key.startswith(stem) for key in found)}"] = callback
    return found


def counts(callback: Any) -> dict[str, Any]:
    """Its state, as JSON data, apart from its `best_weights`."""
    found = {name: np.asarray(getattr(callback, name)).tolist() for name in _names(callback)}
    if isinstance(callback, keras.callbacks.CSVLogger):
        found["lines"] = len(_lines(callback.filename))
    return {**found, "has_weights": best_weights(callback) is not None}


def best_weights(callback: Any) -> list[Any] | None:
    return callback.best_weights if isinstance(callback, keras.callbacks.EarlyStopping) else None


def restore(callback: Any, saved: Mapping[str, Any], weights: list[Any] | None) -> None:
    """Undoes the reset in the callback's `on_train_begin`."""
    for name in saved.keys() & _names(callback):
        setattr(callback, name, saved[name])
    if weights is not None:
        callback.best_weights = weights


@contextlib.contextmanager
def logs_continued(
    callbacks: Mapping[str, Any], mark: Bookmark | None, rank: int
) -> Iterator[None]:
    """Has each `CSVLogger` append, once its file has lost the epochs that will be run again."""
    with contextlib.ExitStack() as stack:
        for key, logger in callbacks.items():
            if not isinstance(logger, keras.callbacks.CSVLogger):
                continue
            stack.enter_context(keras_fit.replaced(logger, {"append": True, "append_header": True}))
            if mark and key in mark.callbacks:
                lines, count = _lines(logger.filename), mark.callbacks[key]["lines"]
                kept = lines[:count] + [x for x in lines[count:] if _is_before(x, mark.epoch)]
                if kept != lines:
                    files.write(logger.filename, b"".join(kept), rank)
        yield


def _kind(callback: Any) -> str:
    kinds = keras_fit.CALLBACK_COUNTS
    return next((x for x in kinds if isinstance(callback, getattr(keras.callbacks, x))), "")


def _names(callback: Any) -> list[str]:
    """Some are made in `on_train_begin`, which a subclass may override."""
    return [name for name in keras_fit.CALLBACK_COUNTS[_kind(callback)] if hasattr(callback, name)]


def _lines(path: str) -> list[bytes]:
    return tf.io.read_file(path).numpy().splitlines(True) if tf.io.gfile.exists(path) else []


def _is_before(line: bytes, epoch: int) -> bool:
    """Whether it is a whole row of an earlier epoch. Some logs are longer than the chief's."""
    number = re.match(rb"\d+", line)
    return number is not None and int(number[0]) < epoch and line.endswith(b"\n")
