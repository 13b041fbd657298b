"""The rewrite that gives many variables one op. Protos in, protos out: nothing here runs a graph.

These are the names that other packages use.
"""

from shared_vars.rewrite.call_ops import is_compiled
from shared_vars.rewrite.function_defs import MergedFunction, merge_function
from shared_vars.rewrite.graph_view import GraphView, producer, reached
from shared_vars.rewrite.graphs import merge_graph, rewrite_graph
from shared_vars.rewrite.kernel_state import is_unseeded, op_with_state
from shared_vars.rewrite.merge_report import Entry, Report
from shared_vars.rewrite.options import MODES, Mode, Options, checked_mode
from shared_vars.rewrite.placement import device_label
from shared_vars.rewrite.requirements import missing_kernel, warn_unmerged
from shared_vars.rewrite.variables import HANDLES_OP, Variable, handles_node, made_by, reads_node

__all__ = [
    "HANDLES_OP",
    "MODES",
    "Entry",
    "GraphView",
    "MergedFunction",
    "Mode",
    "Options",
    "Report",
    "Variable",
    "checked_mode",
    "device_label",
    "handles_node",
    "is_compiled",
    "is_unseeded",
    "made_by",
    "merge_function",
    "merge_graph",
    "missing_kernel",
    "op_with_state",
    "producer",
    "reached",
    "reads_node",
    "rewrite_graph",
    "warn_unmerged",
]
