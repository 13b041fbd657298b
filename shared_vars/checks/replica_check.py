"""Finds variables whose copies have drifted apart or are not finite."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.reports import tables
from shared_vars.variables import variable_copies
from shared_vars.workers import model_state
from shared_vars.workers.peers import Peers, peers_of

_LOCAL = (tf.VariableSynchronization.ON_READ, tf.VariableSynchronization.NONE)
_DOING = "in check_replicas"

# For one copy: its device, its largest difference from the first, and its count of NaNs and infs.
Reading = tuple[str, float, int]


@dataclasses.dataclass(frozen=True)
class Finding:
    """What is wrong with one variable.

    Attributes:
        name: The variable's path or name.
        reference: The device of the first copy, with which the others are compared.
        differences: For each device whose copy differs, the largest absolute difference. It is
            infinite where only one side is finite, and for strings.
        not_finite: For each device that holds NaNs or infinities, how many.
    """

    name: str
    reference: str
    differences: Mapping[str, float]
    not_finite: Mapping[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class ReplicaReport(tables.Printable):
    """What `check_replicas` found. It is true if nothing is wrong, and prints as a table.

    Attributes:
        findings: One for each variable at fault.
        checked: How many variables were read.
        skipped: The names of those that are local or were ignored.
    """

    findings: Sequence[Finding]
    checked: int
    skipped: Sequence[str]

    def __bool__(self) -> bool:
        return not self.findings

    def as_dict(self) -> dict[str, Any]:
        """The attributes, ready for JSON. An infinite difference is None."""
        result = tables.as_json(self)
        for finding in result["findings"]:
            gaps = finding["differences"]
            gaps.update({device: None for device, gap in gaps.items() if gap == np.inf})
        return result

    def __str__(self) -> str:
        skipped = f" Passed over {len(self.skipped)} local or ignored." if self.skipped else ""
        if not self.findings:
            return f"All {self.checked} variables are finite and their copies agree.{skipped}"
        rows = []
        for finding in self.findings:
            for device, gap in finding.differences.items():
                problem = f"differs from {finding.reference} by {gap:.3g}"
                rows.append((finding.name, device, problem))
            for device, count in finding.not_finite.items():
                rows.append((finding.name, device, f"not finite in {count} of its values"))
        summary = f"{len(self.findings)} of {self.checked} variables are at fault.{skipped}"
        return f"{summary}\n{tables.table(('variable', 'device', 'problem'), rows)}"


def check_replicas(
    model_or_variables: Any, *, tolerance: float = 0.0, ignore: Any = ()
) -> ReplicaReport:
    """Reports each variable whose copies differ or are not finite.

    It passes over variables that are meant to be local (`ON_READ`, as metrics are). An owned slot
    has one copy on each worker, and those are compared. With several workers, all must call it,
    and all get the same findings for the variables that they mirror.

    >>> strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    >>> with strategy.scope():
    ...     weight = tf.Variable(1.0, name="weight")
    >>> check_replicas(weight)
    All 1 variables are finite and their copies agree.
    >>> _ = strategy.experimental_local_results(weight)[1].assign(1.5)
    >>> print(check_replicas(weight))
    1 of 1 variables are at fault.
    variable  device  problem
    weight    CPU:1   differs from CPU:0 by 0.5

    Args:
        model_or_variables: A variable, anything with `variables` (a model, layer, optimizer or
            module), or a list or dict of those. A compiled model brings its optimizer.
        tolerance: The largest absolute difference that counts as agreement.
        ignore: Variables to pass over, given in any of the same ways.
    """
    check_tolerance(tolerance)
    if not tf.executing_eagerly() or (
        tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    ):
        raise RuntimeError(
            "check_replicas reads every copy, so call it between steps: "
            "eagerly, outside tf.function and strategy.run."
        )
    found = {id(variable): (name, variable) for name, variable in _variables(model_or_variables)}
    if not found:
        raise ValueError("There are no variables to check. Has the model been built?")
    ignored = {id(variable) for _, variable in _variables(ignore)}
    skipped = []
    groups: dict[Peers | None, list[tuple[str, Any]]] = {}
    for name, variable in found.values():
        if id(variable) in ignored or variable.synchronization in _LOCAL:
            skipped.append(name)
        else:
            groups.setdefault(peers_of(variable_copies.strategy_of(variable)), []).append(
                (name, variable)
            )

    findings = []
    for peers, members in groups.items():
        if peers is None:
            readings = [_read(variable_copies.read_copies(variable)) for _, variable in members]
        else:
            readings = _read_everywhere(peers, members)
        for (name, _), copies in zip(members, readings):
            differences = {device: gap for device, gap, _ in copies if gap > tolerance}
            not_finite = {device: count for device, _, count in copies if count}
            if differences or not_finite:
                findings.append(Finding(name, copies[0][0], differences, not_finite))
    return ReplicaReport(tuple(findings), len(found) - len(skipped), tuple(skipped))


def check_tolerance(tolerance: Any) -> None:
    """Raises unless `tolerance` is a number of 0 or more."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number, not {tolerance!r}.")
    if not float(tolerance) >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}.")


