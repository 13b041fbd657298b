"""Checks that all workers make the same variables in the same order.

TensorFlow pairs variables across workers by order alone. Where they differ it hangs, fails without
naming a variable, or fills one layer with another's weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from shared_vars.sharing import names, sites
from shared_vars.sharing.mismatch import VariableMismatchError
from shared_vars.workers.peers import Peers

_TRAITS = ("shape", "dtype", "trainable", "synchronization", "aggregation")

Description = Mapping[str, str]


class Agreement:
    """Compares each new variable with its counterparts on the other workers."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._numbers = itertools.count(1)

    def __call__(self, arguments: Mapping[str, Any]) -> Callable[[tf.Tensor], None]:
        """Takes a variable creator's arguments, and returns the check for the initial value."""
        synchronization = tf.VariableSynchronization(arguments["synchronization"]).name
        aggregation = arguments.get("aggregation") or tf.VariableAggregation.NONE
        trainable = arguments.get("trainable")
        stated = {
            "path": names.variable_path(tf.get_current_name_scope(), arguments.get("name")),
            "source": sites.describe(sites.current_site()),
            "trainable": str(synchronization != "ON_READ" if trainable is None else trainable),
            "synchronization": synchronization,
            "aggregation": aggregation.name,
        }
        return lambda value: self._compare(
            {**stated, "shape": str(value.shape), "dtype": value.dtype.name}
        )

    def _compare(self, mine: Description) -> None:
        number = next(self._numbers)
        doing = f"making variable {number}, {_describe(mine)}"
        made = self._peers.exchange("variable", mine, doing)
        traits = [trait for trait in _TRAITS if len({each[trait] for each in made}) > 1]
        renamed = not all(_same_name(made[0]["path"], each["path"]) for each in made)
        if traits or renamed:
            raise VariableMismatchError(self._explain(number, made, traits, renamed))

    def _explain(
        self, number: int, made: Sequence[Description], traits: Sequence[str], renamed: bool
    ) -> str:
        sides: dict[str, list[str]] = {}
        for rank, each in enumerate(made):
            rest = "".join(f", {t} {each[t]}" for t in traits if t not in ("shape", "dtype"))
            side = f"{_describe(each)}{rest}, at {each['source']}"
            sides.setdefault(side, []).append(self._peers.roster.name(rank))
        what = " and ".join(["name"] * renamed + list(traits))
        return "\n".join(
            [
                f"The workers' models first differ at variable {number}, in its {what}.",
                *(f"  {', '.join(workers)}: {side}" for side, workers in sides.items()),
                "Every worker must make the same variables in the same order. "
                "Make a variable that belongs to one worker outside the strategy's scope.",
            ]
        )


def _describe(variable: Description) -> str:
    return "'{path}' with shape {shape} and dtype {dtype}".format_map(variable)


def _same_name(first: str, second: str) -> bool:
    """Counters depend on what a process built before, and outer scopes on who called `build`."""
    first, second = names.without_counters(first), names.without_counters(second)
    return first in names.suffixes(second) or second in names.suffixes(first)
