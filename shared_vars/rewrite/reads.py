"""Shares repeated reads of a variable, and merges the reads of many.

Reads go together only if they wait for the same ops and the same fetches need them. The node that
replaces them waits for those ops too, and all that waited for any of them waits for it. So no read
crosses a write, and none runs in a step that did not run it before.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import placement, rounding, variables
from shared_vars.rewrite.eligibility import Eligibility
from shared_vars.rewrite.graph_view import Edit
from shared_vars.rewrite.handle_analysis import Scope
from shared_vars.rewrite.merge_report import Entry
from shared_vars.rewrite.variables import Variable

Needs = Callable[[str], frozenset[str]]  # From a node's name to the fetches that need it.


def rewrite_reads(scope: Scope, edit: Edit, rules: Eligibility, needs: Needs) -> Iterator[Entry]:
    view = scope.view
    groups: dict[object, dict[Variable, list[NodeDef]]] = collections.defaultdict(dict)
    for name, node in view.nodes.items():
        if node.op not in ("ReadVariableOp", variables.READS_OP) or not needs(name):
            continue
        reason = rules.of_read(scope, node)
        for tensor in view.data[name]:
            handle = scope.handles.get(tensor)
            if handle is None or reason:
                device = rules.places[handle.variable].label if handle else node.device
                yield Entry(
                    "read", name, placement.device_label(device), reason=reason, fetches=needs(name)
                )
            else:
                key = rules.places[handle.variable], frozenset(view.controls[name]), needs(name)
                groups[key].setdefault(handle.variable, []).append(node)
    for group in groups.values():
        yield from _rewrite_group(scope, edit, rules, needs, group)


def _rewrite_group(
    scope: Scope, edit: Edit, rules: Eligibility, needs: Needs, group: dict[Variable, list[NodeDef]]
) -> Iterator[Entry]:
    view = scope.view
    # Each unit is a variable and those of its reads that become a single read.
    units: list[tuple[Variable, list[NodeDef]]] = []
    for variable, reads in group.items():
        shared = _reads_to_share(scope, reads, nested=scope is not rules.analysis.top)
        units += [(variable, list(shared.values()))] if shared else []
        units += [(variable, [read]) for read in reads if read.name not in shared]
    reasons = [rules.of_merged_read(scope, reads, variable) for variable, reads in units]
    members = [unit for unit, reason in zip(units, reasons) if reason is None]

    merged = None
    if len(members) > 1:
        firsts = [reads[0].name for _, reads in members]
        merged = edit.new_name("merged_reads", firsts)
        handles = [view.data[name][0] for name in firsts]
        node = variables.reads_node(merged, handles, [variable for variable, _ in members])
        node.device = placement.device_in(scope, node.device)
        node.input.extend(f"^{name}" for name in sorted(view.controls[firsts[0]]))
        edit.put(node)
        for at, (variable, reads) in enumerate(members):
            _replace_reads(scope, edit, variable, reads, view.tensor(merged, "values", at), merged)

    for (variable, reads), reason in zip(units, reasons):
        into = merged if reason is None else None
        if into is None and len(reads) > 1:
            name = edit.new_name("shared_read", (read.name for read in reads))
            node = NodeDef(name=name, op="ReadVariableOp", input=reads[0].input)
            node.attr["dtype"].type = variable.dtype
            edit.put(node)
            _replace_reads(scope, edit, variable, reads, view.tensor(name, "value"), name)
        reason = None if into else reason or "no other read can go with it"
        device = rules.places[variable].label
        for at, read in enumerate(reads):
            yield Entry("read", read.name, device, into, at > 0, reason, needs(read.name))


def _reads_to_share(scope: Scope, reads: Sequence[NodeDef], *, nested: bool) -> dict[str, NodeDef]:
    """Of the reads of one variable, those that become one."""
    if len(reads) == 1:
        return {}
    safe = [r for r in reads if not rounding.read_may_be_in_long_sum(scope, r, nested=nested)]
    return {read.name: read for read in safe} if len(safe) > 1 else {}


def _destination(scope: Scope, variable: Variable, read: NodeDef) -> str:
    """The device on which a read's value is used, or the variable's if there are several."""
    view = scope.view
    devices = {view.nodes[name].device for name in view.consumers[read.name]}
    return devices.pop() if len(devices) == 1 else variable.device


def _replace_reads(
    scope: Scope, edit: Edit, variable: Variable, reads: Sequence[NodeDef], value: str, source: str
) -> None:
    """Gives the consumers of `reads` the tensor `value`, which the node `source` reads."""
    for read in reads:
        pin_on = None
        if len(reads) > 1 and rounding.rounds(variable.dtype):
            pin_on = _destination(scope, variable, read)
        elif rounding.read_may_be_summed(scope.view, read):
            pin_on = variable.device
        if pin_on and ("_class" in read.attr or read.name in scope.view.colocation_targets):
            pin_on = variable.device  # What is colocated with a read is on the variable's device.
        if pin_on:
            pin_on = placement.device_in(scope, pin_on)
        edit.supersede(read, "value", value, source, pin_on)
