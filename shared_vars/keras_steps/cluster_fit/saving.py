"""Makes the files that a Keras model writes appear whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
from typing import Any

import tensorflow as tf

from shared_vars._tf import keras_fit
from shared_vars._tf.classes import wrap_method
from shared_vars.workers import files
from shared_vars.workers.peers import peers_of

_HUB = "hf://"  # Keras uploads to it in one commit.


def adopt(model: Any) -> None:
    """Changes a multi-worker strategy's model: those of its methods that begin with `filepath`."""
    if isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        for name, wrapper in {"save": _save, "save_weights": _weights, "export": _export}.items():
            if list(inspect.signature(getattr(type(model), name)).parameters)[1:2] == ["filepath"]:
                wrap_method(model, name, wrapper)


def _weights(model: Any, stock: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """A TensorFlow checkpoint, which tf_keras writes to other paths, is renamed into place."""
    is_checkpoint = not str(filepath).endswith((".h5", ".hdf5", ".keras", ".json"))
    save = stock if is_checkpoint else functools.partial(_save, model, stock)
    return save(filepath, *args, **kwargs)


def _save(model: Any, stock: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(stock).bind(filepath, *args, **kwargs).arguments
    overwrites = {**kwargs, **arguments}.get("overwrite", True)
    with _staged(model, filepath) as partial:
        asks = not overwrites and partial is not filepath and tf.io.gfile.exists(filepath)
        if asks and not keras_fit.may_overwrite(filepath):
            return None
        return stock(partial, *args, **kwargs)


def _export(model: Any, stock: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras prints where it has saved the model, which must be the path that the user gave."""
    with _staged(model, filepath) as partial:
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                return stock(partial, *args, **kwargs)
        finally:
            print(printed.getvalue().replace(str(partial), str(filepath)), end="")


def _staged(model: Any, path: Any) -> contextlib.AbstractContextManager[Any]:
    if not isinstance(path, (str, os.PathLike)) or os.fspath(path).startswith(_HUB):
        return contextlib.nullcontext(path)
    peers = peers_of(model.distribute_strategy)
    return files.staged(path, 0 if peers is None else peers.roster.rank)
