"""The rewrite that functions and graphs share. Protos in, protos out; nothing runs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping

from shared_vars._tf.protos import FunctionDef, NodeDef
from shared_vars.rewrite import placement, variables
from shared_vars.rewrite.constants import share_constants
from shared_vars.rewrite.eligibility import Eligibility
from shared_vars.rewrite.graph_view import Edit, digest
from shared_vars.rewrite.handle_analysis import FunctionCall, Scope
from shared_vars.rewrite.merge_report import Entry
from shared_vars.rewrite.reads import Needs, rewrite_reads
from shared_vars.rewrite.variables import Variable

_UNNEEDED: frozenset[str] = frozenset()


@dataclasses.dataclass
class Rewrite:
    """Collects the edits to a graph or a function, and the new functions that they call.

    Attributes:
        rules: What may be merged.
        edit: The changes to that graph or function.
        needs: The fetches that need each of its nodes. Nodes that none needs are left alone.
    """

    rules: Eligibility
    edit: Edit
    needs: Needs
    entries: list[Entry] = dataclasses.field(default_factory=list)
    functions: dict[str, FunctionDef] = dataclasses.field(default_factory=dict)

    def merge_handles(
        self,
        reasons: Mapping[Variable, str | None],
        fetches: Callable[[Variable], frozenset[str]],
    ) -> dict[Variable, str]:
        """Adds a handle op for each device. Returns the tensor of each variable that it covers."""
        groups = collections.defaultdict(list)
        for variable, reason in reasons.items():
            if reason is None:
                groups[self.rules.places[variable]].append(variable)
        tensors, owners = {}, {}
        for members in groups.values():
            if len(members) > 1:
                name = self.edit.new_name("merged_handles", (v.shared_name for v in members))
                placement.put_on_fixed_device(self.edit, variables.handles_node(name, members))
                for at, variable in enumerate(members):
                    tensors[variable] = self.edit.view.tensor(name, "resources", at)
                    owners[variable] = name
        for variable, reason in reasons.items():
            into, device = owners.get(variable), self.rules.places[variable].label
            reason = None if into else reason or "no other handle can go with it"
            self.entries.append(
                Entry("handle", variable.name, device, into, False, reason, fetches(variable))
            )
        return tensors

    def rewrite_scopes(self) -> None:
        """Rewrites reads and constants at every depth. A changed function is a new function."""
        analysis = self.rules.analysis
        needs = self._needs_by_scope()
        renamed: dict[Scope, str] = {}
        for scope in analysis.scopes:
            if scope not in needs:
                continue
            edit = self.edit if scope is analysis.top else Edit(scope.view)
            self.entries += rewrite_reads(scope, edit, self.rules, needs[scope])
            if self.rules.options.merge == "all" and not scope.why_not_rewritten:
                self.entries += share_constants(scope, edit, needs[scope])
            callers: dict[str, NodeDef] = {}
            for call in scope.calls:
                if call.callee in renamed and needs[scope](call.node):
                    if call.node not in callers:
                        callers[call.node] = NodeDef()
                        callers[call.node].CopyFrom(scope.view.nodes[call.node])
                        edit.put(callers[call.node])
                    _retarget(callers[call.node], call, renamed[call.callee])
            if edit and scope is not analysis.top:
                function = self.renamed(edit.apply())
                self.functions[function.signature.name] = function
                renamed[scope] = function.signature.name

    def renamed(self, function: FunctionDef) -> FunctionDef:
        """Names a new function after its contents, so that equal functions are stored once."""
        contents = function.SerializeToString(deterministic=True), self.rules.options.salt.encode()
        function.signature.name += f"_merged_{digest(contents)}"
        return function

    def _needs_by_scope(self) -> dict[Scope, Needs]:
        analysis = self.rules.analysis
        needs = {analysis.top: self.needs}
        callers: dict[Scope, frozenset[str]] = collections.defaultdict(frozenset)
        for scope in reversed(analysis.scopes):
            if callers[scope]:
                needs[scope] = needed_by(scope, callers[scope])
            for call in scope.calls if scope in needs else ():
                callers[call.callee] |= needs[scope](call.node)
        return needs


def needed_by(function: Scope, fetches: frozenset[str]) -> Needs:
    """The fetches that need a function need every node that a call of it runs."""
    return lambda name: fetches if name in function.view.live else _UNNEEDED


def _retarget(node: NodeDef, call: FunctionCall, function: str) -> None:
    if call.attr is None:
        node.op = function
    elif call.position is None:
        node.attr[call.attr].func.name = function
    else:
        node.attr[call.attr].list.func[call.position].name = function
