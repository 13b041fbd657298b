"""Turns a concrete function and its live variables into the merged twin that runs in its place."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import tensorflow as tf

from shared_vars._tf import functions, runtime
from shared_vars.functions import capabilities
from shared_vars.rewrite import placement
from shared_vars.rewrite.function_defs import MergedFunction, merge_function
from shared_vars.rewrite.handle_analysis import is_compiled
from shared_vars.rewrite.merge_report import Entry, Report
from shared_vars.rewrite.options import Mode, Options
from shared_vars.rewrite.variables import Variable

_serial = itertools.count()


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes twins in one mode."""

    merge: Mode

    def twin(self, concrete: Any) -> functions.Twin | None:
        if self.merge == "off":
            return None
        function, callees, dropped, _ = self.plan(concrete)
        if function is None:
            return None
        compiled = is_compiled(concrete.function_def)
        return functions.Twin(concrete, function, callees, dropped, compiled=compiled)

    def plan(self, concrete: Any) -> MergedFunction:
        """Rewrites the function without running or registering anything."""
        fixed = functions.fixed_captures(concrete)
        obstacle = self._obstacle(list(fixed.values()))
        if obstacle:
            return MergedFunction(None, [], frozenset(), Report(notes=(obstacle,)))

        local = runtime.local_devices()
        captures: dict[int, Variable] = {}
        skipped = []
        for at, argument in enumerate(concrete.function_def.signature.input_arg):
            if argument.type == tf.resource.as_datatype_enum:
                found = _identify(fixed.get(at), local)
                if isinstance(found, Variable):
                    captures[at] = found
                else:
                    device = placement.label(fixed[at].device if at in fixed else "")
                    skipped.append(Entry("handle", argument.name, device, reason=found))

        options = Options(
            self.merge, auto_clustering=runtime.auto_clustering(), salt=str(next(_serial))
        )
        merged = merge_function(concrete.function_def, runtime.definition, captures, options)
        report = Report((*merged.report.entries, *skipped))
        return MergedFunction(merged.function, merged.callees, merged.dropped, report)

    def _obstacle(self, captures: list[Any]) -> str | None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return "Functions are not merged in a TF1 graph: use merge_graph."
        if not all(map(functions.is_eager_tensor, captures)):
            return "Not merged: its captures depend on the replica or graph that calls it."
        return None if self.merge == "off" else capabilities.eager_functions()


def _identify(handle: Any, local_devices: frozenset[str]) -> Variable | str:
    """The variable behind a captured handle, or why it is not ours to merge."""
    if handle is None:
        return "it is passed in with each call"
    if runtime.is_packed(handle):
        return "it is a packed handle"
    if handle.device not in local_devices:
        return "it is not on a device of this process"
    address = runtime.address(handle)
    if address is None:
        return "it is a table, an iterator or another resource that is not a variable"
    return Variable(address.name.rpartition("/")[0] or address.name, handle.device, *address)
