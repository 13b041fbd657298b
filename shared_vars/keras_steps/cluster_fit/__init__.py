"""Makes Keras 3's `fit` on several workers act as one: one state, one writer and one stop.

Importing this package imports Keras.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from shared_vars._tf import keras_fit
from shared_vars._tf.classes import wrap_method
from shared_vars.keras_steps.cluster_fit import writers
from shared_vars.keras_steps.cluster_fit.bookmark import Bookmark
from shared_vars.keras_steps.cluster_fit.resuming import Resuming
from shared_vars.keras_steps.cluster_fit.stopping import Stopping
from shared_vars.workers import sigterm, state
from shared_vars.workers.bulletin import bulletin_of
from shared_vars.workers.peers import Peers, peers_of


def adopt(model: Any) -> None:
    """For a model that is being compiled. On one worker it is left as it is."""
    if peers_of(model.distribute_strategy) is not None:
        wrap_method(model, "fit", _fit)


def _fit(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    peers = peers_of(model.distribute_strategy)
    call = _Call(type(model).fit, args, kwargs)
    if peers is None or not call.takes_callbacks:
        return stock(*args, **kwargs)
    given = call.get("callbacks", None)
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(given.callbacks) if is_list else keras.tree.flatten(given or [])
    backups = [each for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)]

    mine = {
        "initial_epoch": int(call.get("initial_epoch", 0)),
        "seed": peers.seeds.getrandbits(62),
        "backs_up": bool(backups),
        "restores": any(map(keras_fit.has_backup, backups)),
        "bookmark": Bookmark.read(backups[0]) if backups and peers.roster.rank == 0 else None,
    }
    everyone = peers.exchange("fit", mine, "starting fit", patient=True)
    chief = everyone[0]
    bookmark = chief["bookmark"] and Bookmark(**chief["bookmark"])
    seed = bookmark.seed if bookmark else chief["seed"]
    peers.seeds.seed(seed)
    if mine["initial_epoch"] != chief["initial_epoch"]:
        call.set("initial_epoch", chief["initial_epoch"])

    resuming = Resuming(bookmark, seed, chief["initial_epoch"], backups)
    stopping = Stopping(peers, bulletin_of(model.distribute_strategy), resuming.back_up)
    with contextlib.ExitStack() as stack:
        cleaner = stack.enter_context(writers.one_for_each_folder(peers, callbacks))
        alike = _BuildingAlike(everyone)
        if alike.a_peer_backs_up:
            stack.enter_context(sigterm.held_back(stopping.terminate))
        last = [cleaner, _FromChief(peers), resuming, stopping]
        joined = [alike, resuming.first, *callbacks, *last]
        if is_list:
            stack.enter_context(_holding(given, joined, model))
        else:
            call.set("callbacks", joined)
        history = stock(*call.args, **call.kwargs)
        # Once all are here, every writer has closed its files.
        peers.exchange("fitted", None, "ending fit", patient=True)
    return history


class _BuildingAlike(keras.callbacks.Callback):
    """Has every worker build what `BackupAndRestore` builds on some. It is listed first."""

    def __init__(self, everyone: list[dict[str, Any]]) -> None:
        super().__init__()
        self.a_peer_backs_up = any(each["backs_up"] for each in everyone)
        self._restores = any(each["restores"] for each in everyone)

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        if self._restores and optimizer is not None and not optimizer.built:
            optimizer.build(self.model.trainable_variables)


class _FromChief(keras.callbacks.Callback):
    """Listed after the callbacks that may load a state."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        state.take_chiefs(self._peers, model, keras_fit.optimizer_variables(model))
        epochs = self._peers.exchange("epoch", keras_fit.restored_epoch(model), "starting fit")
        keras_fit.set_restored_epoch(model, epochs[0])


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


@contextlib.contextmanager
def _holding(given: Any, callbacks: list[Any], model: Any) -> Iterator[None]:
    """Has a program's own `CallbackList` call other callbacks for a while, on the main thread."""
    before = given.callbacks
    given.callbacks = callbacks
    given.set_model(model)
    try:
        with keras_fit.calling_in_turn(given):
            yield
    finally:
        given.callbacks = before
