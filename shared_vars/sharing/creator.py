"""The variable creators: one that stores, and one that reuses."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, MutableMapping
from typing import Any, Protocol

from shared_vars.sharing import names, sites
from shared_vars.sharing.index import Ledger
from shared_vars.sharing.matching import Claims
from shared_vars.sharing.requests import Request

Creator = Callable[..., Any]


class Shelf(Protocol):
    """Where creators find and put variables."""

    def ledger(self) -> Ledger: ...

    def put(self, name: str | None, request: Request, variable: Any) -> None: ...


def checked_device_id(device_id: Any) -> int:
    if isinstance(device_id, bool) or not hasattr(device_id, "__index__"):
        raise TypeError(f"device_id must be an integer such as 0 or 1, not {device_id!r}.")
    if device_id < 0:
        raise ValueError(f"device_id must be 0 or more, not {device_id}.")
    return operator.index(device_id)


def storing(shelf: Shelf) -> Creator:
    """The first device's creator."""
    opener = sites.current_site()
    state = threading.local()

    def create(next_creator: Creator, **arguments: Any) -> Any:
        if getattr(state, "creating", False):
            # Made by an initializer, which no other device runs: none will ask for it.
            return next_creator(**arguments)
        state.creating = True
        try:
            variable = next_creator(**arguments)
        finally:
            state.creating = False
        shelf.put(arguments.get("name"), Request.capture(arguments, opener), variable)
        return variable

    return create


def reusing(shelf: Shelf, device_id: int, progress: dict[int, Claims]) -> Creator:
    """Another device's creator. Creators that have one `progress` carry on from each other."""
    opener = sites.current_site()

    def reuse(next_creator: Creator, **arguments: Any) -> Any:
        del next_creator
        ledger = shelf.ledger()
        if device_id not in progress or progress[device_id].ledger is not ledger:
            progress[device_id] = Claims(ledger, device_id)
        return progress[device_id].claim(Request.capture(arguments, opener))

    return reuse


class _Variables(list[Any]):
    """A list in a dict store. The ledger hangs on the lists, so clearing the dict frees it."""

    ledger: Ledger


class DictShelf:
    """Keeps a dict in TensorFlow's layout: canonical name to variables in creation order."""

    def __init__(self, store: MutableMapping[str, list[Any]]) -> None:
        self._store = store
        self.ledger()

    def ledger(self) -> Ledger:
        first = next(iter(self._store.values()), None)
        return first.ledger if isinstance(first, _Variables) else self._adopt()

    def put(self, name: str | None, request: Request, variable: Any) -> None:
        ledger = self.ledger()
        with ledger.lock:
            ledger.add(request, variable)
            self._list(names.canonicalize_name(name), ledger).append(variable)

    def _adopt(self) -> Ledger:
        """A ledger of whatever other code has put in the dict."""
        entries = list(self._store.items())
        for name, variables in entries:
            if not (
                isinstance(name, str)
                and isinstance(variables, list)
                and all(hasattr(variable, "assign") for variable in variables)
            ):
                raise ValueError(
                    f"store maps names to lists of variables, but has {name!r}: {variables!r}. "
                    "Start from an empty dict."
                )
        ledger = Ledger()
        for name, _ in entries:
            for variable in self._list(name, ledger):
                ledger.add(Request(name, {}), variable)
        return ledger

    def _list(self, name: str, ledger: Ledger) -> _Variables:
        variables = self._store.get(name, [])
        if not isinstance(variables, _Variables):
            variables = self._store[name] = _Variables(variables)
            variables.ledger = ledger
        return variables
