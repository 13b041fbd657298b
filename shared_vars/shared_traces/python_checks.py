"""Shows, before a step runs, that its Python does the same each time and leaves nothing behind."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

from shared_vars._tf import func_graphs, keras_owners
from shared_vars.shared_traces import code_checks, libraries, reachable
from shared_vars.shared_traces.refusal import CannotShare


def name_of(fn: Any) -> str:
    """A step's name in the report."""
    step = _users_step(fn)
    return getattr(step, "__name__", type(step).__name__)


def _users_step(fn: Any) -> Any:
    """What the user gave to `run`. Our wrapper for Keras holds it as the `code` of its step."""
    if libraries.module_of(fn).startswith("shared_vars.replica_steps"):
        held = (x for cell in fn.__closure__ or () for x in code_checks.contents(cell))
        fn = next((x.code for x in held if hasattr(x, "code")), fn)
    return func_graphs.without_autograph(fn)


def check(
    fn: Any, arguments: Sequence[Any], keras_step: Any
) -> contextlib.AbstractContextManager[None]:
    """Raises CannotShare, or returns the scope in which to make the shared traces."""
    search = reachable.Search()
    search.run([fn, _users_step(fn), *arguments, *([getattr(*keras_step)] if keras_step else ())])
    trains = keras_step[1] == "train_step" if keras_step else reachable.TRAINING & search.names
    # A trace that was dropped in the middle of `build` would leave its object half built.
    for layer in search.instances_of("Layer"):
        if not layer.built:
            raise CannotShare(f"the layer {layer.name} is not built yet")
    for optimizer in search.instances_of("Optimizer"):
        if trains and not optimizer.built:
            raise CannotShare(f"the optimizer {optimizer.name} is not built yet")
    # Other steps leave `random` alone, and an input pipeline's thread may be drawing from it.
    draws = any(keras_owners.seeds_in_python(libraries.module_of(x)) for x in search.exposed_code())
    return _watching([] if keras_step else search.instances_of("Layer"), draws=draws)


@contextlib.contextmanager
def _watching(layers: Sequence[Any], *, draws: bool) -> Iterator[None]:
    """Catches the Python state that trusted code changes, and takes back the numbers it drew."""
    before = random.getstate()
    try:
        yield
        if draws and random.getstate() != before:
            raise CannotShare("it draws from Python's random numbers")
        for layer in layers:
            if func_graphs.holds_losses(layer):
                raise CannotShare(f"the layer {layer.name} keeps its losses after the step")
    except CannotShare:
        if draws:
            random.setstate(before)
        raise
