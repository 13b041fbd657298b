"""Rewrites a FunctionDef so that it makes its variables' handles, in place of taking them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from shared_vars._tf.protos import FunctionDef
from shared_vars.rewrite.call_ops import is_compiled
from shared_vars.rewrite.eligibility import Eligibility
from shared_vars.rewrite.graph_view import Edit, GraphView, Library
from shared_vars.rewrite.handle_analysis import Handle, HandleAnalysis, Scope
from shared_vars.rewrite.merge_report import Report
from shared_vars.rewrite.options import Options
from shared_vars.rewrite.passes import Rewrite, needed_by
from shared_vars.rewrite.placement import places
from shared_vars.rewrite.variables import Variable

_CALL = frozenset({"call"})


class MergedFunction(NamedTuple):
    """A rewritten function (None if nothing changed), its new callees, and removed arguments."""

    function: FunctionDef | None
    callees: list[FunctionDef]
    dropped: frozenset[int]
    report: Report


def merge_function(
    function: FunctionDef, library: Library, captures: Mapping[int, Variable], options: Options
) -> MergedFunction:
    """Rewrites a function for eager calls. Its inputs stay as they are.

    Args:
        function: The traced function.
        library: Looks up the functions that it calls.
        captures: The variable behind each argument that is always the same variable.
        options: How to rewrite.
    """
    if is_compiled(function):
        function = _caller_of(function)
    names = [argument.name for argument in function.signature.input_arg]
    top = Scope(
        GraphView(function), {names[at]: Handle(variable) for at, variable in captures.items()}
    )
    analysis = HandleAnalysis(top, library)
    sources = {variable: names[at] for at, variable in captures.items()}
    rules = Eligibility(analysis, places(analysis, sources, options.device_type), options)

    rewrite = Rewrite(rules, Edit(top.view), needed_by(top, _CALL))
    tensors = rewrite.merge_handles({v: rules.of_capture(v) for v in sources}, lambda _: _CALL)
    dropped = frozenset(at for at, variable in captures.items() if variable in tensors)
    for at in dropped:
        rewrite.edit.rewire(names[at], tensors[captures[at]])
    rewrite.rewrite_scopes()

    report = Report(tuple(rewrite.entries))
    if not rewrite.edit:
        return MergedFunction(None, [], dropped, report)
    merged = rewrite.edit.apply()
    _drop_arguments(merged, dropped)
    merged.signature.is_stateful = True
    return MergedFunction(
        rewrite.renamed(merged), list(rewrite.functions.values()), dropped, report
    )


def _caller_of(compiled: FunctionDef) -> FunctionDef:
    """XLA has no kernel for the merged ops, so they go in a caller of the compiled function."""
    signature = compiled.signature
    caller = FunctionDef(arg_attr=compiled.arg_attr)
    caller.signature.name = signature.name
    caller.signature.input_arg.extend(signature.input_arg)
    caller.signature.output_arg.extend(signature.output_arg)
    call = caller.node_def.add(name="CompiledCall", op="StatefulPartitionedCall")
    call.input.extend(argument.name for argument in signature.input_arg)
    call.attr["f"].func.name = signature.name
    call.attr["_XlaMustCompile"].b = True
    for attr, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        call.attr[attr].list.SetInParent()
        call.attr[attr].list.type.extend(argument.type for argument in arguments)
    for at, output in enumerate(signature.output_arg):
        caller.ret[output.name] = f"{call.name}:output:{at}"
    caller.signature.control_output.append(call.name)
    caller.control_ret[call.name] = call.name
    return caller


def _drop_arguments(function: FunctionDef, dropped: Collection[int]) -> None:
    """Removes arguments, and renumbers all that is listed by argument."""
    old = FunctionDef(
        signature=function.signature,
        arg_attr=function.arg_attr,
        resource_arg_unique_id=function.resource_arg_unique_id,
    )
    kept = [at for at in range(len(old.signature.input_arg)) if at not in dropped]
    del function.signature.input_arg[:]
    function.arg_attr.clear()
    function.resource_arg_unique_id.clear()
    for new, at in enumerate(kept):
        function.signature.input_arg.append(old.signature.input_arg[at])
        if at in old.arg_attr:
            function.arg_attr[new].CopyFrom(old.arg_attr[at])
        if at in old.resource_arg_unique_id:
            function.resource_arg_unique_id[new] = old.resource_arg_unique_id[at]
    if "_input_shapes" in function.attr:
        shapes = function.attr["_input_shapes"].list
        remaining = type(shapes)(shape=[shapes.shape[at] for at in kept])
        shapes.CopyFrom(remaining)
