"""Every reason to leave a handle or a read as it is. None means that there is no reason."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from shared_vars._tf import kernels
from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import rounding, variables
from shared_vars.rewrite.call_ops import COMPILED, is_compiled
from shared_vars.rewrite.handle_analysis import HandleAnalysis, Scope
from shared_vars.rewrite.options import Options
from shared_vars.rewrite.placement import Placement
from shared_vars.rewrite.variables import Variable

# After a sparse update every read copies its variable, and a merged read holds all its copies at
# once. Above this many bytes, that memory costs more than saving one op gains.
LARGEST_MERGED_READ = 4 * 2**20

OFF = "merge is 'off'"
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # The shared name of an anonymous variable.
# Name prefixes of the ops that do not keep a handle after they have run.
_VARIABLE_OPS = (
    *("Assign", "Collective", "DisableCopyOnRead", "ReadVariable", "Resource", "Rng", "Stateful"),
    *("VarIsInitializedOp", "VariableShape", variables.READS_OP),
)


@dataclasses.dataclass(frozen=True)
class Eligibility:
    """Judges the variables of one analysis. `initial` names the nodes that initializers need."""

    analysis: HandleAnalysis
    places: Mapping[Variable, Placement]
    options: Options
    initial: Collection[str] = ()

    def of_capture(self, variable: Variable) -> str | None:
        """For a handle that a function takes as an argument."""
        if reason := self._of_handle(variable):
            return reason
        # A captured handle keeps its variable alive. One made from a name does not.
        if variable in self.analysis.escaping:
            return "its handle is returned, or cannot be followed"
        for _, user in self.analysis.users[variable]:
            if not user.op.startswith(_VARIABLE_OPS):
                return f"{user.op} takes its handle, and may keep it"
        return None

    def of_handle_op(self, variable: Variable, node: NodeDef) -> str | None:
        """For a handle that a node of a graph makes."""
        if node.op == variables.HANDLES_OP:
            return "already merged"
        if variable.shared_name in ("", _ANONYMOUS):
            return "it has no shared name"
        if node.input:
            return "its handle op waits for another op"
        if "allowed_devices" in node.attr and node.attr["allowed_devices"].list.s:
            return "it has allowed_devices"
        return self._of_handle(variable)

    def of_read(self, scope: Scope, node: NodeDef) -> str | None:
        """For moving a read at all, whether to merge it or to share it."""
        handle = scope.handles.get(scope.view.data[node.name][0])
        if node.op == variables.READS_OP:
            return "already merged"
        if handle is None:
            return "its variable is not known until the step runs"
        if reason := self._of_variable[handle.variable] or scope.why_not_rewritten:
            return reason
        if is_compiled(node):
            return COMPILED
        if self.options.auto_clustering:
            return "it would break up XLA's automatic clusters"
        if not handle.direct:
            return "its handle comes through control flow or another op"
        if node.attr["dtype"].type != handle.variable.dtype:
            return "its dtype is not the variable's"
        if scope is self.analysis.top and node.name in self.initial:
            return "an initializer needs it, perhaps before the other variables have values"
        if not scope.view.is_function and node.name == handle.variable.snapshot:
            return "it is the variable's snapshot, which importing a collection looks for"
        earlier = (scope.view.nodes.get(name) for name in scope.view.controls[node.name])
        if any(n is not None and n.op in ("ReadVariableOp", variables.READS_OP) for n in earlier):
            return "it is ordered after another read"
        return None

    def of_merged_read(
        self, scope: Scope, reads: Sequence[NodeDef], variable: Variable
    ) -> str | None:
        """For putting into a merged op a read, or the repeated reads that share one value."""
        place = self.places[variable]
        auto_on_cpu = place.device_type == "CPU" and self.options.merge != "all"
        if auto_on_cpu and len(reads) == 1 and rounding.read_may_be_summed(scope.view, reads[0]):
            return "keeping its rounding takes an op, so a CPU would gain nothing"
        if variable.size is None:
            return "its size is not known"
        if variable.size > LARGEST_MERGED_READ:
            return f"it is over {LARGEST_MERGED_READ >> 20} MiB"
        device_type = place.accelerator or "CPU"
        if not kernels.supports(variables.reads_node("", [], [variable]), device_type):
            return f"{device_type} has no kernel for a merged read"
        return None

    def _of_handle(self, variable: Variable) -> str | None:
        device_type = self.places[variable].accelerator or "CPU"
        if self._of_variable[variable] or _has_handles_kernel(variable.dtype, device_type):
            return self._of_variable[variable]
        return f"{device_type} has no kernel for merged {tf.as_dtype(variable.dtype).name} handles"

    @functools.cached_property
    def _of_variable(self) -> dict[Variable, str | None]:
        return {variable: self._judge(variable) for variable in self.places}

    def _judge(self, variable: Variable) -> str | None:
        if self.options.merge == "off":
            return OFF
        if variable in self.analysis.why_unmerged:
            return self.analysis.why_unmerged[variable]
        if variable.dtype == tf.variant.as_datatype_enum:
            return "it holds a variant, whose element type a merged op would lose"
        place = self.places[variable]
        if place.device_type != "CPU" and place.unsupported:
            return f"{place.device_type} has no kernel for its {max(place.unsupported)[0]}"
        return None


@functools.cache
def _has_handles_kernel(dtype: int, device_type: str) -> bool:
    node = variables.handles_node("", [Variable("", "", "", "", dtype, ())])
    return kernels.supports(node, device_type)