def _variables(source: Any) -> Iterator[tuple[str, Any]]:
    """Each `tf.Variable` in `source`, with its name."""
    if isinstance(source, tf.Variable):
        yield source.name.removesuffix(":0"), source
    elif hasattr(source, "path") and isinstance(getattr(source, "value", None), tf.Variable):
        yield source.path, source.value  # A Keras 3 variable.
    elif hasattr(source, "variables"):
        variables = source.variables
        yield from _variables(variables() if callable(variables) else variables)
        if hasattr(getattr(source, "optimizer", None), "variables"):
            yield from _variables(source.optimizer)
    elif isinstance(source, Iterable) and not (isinstance(source, str) or hasattr(source, "shape")):
        for item in source.values() if isinstance(source, Mapping) else source:
            yield from _variables(item)
    else:
        raise TypeError(
            f"Expected a model, a variable or a list of those, not a {type(source).__name__}."
        )


def _read_everywhere(peers: Peers, members: Sequence[tuple[str, Any]]) -> list[list[Reading]]:
    """Workers compare digests. Only a variable that differs has its values sent."""

    def copies(at: int) -> list[tuple[str, Any]]:
        return variable_copies.read_copies(members[at][1])

    reads = [functools.partial(model_state.read, variable) for _, variable in members]
    chiefs = peers.from_chief(reads, _DOING, any_shape=True)
    differing = {at: _read(copies(at), reference) for at, reference in chiefs}
    readings = [differing.get(at) or _read(copies(at)) for at in range(len(members))]
    by_worker = peers.exchange("readings", readings, _DOING)
    return [[copy for copies in variable for copy in copies] for variable in zip(*by_worker)]


def _read(copies: Sequence[tuple[str, Any]], reference: Any = None) -> list[Reading]:
    reference = copies[0][1] if reference is None else reference
    return [
        (_short(device), _gap(np.asarray(reference), np.asarray(array)), _not_finite(array))
        for device, array in copies
    ]


def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    task = "" if spec.job in (None, "localhost") else f"/job:{spec.job}/task:{spec.task}/"
    return f"{task}{spec.device_type}:{spec.device_index}"


def _not_finite(array: Any) -> int:
    array = np.asarray(array)
    return 0 if array.dtype.kind in "OSbiu" else int(np.count_nonzero(~np.isfinite(array)))


def _gap(first: Any, second: Any) -> float:
    """The largest absolute difference. NaNs in the same place agree."""
    if first.shape != second.shape:
        return np.inf
    unequal = (first != second) & ((first == first) | (second == second))
    if not np.any(unequal):
        return 0.0
    if first.dtype.kind in "OS":
        return np.inf
    # Python's integers neither overflow nor round.
    wide = object if first.dtype.kind in "biu" else complex if first.dtype.kind == "c" else float
    with np.errstate(invalid="ignore", over="ignore"):
        gap = float(np.max(np.abs(first[unequal].astype(wide) - second[unequal].astype(wide))))
    return np.inf if np.isnan(gap) else gap
