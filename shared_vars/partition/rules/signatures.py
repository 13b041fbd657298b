"""What most rules return: labels for an op's axes, as in an einsum. One algorithm reads them.

Each input and output gets one character for each axis:

- A small letter: the op treats each position along these axes apart from the others, so a replica
  can run it on its own part of them. If an output lacks the letter, and the letter is in `summed`,
  the replicas' results add up to that output.
- A capital: these axes are equally long, but the op needs all of them.
- A dot: nothing is known.

`RESERVED` stands for a whole tensor that a kernel keeps for its own gradient.
"""

from __future__ import annotations

import dataclasses
import functools
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import (
    OPAQUE,
    PARTIAL,
    WHOLE,
    Blocks,
    Layout,
    Split,
    in_blocks,
)
from shared_vars.partition.programs.nodes import Node, Unknown
from shared_vars.partition.programs.sizes import Dim
from shared_vars.partition.programs.values import Need, Value
from shared_vars.partition.rules import linearity

RESERVED = "!"
R = TypeVar("R", bound=Callable[[Node], Any])
# By the op's type. A rule returns a Signature, the outputs' values, or None if it does not apply.
RULES: dict[str, Callable[[Node], Any]] = {}


def rule(kinds: str) -> Callable[[R], R]:
    """Registers a rule for the types of op that `kinds` lists, with spaces between them."""

    def register(fn: R) -> R:
        RULES.update(dict.fromkeys(kinds.split(), fn))
        return fn

    return register


def letters(count: int, skip: int = 0) -> str:
    if skip + count > len(string.ascii_lowercase):
        raise Unknown
    return string.ascii_lowercase[skip : skip + count]


def replaced(labels: str, axes: Collection[int], by: str | None) -> str:
    """`labels` with those of `axes` replaced. None makes them capitals."""
    return "".join(
        (x.upper() if by is None else by) if at in axes else x for at, x in enumerate(labels)
    )


@dataclasses.dataclass
class Signature:
    """How an op's axes relate.

    Attributes:
        inputs: The labels of the first inputs. The others are needed whole.
        outputs: The labels of each output.
        summed: The labels that the op adds up over.
        linear: Groups of inputs. The op is linear in all inputs of one group, taken together.
            `linearity` decides whether that also holds in its dtype, and for its other inputs.
        shapes: For each input that is a shape, a label for each of its entries.
        broadcasts: Whether an input's axis may have length 1 instead.
        dims: The first output's lengths, where the labels do not give them.
        emit: Takes the replica's inputs and the label that is split, and returns its outputs.
            The default is the op itself.
        positional: Whether `emit` counts from the replica's first row, which rules out blocks.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    summed: str = ""
    linear: Sequence[Collection[int]] = ()
    shapes: Mapping[int, str] = dataclasses.field(default_factory=dict)
    broadcasts: bool = False
    dims: Sequence[Dim] | None = None
    emit: Callable[[list[Any], str], Sequence[Any]] | None = None
    positional: bool = False


def apply(node: Node, signature: Signature) -> list[Value]:
    """The op's outputs: on shares if it can be, as partial sums if it can be, or else whole."""
    facts = _output_facts(node, signature)
    label, blocks = _label_in_blocks(node, signature, facts) or (
        _label_to_split(node, signature),
        1,
    )
    if label is not None:
        if label in signature.summed and (widened := linearity.with_wider_terms(node)):
            return widened
        tensors = on_shares(node, signature, label, node.need, blocks)
        layouts = [_layout(labels, label, blocks) for labels in signature.outputs]
    elif (group := _linear_group(node, signature, facts)) is not None:
        forms = [PARTIAL if at in group else WHOLE for at in range(len(node.inputs))]
        tensors = node.copy([x.get(form, node.need) for x, form in zip(node.inputs, forms)]).outputs
        layouts = [PARTIAL] * len(tensors)
    else:
        results = node.run_whole(facts)
        facts = [x.facts for x in results]
        for at, value in enumerate(results):
            value.remake = functools.partial(_remake, node, signature, at, facts)
        return results
    node.program.on_rows.update(x.op for x in tensors)
    return [node.result(at, layouts[at], x, facts[at]) for at, x in enumerate(tensors)]


def on_shares(
    node: Node, signature: Signature, label: str, need: Need, blocks: int = 1
) -> list[Any]:
    """The replica's outputs when the axes that have `label` are split."""
    share, tensors = node.program.share, []
    for at, value in enumerate(node.inputs):
        tensor = value.get(_wanted(node, signature, at, label, blocks), need)
        if label in signature.shapes.get(at, ""):
            tensor = share.own_shape(tensor, signature.shapes[at].index(label))
        tensors.append(tensor)
    outputs = signature.emit(tensors, label) if signature.emit else node.copy(tensors).outputs
    node.program.on_rows.update(x.op for x in outputs if need.depth == 0)
    return [
        share.unless_borrowed(x) if _layout(labels, label) is PARTIAL else x
        for x, labels in zip(outputs, signature.outputs)
    ]


def _layout(labels: str, label: str, blocks: int = 1) -> Layout:
    if labels == RESERVED:
        return OPAQUE
    return in_blocks(labels.index(label), blocks) if label in labels else PARTIAL


def _wanted(node: Node, signature: Signature, at: int, label: str, blocks: int = 1) -> Layout:
    labels = signature.inputs[at] if at < len(signature.inputs) else ""
    if labels == RESERVED:
        return OPAQUE
    if label not in labels:
        return WHOLE
    axis, value = labels.index(label), node.inputs[at]
    is_stretched = signature.broadcasts and value.dims is not None and value.dims[axis] == 1
    return WHOLE if is_stretched and value.layout != Split(axis) else in_blocks(axis, blocks)


