"""The rule that picks a stored variable for a request. docs/sharing.md states it in words."""

from __future__ import annotations

import operator
from typing import NamedTuple

from shared_vars.sharing import mismatch, names, sites
from shared_vars.sharing.index import Family, Index, Record, SiteTree, Words, words_of
from shared_vars.sharing.requests import Request


class _Match(NamedTuple):
    """A record that a request could get."""

    record: Record
    peers: SiteTree  # The records that fit as well as it does, itself included.
    depth: int  # How many calls its site has in common with the request's.
    evidence: str


class Claims:
    """The variables that one device has taken from an index. It gets each at most once.

    Args:
        will_confirm: Whether `confirm` is called when the device has finished. If so, a match
            that only the device's later requests can bear out is accepted until then.
    """

    def __init__(self, index: Index, device_id: int, *, will_confirm: bool = False) -> None:
        self.index = index
        self._device_id = device_id
        self._will_confirm = will_confirm
        self._taken: dict[Record, Request] = {}
        self._cursors: dict[SiteTree, int] = {}
        self._newest: dict[Family, Record] = {}
        self._from_site: dict[tuple[Family, sites.Site], Record] = {}
        self._renamed: dict[tuple[sites.Site, str, bool], tuple[Record, Request]] = {}
        # Groups in which the device must take every record, or else the given match was wrong.
        self._must_take_all: dict[SiteTree, Record] = {}
        self._taken_against_site: dict[Family, SiteTree] = {}
        self._taken_against_path: set[Family] = set()

    def claim(self, request: Request) -> Record:
        """The record of the variable that `request` means, or a VariableMismatchError."""
        with self.index.lock:
            refuse = self._refusal(request)
            family, path = self._family(request)
            known = family.known_words(words_of(path, request))
            match = self._choose(family, path, known, request)
            record = match.record
            self._check_leftover(family, known, record, request)
            self._check_earlier_matches(family, known, match, request)
            self._check_renaming(match, request)
            for trait, value in request.traits.items():
                # Creators between ours and the variable may change what was asked for.
                if value not in (record.request.traits.get(trait), record.traits.get(trait, value)):
                    raise refuse.different(record, trait)

            self._taken[record] = request
            self._from_site[family, request.site] = record
            if record.order >= self._newest.get(family, record).order:
                self._newest[family] = record
            record.shared_with[self._device_id] = match.evidence
            return record

    def confirm(self) -> None:
        """Raises if a doubtful match left unclaimed a variable that it could have meant."""
        with self.index.lock:
            for group, record in self._must_take_all.items():
                left = self._oldest_free(group)
                if left is not None and record in self._taken:
                    raise self._refusal(self._taken[record]).unconfirmed(record, left)

    def _family(self, request: Request) -> tuple[Family, str]:
        found = self.index.family(request)
        if found is None and not self._will_confirm:
            found = self.index.tower_family(request)
        return found or (Family(), request.path)  # It may still be matched by its place.

    def _choose(self, family: Family, path: str, known: Words, request: Request) -> _Match:
        """Weighs the path and the place against the site; creation order breaks a tie."""
        by_site = self._nearest(family.members, request, "site")
        by_place = self._by_place(family, known, request)
        if by_site is None:
            if by_place is not None:
                return by_place
            refuse, members = self._refusal(request), family.members.records
            raise refuse.exhausted(members) if members else refuse.unknown()

        named = family.having(known)
        narrowed = named is not None and len(named.records) < len(family.members.records)
        exact = all(position in known for position in range(len(names.words(path))))
        by_path = self._nearest(named, request, "path" if exact or narrowed else "site")
        match = by_path or by_site
        if by_place and (by_place.record is not match.record or match.evidence == "order"):
            match = by_place
        return (
            match
            if match.depth >= by_site.depth
            else self._resolve_conflict(family, match, by_site, request)
        )

    def _by_place(self, family: Family, known: Words, request: Request) -> _Match | None:
        """The record whose owner was kept where this one is, unless the names rule it out."""
        match = self._nearest(self.index.in_same_places(request), request, "place")
        if match is None or not names.one_ends_the_other(match.record.request.path, request.path):
            return None
        theirs = match.record.request
        words = words_of(theirs.path, theirs)
        differing = [at for at, word in known.items() if words.get(at, word) != word]
        if not differing:
            return match
        # Keras numbers unnamed layers afresh on each thread, so one layer more or less shifts the
        # numbers. The same line and the same place outweigh them, unless the list may be reordered.
        owners_word = len(names.words(request.path.rpartition("/")[2]))
        if request.owner_is_unnamed and differing == [owners_word] and theirs.site == request.site:
            by_path = self._nearest(family.having(known), request, "path")
            in_order = (
                request.places[0].length is None or not by_path or by_path.depth < match.depth
            )
            return match if match.evidence == "place" and in_order else None
        return None

    def _resolve_conflict(
        self, family: Family, match: _Match, by_site: _Match, request: Request
    ) -> _Match:
        """Picks by creation order where the path and the site disagree. `confirm` checks it."""
        if self._will_confirm and match.record.order < by_site.record.order:
            # The first device called this layer early, or else it made an extra one.
            self._must_take_all.setdefault(by_site.peers, match.record)
            self._taken_against_site.setdefault(family, SiteTree()).add(match.record)
            return match
        same_code = by_site.record.request.site == request.site
        if self._will_confirm and same_code and by_site.record is self._oldest_free(family.members):
            # This device's counters overlap the first's, or else it skipped a variable.
            self._must_take_all.setdefault(family.members, by_site.record)
            self._taken_against_path.add(family)
            return by_site
        raise self._refusal(request).ambiguous(match.record, by_site.record)

    def _nearest(self, tree: SiteTree | None, request: Request, evidence: str) -> _Match | None:
        """The oldest free record among those that share the most calls with the request's site."""
        nearest = None
        for depth, peers in enumerate(tree.along(request.site) if tree else ()):
            record = self._oldest_free(peers)
            if record is None:
                break
            nearest = _Match(record, peers, depth, "order" if len(peers.records) > 1 else evidence)
        return nearest

    def _oldest_free(self, tree: SiteTree) -> Record | None:
        records, cursor = tree.records, self._cursors.get(tree, 0)
        while cursor < len(records) and (
            records[cursor] in self._taken or records[cursor].variable is None
        ):
            cursor += 1
        self._cursors[tree] = cursor
        return records[cursor] if cursor < len(records) else None

    def _check_leftover(
        self, family: Family, known: Words, record: Record, request: Request
    ) -> None:
        """Refuses a record that fits no better than one which this device has already taken."""

        def fit(candidate: Request) -> tuple[bool, int, int]:
            return (
                known.items() <= words_of(candidate.path, candidate).items(),
                sites.common_run(candidate.site, request.site),
                sites.common_run(candidate.places, request.places),
            )

        def beats(rival: Record) -> bool:
            return any(a > b for a, b in zip(fit(record.request), fit(rival.request)))

        newest = self._newest.get(family)
        if newest is not None and record.order < newest.order and not beats(newest):
            raise self._refusal(request).out_of_step(record, newest)
        from_same_site = self._from_site.get((family, request.site))
        same_line = (
            from_same_site is not None
            and from_same_site.request.site == request.site != record.request.site
        )
        if from_same_site is not None and same_line and not beats(from_same_site):
            raise self._refusal(request).exhausted([from_same_site, record])

    def _check_earlier_matches(
        self, family: Family, known: Words, match: _Match, request: Request
    ) -> None:
        """Refuses a request that fits a record which `_resolve_conflict` gave to an earlier one."""
        if family in self._taken_against_site:
            *outer, nearest = self._taken_against_site[family].along(request.site)
            if len(outer) > match.depth:
                raise self._refusal(request).ambiguous(match.record, nearest.records[0])
        if family in self._taken_against_path:
            for meant in (family.having(known), self.index.in_same_places(request)):
                if meant is not None and self._oldest_free(meant) is None:
                    raise self._refusal(request).ambiguous(meant.records[0], match.record)

    def _check_renaming(self, match: _Match, request: Request) -> None:
        """Allows a match under other names only where those look like the names of towers."""
        theirs = match.record.request
        if not theirs.traits:
            return  # Other code put it in a dict store, and recorded no path.
        mine, first = names.plain_parts(request.full_path), names.plain_parts(theirs.full_path)
        renamed = not names.one_contains_the_other(mine, first)
        # A line of code may use the first device's names or other ones, but not both.
        other = self._renamed.get((request.site, mine[-1], not renamed))
        if other is not None:
            record, asker = (match.record, request) if renamed else other
            raise self._refusal(asker).renamed(record)
        if renamed:
            if theirs.site_in_scope != request.site_in_scope and not self._is_tower(match, request):
                raise self._refusal(request).renamed(match.record)
            self._must_take_all.setdefault(match.peers, match.record)
        self._renamed[request.site, mine[-1], renamed] = match.record, request

    def _is_tower(self, match: _Match, request: Request) -> bool:
        """Whether this can be a hand-made tower whose top-level owner has a name of its own."""
        theirs = match.record.request
        inner = (list(map(names.without_counters, r.outer_owners[:-1])) for r in (theirs, request))
        last_taken = next(reversed(self._taken), match.record)
        in_step = last_taken.order <= match.record.order
        return not self._will_confirm and in_step and operator.eq(*inner)

    def _refusal(self, request: Request) -> mismatch.Refusal:
        return mismatch.Refusal(self._device_id, request, self.index.records, self._taken)
