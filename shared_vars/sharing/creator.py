"""The variable creators: one that stores, and one that reuses."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, Protocol

from shared_vars._tf import variable_makers
from shared_vars.sharing import names, owners, sites
from shared_vars.sharing.index import Index, Record
from shared_vars.sharing.matching import Claims
from shared_vars.sharing.mismatch import VariableMismatchError
from shared_vars.sharing.requests import Request

Creator = Callable[..., Any]
# Is shown each variable that a creator returns, with its owners.
Observer = Callable[[Record, Sequence[owners.Owner]], None]


class Storage(Protocol):
    """Where creators find and put variables."""

    def index(self) -> Index: ...

    def put(self, name: str | None, request: Request, variable: Any) -> Record: ...


def checked_device_id(device_id: Any) -> int:
    if isinstance(device_id, bool) or not hasattr(device_id, "__index__"):
        raise TypeError(f"device_id must be an integer such as 0 or 1, not {device_id!r}.")
    if device_id < 0:
        raise ValueError(f"device_id must be 0 or more, not {device_id}.")
    return operator.index(device_id)


def storing(storage: Storage, observe: Observer | None = None) -> Creator:
    """The first device's creator."""
    opener = sites.current_site()
    state = threading.local()

    def create(next_creator: Creator, **arguments: Any) -> Any:
        if getattr(state, "creating", False):
            # Another variable's initializer is making it, and other devices run no initializers.
            return next_creator(**arguments)
        state.creating = True
        try:
            variable = next_creator(**arguments)
        finally:
            state.creating = False
        request, its_owners = Request.capture(arguments, opener)
        record = storage.put(arguments.get("name"), request, variable)
        if observe:
            observe(record, its_owners)
        return variable

    return create


def reusing(
    storage: Storage, device_id: int, progress: dict[int, Claims], observe: Observer | None = None
) -> Creator:
    """Another device's creator. `progress` holds what each device has taken so far."""
    opener = sites.current_site()

    def reuse(next_creator: Creator, **arguments: Any) -> Any:
        del next_creator
        index = storage.index()
        if device_id not in progress or progress[device_id].index is not index:
            progress[device_id] = Claims(index, device_id)
        request, its_owners = Request.capture(arguments, opener)
        try:
            record = progress[device_id].claim(request)
        except VariableMismatchError as error:
            if owners.deferred_variable(sites.stack()) is not None:
                variable_makers.fail_deferred_variables(error)
            raise
        if observe:
            observe(record, its_owners)
        return record.variable

    vars(reuse)["reuses_variables"] = True
    return reuse


def is_reusing(creator: Creator) -> bool:
    """Whether `reusing` made it."""
    return hasattr(creator, "reuses_variables")


class OwnStorage:
    """The storage of a `VariableStore`, or of one `strategy.run`."""

    def __init__(self) -> None:
        self._index = Index()

    def index(self) -> Index:
        return self._index

    def put(self, name: str | None, request: Request, variable: Any) -> Record:
        index = self._index
        with index.lock:
            return index.add(request, variable)

    def clear(self) -> None:
        self._index = Index()


class _Variables(list[Any]):
    """A list in a dict store. Only these lists refer to the index, so it is freed with them."""

    store_index: Index


class DictStorage:
    """Keeps a dict in TensorFlow's layout: canonical name to variables in creation order."""

    def __init__(self, store: MutableMapping[str, list[Any]]) -> None:
        self._store = store
        self.index()

    def index(self) -> Index:
        first = next(iter(self._store.values()), None)
        return first.store_index if isinstance(first, _Variables) else self._index_existing()

    def put(self, name: str | None, request: Request, variable: Any) -> Record:
        index = self.index()
        with index.lock:
            self._list(names.canonicalize_name(name), index).append(variable)
            return index.add(request, variable)

    def _index_existing(self) -> Index:
        """An index of whatever other code has put in the dict."""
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
        index = Index()
        for name, _ in entries:
            for variable in self._list(name, index):
                index.add(Request(name, {}, name), variable)
        return index

    def _list(self, name: str, index: Index) -> _Variables:
        variables = self._store.get(name, [])
        if not isinstance(variables, _Variables):
            variables = self._store[name] = _Variables(variables)
            variables.store_index = index
        return variables
