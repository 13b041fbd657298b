"""Gives a model one state on all workers: the chief's variables, and what layers derive from them.

Lookup tables and fixed statistics are compared, not replaced. The program may have used its own in
its input pipeline, where we could not replace them.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import keras_fit, keras_owners
from shared_vars.variables import variable_copies
from shared_vars.workers.peers import Peers

_DOING = "taking the chief's state"
# What Keras's preprocessing layers keep outside their variables and tables.
_STATISTICS = ("mean", "variance", "bin_boundaries", "idf_weights_const")


def take_chiefs(peers: Peers, model: Any, slots: Sequence[Any] = ()) -> None:
    """For a model of Keras 3 or tf_keras, and the variables of its optimizer.

    Raises:
        ValueError: The workers' models differ in a way that the chief's variables do not mend.
    """
    layers = keras_owners.layers_in(model)
    # tf_keras refuses to list the variables of a model that is not built.
    built = [model] if model.built else [layer for layer in layers if layer.built]
    found = [variable for layer in built for variable in layer.variables] + list(slots)
    shared = list(filter(_is_shared, {id(variable): variable for variable in found}.values()))

    changed = set()
    reads = [functools.partial(read, variable) for variable in shared]
    for at, value in peers.from_chief(reads, _DOING, patient=True):
        changed.add(id(shared[at]))
        if peers.roster.rank:
            shared[at].assign(value)
    for layer in layers:
        # Normalization, for one, computes with tensors that it makes from its weights on loading.
        derives_state = layer.built and hasattr(layer, "finalize_state")
        if derives_state and changed.intersection(map(id, layer.variables)):
            layer.finalize_state()
    _require_equal_constants(peers, layers)


def read(variable: Any) -> Any:
    """The array in this worker's first copy of a variable."""
    return variable_copies.read_copies(_inner(variable))[0][1]


def _inner(variable: Any) -> Any:
    """Keras 3's variables hold TensorFlow's."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def _is_shared(variable: Any) -> bool:
    inner = _inner(variable)
    is_local = inner.synchronization == tf.VariableSynchronization.ON_READ
    return not is_local and (inner.dtype.is_numeric or inner.dtype.is_bool)


def _require_equal_constants(peers: Peers, layers: Sequence[Any]) -> None:
    # A layer such as TextVectorization keeps its table in a layer that the user has not named.
    owners = {id(keras_fit.inner_lookup(layer)): layer for layer in layers}
    mine = [
        [owners.get(id(layer), layer).name, what, digest]
        for layer in layers
        for what, digest in _constants(layer)
    ]
    everyone = peers.exchange("constants", mine, _DOING)
    none: list[str] = []
    for rank, theirs in enumerate(everyone):
        for chiefs, other in itertools.zip_longest(everyone[0], theirs, fillvalue=none):
            if chiefs[1:] != other[1:]:
                name, what, _ = chiefs or other
                raise ValueError(
                    f"Layer '{name}' has another {what} on {peers.roster.name(rank)} than on "
                    f"{peers.roster.name(0)}, so the workers would not run the same model. Adapt "
                    "it to the same data on every worker, or give it the same values in the same "
                    "order: `sorted(set(words))`, not `list(set(words))`."
                )


def _constants(layer: Any) -> Iterator[tuple[str, str]]:
    """What each of a layer's own tables and statistics is called, and its digest."""
    for name, value in vars(layer).items():
        is_array = isinstance(value, (tf.__internal__.EagerTensor, np.ndarray, list))
        if is_array and name in _STATISTICS and hasattr(layer, "finalize_state"):
            yield f"`{name}`", hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        for table in keras_fit.tables_in(value):
            yield "lookup table", _table_digest(table)


def _table_digest(table: Any) -> str:
    """A table exports its entries in no fixed order, so their fingerprints are sorted."""
    if table.size() == 0:
        return ""
    entries = np.hstack([tf.fingerprint(column) for column in table.export()])
    return hashlib.sha256(np.sort(tf.fingerprint(entries).numpy().view("u8"), None)).hexdigest()
