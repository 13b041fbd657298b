"""The first device's variables, indexed so that no lookup scans them."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Hashable
from typing import Any

from shared_vars.sharing import names, sites
from shared_vars.sharing.requests import Request, Traits, traits_of


@dataclasses.dataclass(eq=False)
class Record:
    """A stored variable. `variable` is None once it has been withdrawn."""

    order: int
    request: Request
    variable: Any
    traits: Traits
    shared_with: dict[int, str] = dataclasses.field(default_factory=dict)  # Device: evidence.


class Branch:
    """The records, in creation order, whose sites begin with the same calls."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.callers: dict[sites.Call, Branch] = {}

    def add(self, record: Record) -> None:
        branch = self
        branch.records.append(record)
        for call in record.request.site:
            if call not in branch.callers:
                branch.callers[call] = Branch()
            branch = branch.callers[call]
            branch.records.append(record)


class Family:
    """Records whose paths differ in counters alone: by site, and by site within each path."""

    def __init__(self) -> None:
        self.everyone = Branch()
        self._words: list[list[str]] = []  # Of each record's path.
        self._known: set[tuple[int, str]] = set()
        # For each choice of places that a request has needed: the records by their words there.
        self._groups: dict[tuple[int, ...], dict[tuple[str, ...], Branch]] = {}

    def add(self, record: Record, path: str) -> None:
        words = names.words(path)
        self.everyone.add(record)
        self._words.append(words)
        self._known.update(enumerate(words))
        for places in self._groups:
            self._group(places, record, words)

    def known_words(self, path: str) -> dict[int, str]:
        """The words of `path` that some record has in the same place.

        Any other word holds a counter that has run on since the first device, and says nothing.
        """
        return dict(word for word in enumerate(names.words(path)) if word in self._known)

    def having(self, known: dict[int, str]) -> Branch | None:
        """The records that have all of these words."""
        places = tuple(known)
        if places not in self._groups:
            self._groups[places] = {}
            for record, words in zip(self.everyone.records, self._words):
                self._group(places, record, words)
        return self._groups[places].get(tuple(known.values()))

    def _group(self, places: tuple[int, ...], record: Record, words: list[str]) -> None:
        key = tuple(words[place] for place in places)
        self._groups[places].setdefault(key, Branch()).add(record)


class Ledger:
    """Every record of one store. Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.records: list[Record] = []
        self._families: dict[Hashable, Family] = {}
        self._suffixes_indexed = 0

    def add(self, request: Request, variable: Any) -> None:
        record = Record(len(self.records), request, variable, traits_of(variable))
        self.records.append(record)
        self._file(names.without_counters(request.path), record, request.path)

    def family(self, request: Request) -> tuple[Family, str] | None:
        """The records that may answer a request, and the part of its path to tell them apart by.

        They have its path, counters aside. Failing that, they were made by the same code and share
        the longest ending of its path, as towers under unrelated name scopes do.
        """
        family = self._families.get(names.without_counters(request.path))
        if family is not None:
            return family, request.path
        self._index_suffixes()
        for site in (request.site_in_scope, None):
            for suffix in names.suffixes(request.path):
                family = self._families.get((site, names.without_counters(suffix)))
                if family is not None:
                    return family, suffix
        return None

    def _index_suffixes(self) -> None:
        for record in self.records[self._suffixes_indexed :]:
            # A variable that other code put in a dict store has no traits, and fits any site.
            site = record.request.site_in_scope if record.request.traits else None
            for suffix in names.suffixes(record.request.path):
                self._file((site, names.without_counters(suffix)), record, suffix)
        self._suffixes_indexed = len(self.records)

    def _file(self, key: Hashable, record: Record, path: str) -> None:
        if key not in self._families:
            self._families[key] = Family()
        self._families[key].add(record, path)
