"""One replica's ops, the steps that involve all replicas, and the order among them.

The ops are built in a graph that never runs. A step that involves all replicas leaves placeholders
there for its results. `lowering` then cuts the graph at those steps.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from shared_vars._tf import graph_pieces
from shared_vars.partition.programs.share import Share

# Stands for all resources. An op that writes it keeps its place among all reads and writes.
ANY: Any = object()


class Phase(enum.IntEnum):
    """A program runs in rounds, and each round has these phases in this order."""

    EVERY = 0  # Ops that each replica runs.
    EXCHANGE = 1  # All sums and gathers that are ready.
    ONCE = 2  # Ops that only the first device runs.
    JOINT = 3  # Updates, and conds and loops with more than the first phase in them.


class Traffic(NamedTuple):
    """A tensor that a joint step moves between the devices of one worker.

    Attributes:
        kind: What the report calls it, such as "weight gather".
        cause: The op of the one-device graph that needs it.
        shape: That of the whole tensor.
    """

    kind: str
    cause: Any
    dtype: tf.DType
    shape: tf.TensorShape


@dataclasses.dataclass(eq=False)
class Joint:
    """A step that involves all replicas.

    Attributes:
        inputs: Tensors of the program.
        run: Takes a `Mesh` and each input's tensors by device, and returns the outputs likewise.
        schedules: The branches or the body that it runs.
        outputs: The placeholders that stand for its results.
        traffic: What it moves, for the report.
    """

    inputs: Sequence[Any]
    run: Callable[[Any, list[list[Any]]], Sequence[Sequence[Any]]]
    schedules: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    traffic: Sequence[Traffic] = ()


@dataclasses.dataclass(eq=False)
class Exchange:
    """One tensor's way between the replicas.

    Attributes:
        kind: "sum", "gather", "sparse gradient", "broadcast", or the workers' "message".
        inputs: The tensor. A gather's has no borrowed row.
        cause: The op of the one-device graph that needs the result.
        axis: The axis along which the replicas' tensors are joined, or None if they are added.
        device: The position of the only device that needs the result, or None if all do.
        lacks_rule: Whether `cause` needs it only because it has no rule.
    """

    kind: str
    inputs: Sequence[Any]
    cause: Any
    axis: int | None = None
    device: int | None = None
    lacks_rule: bool = False
    outputs: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class ProgramOptions:
    """How a graph is partitioned.

    Attributes:
        device_type: The replicas' kind of device.
        workers: How many processes the replicas are in.
        compiled: Whether XLA is to compile the replicas' ops.
        split_containers: Whether lists, optionals and reserved outputs may hold a replica's rows.
    """

    device_type: str = "CPU"
    workers: int = 1
    compiled: bool = False
    split_containers: bool = True


class Program:
    """Stands for one graph of the step: its top level, a branch, or a loop's body.

    Attributes:
        parent: The program that it is a branch, a body or a call of.
        graph: Where the ops are built.
        share: The replica's share.
        inputs: The placeholders for what the program is given, beside what `graph` captures.
        outputs: The tensors that it returns.
        effects: The ops and joint steps that must run even if no output needs them.
        reads, writes: The resources that it uses. None stands for all state outside resources.
        after: For each op or step with state, those that must run before it.
        unordered_by_resources: Those with an effect outside resources.
        uses_unmirrored: Those that use a resource of which there is only one.
        unmirrored_weights: The names of the trainable variables among such resources.
        on_rows: The ops that work on what comes of the batch. They run as early as they can.
        held_back: For some ops without state, the values that they are not to run before.
        shaped_by_rows: The tensors whose shapes follow from the number of rows alone.
        gather_queue: Orders the gathers of sharded weights, if there are any.
    """

    share: Share

    def __init__(self, options: ProgramOptions, parent: Program | None = None) -> None:
        self.options, self.parent = options, parent
        if parent is not None:
            self.share = parent.share
        with parent.building() if parent else contextlib.nullcontext():
            self.graph = graph_pieces.new_graph("replica")
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.effects: list[Any] = []
        self.reads: set[Any] = set()
        self.writes: set[Any] = set()
        self.after: dict[Any, list[Any]] = {}
        self.unordered_by_resources: set[Any] = set()
        self.uses_unmirrored: set[Any] = set()
        self.unmirrored_weights: tuple[str, ...] = ()
        self.on_rows: set[Any] = set()
        self.held_back: dict[Any, list[Any]] = {}
        self.shaped_by_rows: set[Any] = set()
        self.gather_queue: Any = None
        self._causes: list[Any] = [None]
        self._first_made: list[int] = []
        self._makers: dict[Any, Joint | Exchange] = {}
        self._once: set[Any] = set()
        self._times: dict[Any, int] = {}
        self._last_write: dict[Any, Any] = {}
        self._reads_since: dict[Any, list[Any]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """New ops go into this program."""
        if tf.compat.v1.get_default_graph() is self.graph:
            yield
        else:
            with self.graph.as_default(), self.graph.device(None):
                yield

    def input(self, dtype: tf.DType, shape: Any) -> Any:
        with self.building():
            self.inputs.append(tf.compat.v1.placeholder(dtype, shape))
        return self.inputs[-1]

    def own(self, tensor: Any) -> Any:
        """`tensor`, captured if it belongs to an enclosing program."""
        return tensor if tensor.graph is self.graph else self.graph.capture(tensor)

    def add(self, step: Joint | Exchange, results: Sequence[tuple[tf.DType, Any]]) -> list[Any]:
        """Adds a step whose results have these dtypes and shapes, and returns them."""
        with self.building():
            step.inputs = [self.own(x) for x in step.inputs]
            step.outputs = [tf.compat.v1.placeholder(dtype, shape) for dtype, shape in results]
        self._makers.update({x.op: step for x in step.outputs})
        return list(step.outputs)

    def start_on(self, cause: Any) -> None:
        """The ops that are built from now on stand for this op of the one-device graph."""
        self._first_made.append(self.graph.num_operations())
        self._causes.append(cause)

    def causes(self) -> dict[Any, Any]:
        """For each op, that of the one-device graph which it stands for, or None."""
        ops = enumerate(self.graph.get_operations())
        return {op: self._causes[bisect.bisect(self._first_made, at)] for at, op in ops}

    def run_once(self, op: Any) -> None:
        self._once.add(op)

    def order(self, node: Any, reads: Collection[Any], writes: Collection[Any]) -> None:
        """Keeps `node` in order with the earlier ones that use the same resources.

        A write also follows every effect outside resources, such as a failed assertion.
        """
        used = [*reads, *writes, ANY, *([None] if writes else [])]
        earlier = [self._last_write[x] for x in used if x in self._last_write]
        for resource in (*reads, ANY):
            self._reads_since[resource].append(node)
        for resource in writes:
            earlier += self._reads_since.pop(resource, ())
            self._last_write[resource] = node
        if ANY in writes:
            self._last_write = dict.fromkeys(self._last_write, node)
        self.after[node] = [x for x in dict.fromkeys(earlier) if x is not node]
        self.reads.update(reads)
        self.writes.update(writes)
        if writes:
            self.effects.append(node)
        if any(x is not None and x is not ANY and x.copies is None for x in used):
            self.uses_unmirrored.add(node)
        if None in writes:
            self.unordered_by_resources.add(node)

    def last_write(self, resource: Any) -> Any:
        """The op or step that has changed `resource` last, so far, or None."""
        return self._last_write.get(resource, self._last_write.get(ANY))

    def delay(self, step: Joint, tensor: Any) -> None:
        """Gives an earlier step one more input, which must not depend on that step."""
        step.inputs = [*step.inputs, tensor]
        self.forget_times()

    def forget_times(self) -> None:
        """Call after changing the inputs of an op or a step."""
        self._times.clear()

    def maker(self, tensor: Any) -> Any:
        """The op or the step that gives `tensor`."""
        return self._makers.get(tensor.op, tensor.op)

    def needs(self, node: Any) -> list[Any]:
        """The ops and steps that come before `node`."""
        return [*map(self.maker, node.inputs), *self.after.get(node, ())]

    def phase(self, node: Any) -> Phase:
        if isinstance(node, (Joint, Exchange)):
            return Phase.JOINT if isinstance(node, Joint) else Phase.EXCHANGE
        return Phase.ONCE if node in self._once else Phase.EVERY

    def time(self, node: Any) -> int:
        """The first phase in which `node` can run, counted from the program's start."""
        times, stack = self._times, [node]
        while stack:
            top = stack[-1]
            needs = [] if top in times else self.needs(top)
            waiting = [x for x in needs if x not in times]
            if waiting:
                stack += waiting
                continue
            if top not in times:
                phase = self.phase(top)
                ready = max((times[x] for x in needs), default=0)
                ready += phase is Phase.EXCHANGE  # It cannot be sent with one that it waits for.
                times[top] = ready + (phase - ready) % len(Phase)
            stack.pop()
        return times[node]

    def round_of(self, tensor: Any) -> int:
        """How many rounds pass before `tensor` can be sent."""
        if tensor.graph is not self.graph:
            return 0
        return -(-self.time(self.maker(tensor)) // len(Phase))

    def live(self) -> list[Any]:
        """The ops and steps that the outputs and effects need, each after those that it needs."""
        roots = [*self.effects, *map(self.maker, self.outputs)]
        used, unseen = set(roots), list(roots)
        while unseen:
            makers = {self.maker(x) for x in unseen.pop().inputs} - used
            used |= makers
            unseen += makers
        done: dict[Any, None] = {}
        stack = [(x, False) for x in reversed(roots)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                done[node] = None
            elif node not in done:
                stack.append((node, True))
                stack += [(x, False) for x in reversed(self.needs(node)) if x not in done]
        return [node for node in done if node in used]
