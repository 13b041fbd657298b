"""`VariableStore` and `make_fn`, the two ways to get a sharing creator."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import autograph, keras_owners
from shared_vars.sharing import adapted_layers, creator, reuse
from shared_vars.sharing.index import Record
from shared_vars.sharing.matching import Claims
from shared_vars.sharing.owners import Owner
from shared_vars.sharing.report import SharingReport
from shared_vars.sharing.tower_layers import TowerLayers


class VariableStore:
    """Holds the first device's variables for the other devices.

    >>> store = VariableStore()
    >>> with store.scope(0):
    ...     first = tf.Variable(1.0, name="w")
    >>> with store.scope(1):
    ...     second = tf.Variable(2.0, name="w_1")
    >>> second is first
    True
    """

    def __init__(self) -> None:
        self._storage = creator.OwnStorage()
        self._progress: dict[int, Claims] = {}
        self._changed = threading.Condition()
        self._builders: list[int] = []  # The ids of the threads that are inside scope(0).
        self._built = False
        self._failure: BaseException | None = None

    def __len__(self) -> int:
        return len(self._storage.index().live_records())

    @autograph.unconverted
    def scope(
        self, device_id: int, *, timeout: float | None = 300.0
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which device 0 creates variables and every other device reuses them.

        A device that enters again carries on where it left off. Any device but the first waits
        until the first has left its scope, and raises the first's error if it failed. A Keras
        layer that such a device makes here cannot make variables outside this context.

        Args:
            device_id: The tower's number, from 0.
            timeout: Seconds to wait before a TimeoutError, or None for no limit.
        """
        device_id = creator.checked_device_id(device_id)
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}.")
        return self._other_scope(device_id, timeout) if device_id else self._first_scope()

    def report(self) -> SharingReport:
        """A table of the stored variables, who shares each, and on what evidence.

        It is a string that also has `as_dict()`.
        """
        return SharingReport.of(self._storage.index().live_records())

    def clear(self) -> None:
        """Releases the variables and makes the store as new."""
        with self._changed:
            self._storage.clear()
            self._progress.clear()
            self._built, self._failure = False, None

    @contextlib.contextmanager
    def _first_scope(self) -> Iterator[None]:
        records = self._storage.index().records
        before = len(records)
        with self._changed:
            self._builders.append(threading.get_ident())
            self._failure = None
        try:
            with self._creating(0):
                yield
        except BaseException as error:
            # After a retry, the others must not get the variables of the attempt that failed.
            for record in records[before:]:
                record.variable = None
            self._failure = error
            raise
        finally:
            with self._changed:
                self._builders.remove(threading.get_ident())
                self._built = True
                self._changed.notify_all()

    @contextlib.contextmanager
    def _other_scope(self, device_id: int, timeout: float | None) -> Iterator[None]:
        with self._changed:
            if threading.get_ident() in self._builders:
                raise RuntimeError(
                    f"scope({device_id}) cannot open inside scope(0): leave it first."
                )
            if not self._changed.wait_for(self._first_is_done, timeout):
                state = "is still inside" if self._builders else "has not entered"
                raise TimeoutError(
                    f"Device {device_id} waited {timeout} s for the first device, which {state} "
                    "scope(0). Build the first tower first, or pass a longer timeout."
                )
            if self._failure is not None:
                raise self._failure
        with self._creating(device_id):
            yield

    @contextlib.contextmanager
    def _creating(self, device_id: int) -> Iterator[None]:
        layers = TowerLayers(device_id)
        create = _tower_creator(self._storage, device_id, self._progress, layers)
        with tf.variable_creator_scope(create):
            yield
        layers.note_end_of_scope()

    def _first_is_done(self) -> bool:
        return not self._builders and (self._built or bool(self._storage.index().records))


@autograph.unconverted
def make_fn(
    store: MutableMapping[str, list[Any]] | VariableStore, device_id: int
) -> creator.Creator:
    """Returns a creator for `tf.variable_creator_scope` that shares variables through `store`.

    Device 0 creates variables and stores them. Any other device gets the stored variable that it
    means, or a VariableMismatchError; it never creates one or runs an initializer. Each creator
    starts from the beginning of the store, and none waits for another. A Keras layer that a later
    device makes under its creator cannot make variables outside it.

    >>> store = {}
    >>> for device_id in range(2):
    ...     with tf.variable_creator_scope(make_fn(store, device_id)):
    ...         print(tf.Variable(device_id + 10, name="w").numpy())
    10
    10

    Args:
        store: A dict, empty at first, or a VariableStore. Give every device the same one.
        device_id: The tower's number, from 0.
    """
    storage: creator.Storage
    if isinstance(store, VariableStore):
        storage = store._storage  # noqa: SLF001
    elif isinstance(store, MutableMapping):
        storage = creator.DictStorage(store)
    else:
        raise TypeError(f"store must be a dict or a VariableStore, not {type(store).__name__}.")
    device_id = creator.checked_device_id(device_id)
    return _tower_creator(storage, device_id, {}, TowerLayers(device_id))


def _tower_creator(
    storage: creator.Storage,
    device_id: int,
    progress: dict[int, Claims],
    layers: TowerLayers,
) -> creator.Creator:
    """Shares variables, and keeps in step what Keras and TF1 derive from them in each tower."""

    def observe(record: Record, owners: Sequence[Owner]) -> None:
        if owners:
            adapted_layers.link(owners[0].value, record)
        layers.note_owners([owner.value for owner in owners], storage)
        if device_id:
            reuse.treat_as_reused(record.variable)

    if device_id:
        create = creator.reusing(storage, device_id, progress, observe)
    else:
        create = creator.storing(storage, observe)
    keras_owners.on_new_layer_under(create, layers.note_constructed)
    return create
