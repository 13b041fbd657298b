"""An op of the one-device graph, as a rule sees it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition.programs import sizes
from shared_vars.partition.programs.facts import Facts
from shared_vars.partition.programs.layouts import WHOLE, Blocks, Layout, Split
from shared_vars.partition.programs.program import Exchange, Program
from shared_vars.partition.programs.sizes import Dim
from shared_vars.partition.programs.values import Need, Value

_FEW = 256  # With no more elements than this, every device may as well repeat an op.
# The families of ops whose GPU kernels write or add in no fixed order, so that two devices may get
# different results from the same inputs.
_RACES_ON_GPUS = re.compile(
    "^(Tensor)?Scatter|Segment|Bincount|ParallelDynamicStitch|Sparse(Tensor|To)Dense|Backprop|"
    "(BiasAdd|Dilation|Pool|Resize|Translate).*Grad"
)


class Unknown(Exception):
    """A rule needs a rank or an argument that is not known before the step runs."""


class CannotPartition(ValueError):
    """A function, or its arguments, cannot be run as one device would run them."""


@dataclasses.dataclass
class Node:
    """An op, and the values of its inputs.

    Attributes:
        op: The op.
        inputs: Its inputs.
        program: Where the replica's ops for it go.
        wanted: The indices of the outputs that something uses.
        walk: Takes a program, a graph, its inputs' values and the wanted outputs. It partitions
            the graph into the program, and returns its outputs' values.
        copied: The op that `run_whole` made.
        moments: For a Mean over rows, the means of its input and of the square, once they are sent.
    """

    op: Any
    inputs: list[Value]
    program: Program
    wanted: Collection[int]
    walk: Callable[..., list[Any]]
    copied: Any = None
    moments: Any = None

    @functools.cached_property
    def need(self) -> Need:
        return Need(self.op)

    def attr(self, name: str) -> Any:
        return self.op.get_attr(name)

    def dims(self, at: int) -> tuple[Dim, ...]:
        """An input's lengths. Like the next five methods, it raises `Unknown` if it cannot say."""
        dims = self.inputs[at].dims
        if dims is None:
            raise Unknown
        return dims

    def rank(self, at: int) -> int:
        return len(self.dims(at))

    def entries(self, at: int) -> list[Dim]:
        """The entries of an input that is a vector of integers. Those not known are None."""
        entries, dims = self.inputs[at].facts.entries, self.dims(at)
        if entries is not None:
            return list(entries.flat)
        if len(dims) != 1 or not isinstance(dims[0], int) or dims[0] > _FEW:
            raise Unknown
        return [None] * dims[0]

    def ints(self, at: int) -> list[int]:
        """The entries of an input that is constant."""
        if not self.inputs[at].is_constant:
            raise Unknown
        return list(self.inputs[at].facts.entries.flat)

    def axes(self, at: int, rank: int) -> list[int]:
        """The axes that a constant input names, none of them negative."""
        axes = self.ints(at)
        if not all(-rank <= axis < rank for axis in axes):
            raise Unknown
        return [axis % rank for axis in axes]

    def body(self, function: Any) -> Any:
        """The graph of a function that an attribute names."""
        graph = graph_pieces.body_of(self.op, function)
        if graph is None:
            raise Unknown
        return graph

    def whole(self, at: int) -> Any:
        return self.inputs[at].get(WHOLE, self.need)

    def copy(self, tensors: Sequence[Any], **attributes: Any) -> Any:
        """The op again, in the program, with these inputs."""
        # A replica's device is the caller's. Only an op that was sent to the host stays there.
        to_host = "CPU" in self.op.device and self.program.options.device_type != "CPU"
        device = "/device:CPU:0" if to_host else ""
        return graph_pieces.copy_op(self.op, tensors, device, **attributes)

    def result(self, at: int, layout: Layout, tensor: Any, facts: Facts | None = None) -> Value:
        """The value of an output. The shape that the one-device graph knows is added to `facts`."""
        output, facts = self.op.outputs[at], facts or Facts()
        dims, shape = facts.dims, output.shape
        if shape.rank is not None:
            pairs = zip(dims or [None] * shape.rank, shape.as_list())
            dims = tuple(
                ours if static is None or sizes.divided(ours, sizes.ROWS) else static
                for ours, static in pairs
            )
        facts = Facts(dims, facts.entries, facts.item)
        value = Value(self.program, output.dtype, facts, layout, tensor)
        value.origin, value.output_index = self, at
        return value

    def run_whole(self, facts: Sequence[Facts | None] = (), once: bool = False) -> list[Value]:
        """Runs the op as one device would. This is right for every op without state."""
        need = Need(self.op, lacks_rule=True)
        gathers = any(x.gathered or isinstance(x.layout, (Split, Blocks)) for x in self.inputs)
        op = self.copy([x.get(WHOLE, need) for x in self.inputs])
        on_gpus = self.program.options.device_type == "GPU"
        varies = on_gpus and not once and bool(_RACES_ON_GPUS.search(self.op.type))
        if once or gathers or varies:
            self.program.run_once(op)
        facts = [*facts, *[None] * len(op.outputs)]
        results = [self.result(at, WHOLE, x, facts[at]) for at, x in enumerate(op.outputs)]
        for value in results:
            value.gathered = gathers and value.likely_size() > _FEW
        self.copied = op
        return list(map(self.from_chief, results)) if varies else results

    def run_whole_on_demand(self) -> list[Value]:
        """As `run_whole`, for an op with one output, but only if something asks for it."""
        result = self.result(0, WHOLE, None)
        result.remake = lambda layout, need: self.run_whole()[0].get(layout, need)
        return [result]

    def from_chief(self, value: Value) -> Value:
        """The first worker's value of something that each worker may have got differently."""
        if self.program.options.workers == 1 or value.dtype in (tf.resource, tf.variant):
            return value
        exchange = Exchange("broadcast", [value.forms[WHOLE]], self.op)
        (tensor,) = self.program.add(exchange, [(value.dtype, value.shape_in(WHOLE))])
        return Value(self.program, value.dtype, value.facts, WHOLE, tensor)

    def expand(self, fn: Callable[..., Sequence[Any]]) -> list[Value]:
        """Partitions `fn`, which computes the op's outputs from simpler ops, in its place."""
        specs = [tf.TensorSpec(x.shape_in(WHOLE), x.dtype) for x in self.inputs]
        graph = graph_pieces.traced(fn, specs)
        return self.walk(self.program, graph, self.inputs, self.wanted)
