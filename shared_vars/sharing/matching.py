"""The rule that picks a stored variable for a request. docs/sharing.md states it in words."""

from __future__ import annotations

from typing import Any

from shared_vars.sharing import mismatch, names, sites
from shared_vars.sharing.index import Branch, Family, Ledger, Record
from shared_vars.sharing.requests import Request


class Claims:
    """One device's progress through a ledger. It gets each variable at most once."""

    def __init__(self, ledger: Ledger, device_id: int) -> None:
        self.ledger = ledger
        self._device_id = device_id
        self._taken: dict[Record, Request] = {}
        self._cursors: dict[Branch, int] = {}
        self._newest: dict[Family, Record] = {}
        self._from_site: dict[tuple[Family, sites.Site], Record] = {}

    def claim(self, request: Request) -> Any:
        """The variable that `request` means, or a VariableMismatchError."""
        with self.ledger.lock:
            refuse = mismatch.Refusal(self._device_id, request, self.ledger.records, self._taken)
            found = self.ledger.family(request)
            if found is None:
                raise refuse.unknown()
            family, path = found
            known = family.known_words(path)
            record, evidence = self._choose(family, path, known, request, refuse)
            self._check_consistency(family, known, record, request, refuse)
            for trait, value in request.traits.items():
                # Creators between ours and the variable may change what was asked for.
                if value not in (record.request.traits.get(trait), record.traits.get(trait, value)):
                    raise refuse.different(record, trait)

            self._taken[record] = request
            self._from_site[family, request.site] = record
            if record.order >= self._newest.get(family, record).order:
                self._newest[family] = record
            record.shared_with[self._device_id] = evidence
            return record.variable

    def _choose(
        self,
        family: Family,
        path: str,
        known: dict[int, str],
        request: Request,
        refuse: mismatch.Refusal,
    ) -> tuple[Record, str]:
        """Weighs the path against the site; creation order breaks a tie."""
        by_site = self._nearest(family.everyone, request.site)
        if by_site is None:
            raise refuse.exhausted(family.everyone.records)
        named = family.having(known)
        by_path = self._nearest(named, request.site)
        if by_path is not None and by_path[2] < by_site[2]:
            raise refuse.ambiguous(by_path[0], by_site[0])
        record, peers, _ = by_path or by_site
        if len(peers.records) > 1:
            return record, "order"
        exact = len(known) == len(names.words(path))
        narrowed = named is not None and len(named.records) < len(family.everyone.records)
        return record, "path" if by_path and (exact or narrowed) else "site"

    def _nearest(
        self, branch: Branch | None, site: sites.Site
    ) -> tuple[Record, Branch, int] | None:
        """The oldest free record among those that share the most calls with `site`."""
        nearest, depth = None, 0
        while branch is not None and (record := self._oldest_free(branch)) is not None:
            nearest = record, branch, depth
            branch = branch.callers.get(site[depth]) if depth < len(site) else None
            depth += 1
        return nearest

    def _oldest_free(self, branch: Branch) -> Record | None:
        records, cursor = branch.records, self._cursors.get(branch, 0)
        while cursor < len(records) and (
            records[cursor] in self._taken or records[cursor].variable is None
        ):
            cursor += 1
        self._cursors[branch] = cursor
        return records[cursor] if cursor < len(records) else None

    def _check_consistency(
        self,
        family: Family,
        known: dict[int, str],
        record: Record,
        request: Request,
        refuse: mismatch.Refusal,
    ) -> None:
        """Refuses a leftover: a record that fits no better than one this device already has."""

        def fit(candidate: Record) -> tuple[bool, int]:
            words = names.words(candidate.request.path)
            return (
                all(words[place] == word for place, word in known.items()),
                sites.common_run(candidate.request.site, request.site),
            )

        def beats(rival: Record) -> bool:
            return any(mine > theirs for mine, theirs in zip(fit(record), fit(rival)))

        newest = self._newest.get(family)
        if newest is not None and record.order < newest.order and not beats(newest):
            raise refuse.out_of_step(record, newest)
        twin = self._from_site.get((family, request.site))
        same_line = twin is not None and twin.request.site == request.site != record.request.site
        if twin is not None and same_line and not beats(twin):
            raise refuse.exhausted([twin, record])
