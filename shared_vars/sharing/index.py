"""The first device's variables, indexed so that no lookup scans them."""

from __future__ import annotations

import collections
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from shared_vars.sharing import names, sites
from shared_vars.sharing.requests import Request, Traits, traits_of

# A path's words by their position from its end. The names of outer owners are at -1, -2 and so on.
Words = dict[int, str]


@dataclasses.dataclass(eq=False)
class Record:
    """A stored variable. `variable` is None if the attempt that made it has failed."""

    order: int
    request: Request
    variable: Any
    traits: Traits
    shared_with: dict[int, str] = dataclasses.field(default_factory=dict)  # Device: evidence.
    adaptable_owners: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)


class SiteTree:
    """Records in creation order, and below them the same records, split by each next caller."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.callers: dict[sites.Call, SiteTree] = {}

    def add(self, record: Record) -> None:
        tree = self
        tree.records.append(record)
        for call in record.request.site:
            if call not in tree.callers:
                tree.callers[call] = SiteTree()
            tree = tree.callers[call]
            tree.records.append(record)

    def along(self, site: sites.Site) -> Iterator[SiteTree]:
        """This tree, then the records that share one call with `site`, then two, and so on."""
        tree = self
        yield tree
        for call in site:
            if call not in tree.callers:
                return
            tree = tree.callers[call]
            yield tree


def words_of(path: str, request: Request) -> Words:
    """The words of `path`, and the names of the request's outer owners."""
    outer = {-1 - position: name for position, name in enumerate(request.outer_owners)}
    return {**dict(enumerate(names.words(path))), **outer}


class Family:
    """Records whose paths differ in counters alone."""

    def __init__(self) -> None:
        self.members = SiteTree()
        self._words: list[Words] = []  # Of each record.
        self._known: set[tuple[int, str]] = set()
        # For each set of positions that a request has asked about: the records by the words there.
        self._groups: dict[tuple[int, ...], dict[Hashable, SiteTree]] = {}

    def add(self, record: Record, path: str) -> None:
        words = words_of(path, record.request)
        self.members.add(record)
        self._words.append(words)
        self._known.update(words.items())
        for positions in self._groups:
            self._group(positions, record, words)

    def known_words(self, words: Words) -> Words:
        """Those of `words` that some record has in the same position.

        Any other word holds a counter that has grown since the first device ran, so it tells
        nothing. Outer owners depend on the route of a call, and are left out if no record has them.
        """
        known = dict(word for word in words.items() if word in self._known)
        if self.having(known) is None:
            return {position: word for position, word in known.items() if position >= 0}
        return known

    def having(self, words: Words) -> SiteTree | None:
        """The records that have all of these words."""
        positions = tuple(words)
        if positions not in self._groups:
            self._groups[positions] = collections.defaultdict(SiteTree)
            for record, its_words in zip(self.members.records, self._words):
                self._group(positions, record, its_words)
        return self._groups[positions].get(tuple(words.values()))

    def _group(self, positions: tuple[int, ...], record: Record, words: Words) -> None:
        self._groups[positions][tuple(map(words.get, positions))].add(record)


class Index:
    """Every record of one store. Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.records: list[Record] = []
        self.tf_keras_owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._families: dict[Hashable, Family] = collections.defaultdict(Family)
        self._by_place: dict[Hashable, SiteTree] = collections.defaultdict(SiteTree)
        self._list_lengths: dict[Hashable, set[int | None]] = collections.defaultdict(set)
        self._fallbacks_indexed = 0

    def add(self, request: Request, variable: Any) -> Record:
        record = Record(len(self.records), request, variable, traits_of(variable))
        self.records.append(record)
        self._families[names.without_counters(request.path)].add(record, request.path)
        for count, place in enumerate(request.places, 1):
            self._by_place[_place_key(request, count)].add(record)
            self._list_lengths[place.holder, place.name].add(place.length)
        return record

    def live_records(self) -> list[Record]:
        return [record for record in self.records if record.variable is not None]

    def family(self, request: Request) -> tuple[Family, str] | None:
        """The records that may answer a request, and the path to tell them apart by.

        They have its path, counters aside, or else its path with all owners filled in. Failing
        that, they were made by the same code and share the longest ending of its path, as towers
        under unrelated name scopes do.
        """
        family = self._families.get(names.without_counters(request.path))
        if family is not None:
            return family, request.path
        self._index_fallbacks()
        endings = names.suffixes(request.path)
        choices = [(site, ending) for site in (request.site_in_scope, None) for ending in endings]
        for kind, path in [("full", request.full_path), *choices]:
            family = self._families.get((kind, names.without_counters(path)))
            if family is not None:
                return family, path
        return None

    def tower_family(self, request: Request) -> tuple[Family, str] | None:
        """The records that have the request's path but for the name of a top-level owner."""
        if request.tower_path is None:
            return None
        self._index_fallbacks()
        family = self._families.get(("tower", names.without_counters(request.tower_path)))
        return None if family is None else (family, request.tower_path)

    def in_same_places(self, request: Request) -> SiteTree | None:
        """The records whose owners were kept in the most of the same places as the request's."""
        found = None
        for count, place in enumerate(request.places, 1):
            tree = self._by_place.get(_place_key(request, count))
            # If a list grew as its layers were built, an index says no more than creation order.
            if tree is None or len(self._list_lengths[place.holder, place.name]) > 1:
                break
            found = tree
        return found

    def _index_fallbacks(self) -> None:
        for record in self.records[self._fallbacks_indexed :]:
            request = record.request
            # A variable that other code put in a dict store has no traits, and fits any site.
            site = request.site_in_scope if request.traits else None
            endings = [(site, ending) for ending in names.suffixes(request.path)]
            tower = [("tower", request.tower_path)] if request.tower_path else []
            for kind, path in [("full", request.full_path), *endings, *tower]:
                self._families[kind, names.without_counters(path)].add(record, path)
        self._fallbacks_indexed = len(self.records)


def _place_key(request: Request, count: int) -> Hashable:
    """The first `count` places, with the names of the variable and of its owner."""
    return request.places[:count], *names.plain_parts(request.path)[-2:]