def _can_split(signature: Signature, label: str) -> bool:
    everywhere = [*signature.inputs, *signature.outputs]
    return (
        label.islower()
        and all(labels.count(label) <= 1 for labels in everywhere)
        and all(label in x or x == RESERVED or label in signature.summed for x in signature.outputs)
    )


def _label_in_blocks(
    node: Node, signature: Signature, facts: list[Facts]
) -> tuple[str, int] | None:
    """The label of an input's axis that is in blocks, and their number, if they can stay so."""
    for value, labels in zip(node.inputs, signature.inputs):
        if isinstance(value.layout, Blocks) and labels not in ("", RESERVED):
            label, count = labels[value.layout.axis], value.layout.count
            if _can_split(signature, label) and _has_blocks(node, signature, facts, label, count):
                return label, count
    return None


def _has_blocks(
    node: Node, signature: Signature, facts: list[Facts], label: str, count: int
) -> bool:
    """Whether each axis with this label is certain to be so many blocks of rows, or to stretch."""
    if signature.positional or RESERVED in (*signature.inputs, *signature.outputs):
        return False
    tensors = [
        *zip(signature.inputs, (x.facts for x in node.inputs)),
        *zip(signature.outputs, facts),
    ]
    lengths = [x.dims and x.dims[labels.index(label)] for labels, x in tensors if label in labels]
    return all(
        (signature.broadcasts and x == 1) or node.program.share.divides(x or None, count)
        for x in lengths
    )


def _label_to_split(node: Node, signature: Signature) -> str | None:
    """The label that moves the fewest elements between replicas, if any can be split."""
    pairs = [pair for pair in zip(node.inputs, signature.inputs) if pair[1] != RESERVED]
    if any(x == RESERVED and v.layout is WHOLE for v, x in zip(node.inputs, signature.inputs)):
        return None
    found = [labels[x.layout.axis] for x, labels in pairs if isinstance(x.layout, Split) and labels]
    if not found:  # After a gather, what still has the batch's rows is dealt out again.
        rows = node.program.share.batch_dim
        found = [
            labels[0]
            for x, labels in pairs
            if x.gathered and x.dims and x.dims[0] == rows and labels[:1] not in signature.summed
        ]
    found = [label for label in dict.fromkeys(found) if _can_split(signature, label)]
    if len(found) < 2:
        return found[0] if found else None

    def cost(label: str) -> int:
        moved = sum(
            value.likely_size()
            for at, value in enumerate(node.inputs)
            if isinstance(value.layout, Split)
            and not {WHOLE, _wanted(node, signature, at, label)} & value.forms.keys()
        )
        return 2 * moved + (label in signature.summed)

    return min(found, key=cost)


def _linear_group(node: Node, signature: Signature, facts: list[Facts]) -> Collection[int] | None:
    """The inputs that stay partial sums, if that is right and saves an exchange."""
    inputs, program = node.inputs, node.program
    partial = [at for at, x in enumerate(inputs) if x.layout is PARTIAL and WHOLE not in x.forms]
    if not partial or any(isinstance(x.layout, Split) for x in inputs):
        return None
    group = next((x for x in signature.linear if all(at in x for at in partial)), None)
    if group is None or any(x.dims is None for x in facts):
        return None
    # A sum is not put off if it would grow, or miss an exchange that the op waits for anyway.
    size = sum(sizes.guess(sizes.product(x.dims or ())) for x in facts)
    saving = sum(inputs[at].likely_size() for at in group) - size
    if saving < 0 or not linearity.holds(node, group, saving):
        return None
    ready = max(program.round_of(inputs[at].forms[PARTIAL]) for at in partial)
    others = [x.forms[WHOLE] for x in inputs if WHOLE in x.forms]
    return None if any(program.round_of(x) > ready for x in others) else group


def _remake(
    node: Node, signature: Signature, at: int, facts: list[Facts], layout: Layout, need: Need
) -> Any:
    """A replica's part of an output that was computed whole, from its part of the inputs."""
    dims = facts[at].dims
    if not isinstance(layout, (Split, Blocks)) or dims is None or signature.outputs[at] == RESERVED:
        return None
    label = signature.outputs[at][layout.axis]
    if not (_can_split(signature, label) and node.program.share.divides(dims[layout.axis])):
        return None
    if RESERVED in signature.inputs:
        return None
    if layout.count > 1 and not _has_blocks(node, signature, facts, label, layout.count):
        return None
    return on_shares(node, signature, label, need, layout.count)[at]


def _output_facts(node: Node, signature: Signature) -> list[Facts]:
    lengths: dict[str, Dim] = {}
    labelled = [(labels, x.dims or ()) for labels, x in zip(signature.inputs, node.inputs)]
    labelled += [(labels, tuple(node.entries(at))) for at, labels in signature.shapes.items()]
    for labels, dims in labelled:
        for label, dim in zip(labels, dims):
            if dim is None or label in ("." + RESERVED) or (isinstance(dim, int) and dim < 0):
                continue
            if label not in lengths:
                lengths[label] = dim
            elif signature.broadcasts:
                lengths[label] = sizes.broadcast(lengths[label], dim)
            elif isinstance(dim, int) or node.program.share.divides(dim):
                lengths[label] = lengths[label] if lengths[label] == sizes.ROWS else dim
    facts = [
        Facts() if labels == RESERVED else Facts(tuple(map(lengths.get, labels)))
        for labels in signature.outputs
    ]
    if signature.dims is not None:
        facts[0] = Facts(tuple(signature.dims))
    return facts
