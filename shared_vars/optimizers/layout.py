"""Lays tensors of known shapes end to end in one vector, and takes them out again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

Shape = tuple[int, ...]


def stacking_key(shape: Shape) -> tuple[int, Shape]:
    """Equal for shapes that concatenate as they are. Sort by it for the fewest ops."""
    return len(shape), shape[1:]


class VectorLayout:
    """The row-major elements of several tensors, one tensor after another.

    Neighbours that differ only in their first dimension are reshaped together, so the number of
    ops grows with the kinds of shape and not with the number of tensors.
    """

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._runs = [list(run) for _, run in itertools.groupby(shapes, stacking_key)]
        self._run_sizes = [sum(map(math.prod, run)) for run in self._runs]
        self.size = sum(self._run_sizes)

    def join(self, tensors: Sequence[Any]) -> tf.Tensor:
        """One vector from tensors of this layout's shapes."""
        remaining = iter(tensors)
        vectors = []
        for run in self._runs:
            tensors = list(itertools.islice(remaining, len(run)))
            block = concat(tensors) if run[0] else tf.stack(tensors)
            vectors.append(block if len(run[0]) <= 1 else tf.reshape(block, [-1]))
        return concat(vectors)

    def split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """The inverse of `join`."""
        tensors = []
        for run, block in zip(self._runs, split(vector, self._run_sizes)):
            if not run[0]:
                tensors += tf.unstack(block, len(run))
                continue
            rows = [shape[0] for shape in run]
            if len(run[0]) > 1:
                block = tf.reshape(block, [sum(rows), *run[0][1:]])
            tensors += split(block, rows)
        return tensors


def concat(tensors: Sequence[Any]) -> tf.Tensor:
    """`tf.concat` on the first axis, with no op for a single tensor."""
    return tf.concat(tensors, 0) if len(tensors) > 1 else tf.convert_to_tensor(tensors[0])


def split(tensor: tf.Tensor, sizes: Sequence[int]) -> list[tf.Tensor]:
    """`tf.split` on the first axis, with no op for a single tensor."""
    return tf.split(tensor, sizes) if len(sizes) > 1 else [tensor]
