"""Reads one function's code for what it refers to, and for effects that outlast a call."""

from __future__ import annotations

import builtins
import dis
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shared_vars.shared_traces import mutations
from shared_vars.shared_traces.refusal import CannotShare

# Attributes through which a step could tell the replicas apart, or reach outside its graph.
REVEALING = frozenset(
    {
        *("merge_call", "replica_id_in_sync_group", "extended", "experimental_local_results"),
        *("_replica_id", "_replica_id_in_sync_group", "_local_replica_id", "_values", "_primary"),
        *("device", "devices", "backing_device", "colocate_with", "handle", "op", "graph"),
        *("get_default_graph", "get_current_name_scope", "get_name_scope", "init_scope"),
        *("get_variable", "get_variable_scope", "add_to_collection", "get_uid", "summary"),
        *("numpy", "get_static_value", "constant_value", "set_seed", "set_random_seed"),
        *("gradients", "__dict__", "__setattr__", "__setitem__", "__next__"),
    }
)
_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"})


class References(NamedTuple):
    """The objects that a function names, and the attributes that it may take from any object."""

    objects: list[Any]
    attributes: set[str]


def references(fn: types.FunctionType) -> References:
    """Raises CannotShare if a function's own code may do something else when it runs again."""
    found = References([*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()], set())
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
    needs_source = False
    for code, outer in _bodies(fn.__code__, cells):
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for at, instruction in enumerate(instructions):
            if fault := _fault(instructions, at, outer):
                raise CannotShare(f"{where(fn)} {fault}")
            needs_source |= _may_mutate(instruction)
            if instruction.opname in _ATTRIBUTE_LOADS:
                found.attributes.add(instruction.argval)
            elif at == 0 or instructions[at - 1].argval != "super":  # Not `super(Class, self)`.
                for value in _loaded(instruction, fn.__globals__, outer):
                    found.objects.append(_through_modules(value, instructions, at + 1))
        texts = [x for x in code.co_consts if isinstance(x, str) and not any(map(str.isspace, x))]
        if any("replica_" in text for text in texts):
            raise CannotShare(f"{where(fn)} may look for the replica in a name")
        if {"getattr", "attrgetter", "methodcaller"} & {*code.co_names}:
            found.attributes.update(texts)
            found.attributes.add(ANY_ATTRIBUTE)
            if revealing := REVEALING.intersection(texts):
                raise CannotShare(f"{where(fn)} uses .{min(revealing)}")
    if needs_source and (fault := mutations.fault(fn.__code__)):
        raise CannotShare(f"{where(fn)} {fault}")
    return found


ANY_ATTRIBUTE = "*"


def where(fn: types.FunctionType) -> str:
    return fn.__qualname__.rpartition("<locals>.")[2]


def _bodies(
    code: types.CodeType, cells: Mapping[str, Any]
) -> Iterator[tuple[types.CodeType, Mapping[str, Any]]]:
    """A function's code and all that is defined in it, each with the outer cells that it sees."""
    yield code, cells
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _bodies(inner, {x: cells[x] for x in inner.co_freevars if x in cells})


def _fault(
    instructions: Sequence[dis.Instruction], at: int, outer: Mapping[str, Any]
) -> str | None:
    op, name = instructions[at].opname, instructions[at].argval
    if op in _STORES or (op in ("STORE_DEREF", "DELETE_DEREF") and name in outer):
        return f"assigns to {name}"
    if op == "IMPORT_NAME":
        return f"imports {name}"
    if op not in _ATTRIBUTE_LOADS:
        return None
    if name in REVEALING:
        return f"uses .{name}"
    # A dict's `values` is called. A distributed variable's is not, and holds every copy.
    after = [x.opname for x in instructions[at + 1 : at + 3] if x.opname != "PUSH_NULL"]
    if name == "values" and not after[0].startswith(("CALL", "PRECALL")):
        return "uses .values"
    return None


def _may_mutate(instruction: dis.Instruction) -> bool:
    op = instruction.opname
    if op in _ATTRIBUTE_LOADS:
        return instruction.argval in mutations.METHODS
    in_place = op.startswith("INPLACE_") or (op == "BINARY_OP" and "=" in instruction.argrepr)
    return in_place or op in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


def _loaded(
    instruction: dis.Instruction, module: Mapping[str, Any], outer: Mapping[str, Any]
) -> list[Any]:
    """The object from outside the function that an instruction loads, if there is one."""
    name = instruction.argval
    if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [scope[name] for scope in (module, vars(builtins)) if name in scope][:1]
    if instruction.opname.endswith("DEREF") and name in outer and name != "__class__":
        return contents(outer[name])
    return []


def contents(cell: types.CellType) -> list[Any]:
    """What a closure's cell holds: one object, or none if its name has no value yet."""
    return [] if cell == types.CellType() else [cell.cell_contents]


def _through_modules(value: Any, instructions: Sequence[dis.Instruction], at: int) -> Any:
    """Follows a dotted name such as `np.random.rand` for as long as it is in modules."""
    while isinstance(value, types.ModuleType) and instructions[at].opname in _ATTRIBUTE_LOADS:
        value = getattr(value, instructions[at].argval, None)
        at += 1
    return value
