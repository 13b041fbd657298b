"""Makes Keras 3's `fit` on several workers act as one: one state, one writer and one stop.

Importing this package imports Keras.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_fit
from shared_vars._tf.classes import wrap_method
from shared_vars.keras_steps.cluster_fit import saving, writers
from shared_vars.keras_steps.cluster_fit.resuming import Resuming
from shared_vars.keras_steps.cluster_fit.stopping import Stopping
from shared_vars.workers import sigterm
from shared_vars.workers.bulletin import bulletin_of
from shared_vars.workers.peers import OnlyWorker, peers_of


def adopt(model: Any) -> None:
    """For a model that is being compiled. Only a multi-worker strategy's is changed."""
    if isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        wrap_method(model, "fit", _fit)
        saving.adopt(model)


def _fit(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    peers = peers_of(model.distribute_strategy)
    call = _Call(type(model).fit, args, kwargs)
    given = call.get("callbacks", None)
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(given.callbacks) if is_list else keras.tree.flatten(given or [])
    if peers is None and any(isinstance(x, keras.callbacks.BackupAndRestore) for x in callbacks):
        peers = OnlyWorker()
    if peers is None or not call.takes_callbacks:
        return stock(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        cleaner = stack.enter_context(writers.one_for_each_folder(peers, callbacks))
        initial_epoch = int(call.get("initial_epoch", 0))
        resuming = Resuming(peers, callbacks, initial_epoch)
        if initial_epoch != resuming.initial_epoch:
            call.set("initial_epoch", resuming.initial_epoch)
        stack.enter_context(resuming.in_charge(model))
        stopping = Stopping(peers, bulletin_of(model.distribute_strategy), resuming.back_up)
        if resuming.any_backs_up:
            stack.enter_context(sigterm.held_back(stopping.terminate))
        joined = [resuming.first, *callbacks, cleaner, resuming, stopping]
        if is_list:
            stack.enter_context(keras_fit.calling_in_turn(given, joined))
            given.set_model(model)
        else:
            call.set("callbacks", joined)
        history = stock(*call.args, **call.kwargs)
        # Once all are here, every writer has closed its files.
        peers.exchange("fitted", None, "ending fit", patient=True)
    return history


class _Call:
    """The arguments of a call to `fit`, which a model's class may have given another signature."""

    def __init__(self, fit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        own = inspect.getfullargspec(inspect.unwrap(fit))
        stock = inspect.getfullargspec(inspect.unwrap(keras.Model.fit)).args
        # Further positional arguments are taken to go on to Keras's `fit`.
        self._names = [*own.args, *(stock[len(own.args) :] if own.varargs else ())][1:]
        self.takes_callbacks = bool(own.varkw) or "callbacks" in [*own.args, *own.kwonlyargs]

    def get(self, name: str, default: Any) -> Any:
        return dict(zip(self._names, self.args), **self.kwargs).get(name, default)

    def set(self, name: str, value: Any) -> None:
        if name in self._names[: len(self.args)]:
            self.args[self._names.index(name)] = value
        else:
            self.kwargs[name] = value
