"""The error a replica gets in place of a wrong variable."""

from __future__ import annotations

import dataclasses
import difflib
import heapq
from collections.abc import Mapping, Sequence

from shared_vars.sharing.index import Record
from shared_vars.sharing.requests import Request

_SAME_MODEL = "Every replica must build the same model."
_NAME_THEM = "Give these layers or variables names that differ in more than a number."


class VariableMismatchError(RuntimeError):
    """A replica asked for a variable that the first device did not make, or made otherwise."""

    # AutoGraph re-raises an error under its own type only if it has exactly this constructor.
    __init__ = Exception.__init__


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Writes the error for each way in which one request can fail."""

    device_id: int
    request: Request
    records: Sequence[Record]
    taken: Mapping[Record, Request]

    def unknown(self) -> VariableMismatchError:
        if not self._live():
            return self._error(
                ", but the first device has made no variables.",
                [],
                "Build the first device's tower (device_id=0) first, with the same store.",
            )
        return self._error(
            ", but the first device made no such variable.",
            [],
            f"{_SAME_MODEL} Only the first creates variables, so create this one there too.",
        )

    def exhausted(self, related: Sequence[Record]) -> VariableMismatchError:
        return self._error(
            ", but it already has every such variable that the first device made.",
            [record for record in related if record in self.taken][-1:],
            f"{_SAME_MODEL} To use a variable twice, keep it; do not create it again.",
        )

    def ambiguous(self, by_path: Record, by_site: Record) -> VariableMismatchError:
        return self._error(
            ", which is ambiguous: its name or its layer points to "
            f"'{by_path.request.full_path}', but the line that asks for it points to "
            f"'{by_site.request.full_path}'.",
            [by_path, by_site],
            _NAME_THEM,
        )

    def unconfirmed(self, given: Record, left: Record) -> VariableMismatchError:
        return self._error(
            f" and was given '{given.request.full_path}', but it never asked for "
            f"'{left.request.full_path}', which it may have meant. Discard this run's results.",
            [given, left],
            _NAME_THEM,
        )

    def renamed(self, record: Record) -> VariableMismatchError:
        return self._error(
            f", but the first device made no such variable. '{record.request.full_path}' "
            "belongs to a layer or scope of another name.",
            [record],
            f"{_SAME_MODEL} If these are meant to be one variable, give them the same name.",
        )

    def out_of_step(self, skipped: Record, ahead: Record) -> VariableMismatchError:
        return self._error(
            f", but only '{skipped.request.path}' is left, which it passed over to take "
            f"'{ahead.request.path}'. That match may have been a coincidence.",
            [skipped, ahead],
            _NAME_THEM,
        )

    def different(self, record: Record, trait: str) -> VariableMismatchError:
        path = record.request.full_path
        made = "it" if path == self.request.full_path else f"'{path}'"
        theirs = record.request.traits.get(trait, record.traits.get(trait))
        return self._error(
            f" with {trait} {self.request.traits[trait]}, "
            f"but the first device made {made} with {trait} {theirs}.",
            [record],
            f"{_SAME_MODEL} Give the layer its own name if it is meant to be another variable.",
        )

    def _error(
        self, problem: str, involved: Sequence[Record], advice: str
    ) -> VariableMismatchError:
        replica = f"replica {self.device_id}"
        lines = [f"{replica} asked for '{self.request.full_path}'{problem}"]
        lines += [f"  first device: {self._describe(record)}" for record in involved]
        lines.append(f"  {replica + ':':<13} {self.request.source}")
        others = (record for record in self._live() if record not in involved)
        nearest = heapq.nlargest(3, others, key=self._similarity)
        lines += [f"  nearest:      {self._describe(record)}" for record in nearest]
        return VariableMismatchError("\n".join([*lines, advice]))

    def _live(self) -> list[Record]:
        return [record for record in self.records if record.variable is not None]

    def _similarity(self, record: Record) -> float:
        return difflib.SequenceMatcher(None, self.request.path, record.request.path).ratio()

    def _describe(self, record: Record) -> str:
        traits = record.traits
        text = f"'{record.request.full_path}' {traits.get('dtype')} {traits.get('shape')}"
        if record in self.taken:
            text += f", already given out as '{self.taken[record].path}'"
        return f"{record.request.source} made {text}"
