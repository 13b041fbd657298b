"""Builds the merged function that runs in place of a trace, from the trace's live variables."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shared_vars import rewrite
from shared_vars._tf import functions, runtime
from shared_vars.functions import capabilities
from shared_vars.rewrite import Entry, MergedFunction, Mode, Options, Report, Variable

_serial = itertools.count()


class MergedCall:
    """Runs a merged function in place of the concrete function that it was made from."""

    def __init__(self, concrete: Any, merged: MergedFunction) -> None:
        self._trace = concrete.inference_fn
        callees = [runtime.Registered(callee, self._trace) for callee in merged.callees]
        self._function = runtime.Registered(merged.function, self._trace, callees)
        if rewrite.is_compiled(concrete.function_def):
            self._function.skip_grappler()
        captures = functions.fixed_captures(concrete)
        self._input_count = min(captures, default=None)
        self._captures = list(captures.values())
        self._passed = [i for i, at in enumerate(captures) if at not in merged.dropped]

    def can_run(self, inputs: Sequence[Any], captures: Sequence[Any]) -> bool:
        """False if a caller has swapped the captures for others than those that were merged."""
        return (
            self._input_count in (None, len(inputs))
            and all(map(operator.is_, captures, self._captures))
            and (not runtime.is_async() or self._has_kernel_state)
        )

    def __call__(self, inputs: Sequence[Any], captures: Sequence[Any]) -> Any:
        passed = [captures[i] for i in self._passed]
        outputs = self._function.run([*inputs, *passed, *captures[len(self._captures) :]])
        if runtime.is_async():  # A queued call holds no handle that would keep its variables alive.
            runtime.wait()
        return outputs

    @functools.cached_property
    def _has_kernel_state(self) -> bool:
        return op_with_state(self._trace.cached_definition) is not None


@dataclasses.dataclass(frozen=True)
class Planner:
    """Decides how concrete functions are merged.

    Attributes:
        merge: The mode.
        beside_original: Whether the function is a copy of one that the user may go on calling.
    """

    merge: Mode
    beside_original: bool = False

    def merged_call(self, concrete: Any) -> MergedCall | None:
        """What to run in place of a concrete function, or None to run it as it is."""
        merged = self.plan(concrete)
        return None if merged.function is None else MergedCall(concrete, merged)

    def plan(self, concrete: Any) -> MergedFunction:
        """Rewrites the function without running or registering anything."""
        fixed = functions.fixed_captures(concrete)
        reason = self._reason_not_to_merge(concrete, list(fixed.values()))
        if reason:
            return MergedFunction(None, [], frozenset(), Report(notes=(reason,)))

        local = runtime.local_devices()
        captures: dict[int, Variable] = {}
        skipped = []
        for at, argument in enumerate(concrete.function_def.signature.input_arg):
            if argument.type == tf.resource.as_datatype_enum:
                found = _identify(fixed.get(at), local)
                if isinstance(found, Variable):
                    captures[at] = found
                else:
                    device = rewrite.device_label(fixed[at].device if at in fixed else "")
                    skipped.append(Entry("handle", argument.name, device, reason=found))

        options = Options(
            self.merge, auto_clustering=runtime.auto_clustering(), salt=str(next(_serial))
        )
        merged = rewrite.merge_function(
            concrete.function_def, runtime.definition, captures, options
        )
        report = Report((*merged.report.entries, *skipped))
        return MergedFunction(merged.function, merged.callees, merged.dropped, report)

    def _reason_not_to_merge(self, concrete: Any, captures: list[Any]) -> str | None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return "Functions are not merged in a TF1 graph: use merge_graph."
        if not all(map(functions.is_eager_tensor, captures)):
            return "Not merged: its captures depend on the replica or graph that calls it."
        if self.merge == "off":
            return None
        if self.beside_original and (op := op_with_state(concrete.function_def)):
            return (
                f"Not merged: a merged copy's {op} would not share its state with the concrete "
                "function that was given. Pass the tf.function or the Python function instead."
            )
        return capabilities.eager_functions()


def op_with_state(function_def: Any) -> str | None:
    """An op of a registered function that remembers its earlier runs, as a seeded one does."""
    return rewrite.op_with_state(rewrite.GraphView(function_def), runtime.definition)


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
