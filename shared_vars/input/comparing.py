"""Compares the arrays that the workers' pipelines hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars.workers.peers import Peers

_SAMPLE_ROWS = 4096


def describe(tensors: Sequence[Any]) -> list[list[Any]]:
    """The shape and a digest of each tensor."""
    return [[x.shape.as_list(), int(_digests(x, 1)[0])] for x in _comparable(tensors)]


def are_alike(peers: Peers, tensors: Sequence[Any], described: Sequence[list[list[Any]]]) -> bool:
    """False if the workers have shuffled or split one set of rows in different ways.

    Strings that have nothing in common count as alike, since machines' paths differ.

    Args:
        peers: The workers, which must all call this.
        tensors: This worker's.
        described: Each worker's `describe`.

    Raises:
        ValueError: The workers have data of their own.
    """
    for rank, own in enumerate(described):
        if [shape for shape, _ in own] != [shape for shape, _ in described[0]]:
            raise _other_data(peers, rank, "its arrays have other shapes")
    differing = [
        (tensor, [digest for _, digest in each])
        for tensor, each in zip(_comparable(tensors), zip(*described))
        if any(own != each[0] for own in each)
    ]
    if not differing:
        return True
    samples = [_sample(tensor) for tensor, _ in differing]
    everyone = peers.exchange("rows", samples, "comparing its data", patient=True)
    alike = True
    for (tensor, digests), by_rank in zip(differing, zip(*everyone)):
        for rank, sample in enumerate(by_rank):
            if not set(sample).isdisjoint(by_rank[0]):
                alike &= digests[rank] == digests[0]
            elif tensor.dtype != tf.string:
                raise _other_data(peers, rank, "one of its arrays has other rows altogether")
    return alike


def _other_data(peers: Peers, rank: int, cause: str) -> ValueError:
    return ValueError(
        f"The data of {peers.roster.name(rank)} differs from that of {peers.roster.name(0)}: "
        f"{cause}. Every worker keeps its part of each batch, so all must be given the same data. "
        "Seed whatever makes, splits or changes it with the same number on every worker. If each "
        "worker has data of its own, use `strategy.distribute_datasets_from_function`."
    )


def _comparable(tensors: Sequence[Any]) -> list[Any]:
    return [tensor for tensor in tensors if tensor.dtype not in (tf.resource, tf.variant)]


def _sample(tensor: Any) -> list[int]:
    """The least digests of its rows. Workers that share a row tend to both pick it, or neither."""
    rows = tensor.shape[0] if tensor.shape.rank else 1
    return np.unique(_digests(tensor, rows))[:_SAMPLE_ROWS].tolist()


def _digests(tensor: Any, parts: int) -> Any:
    with tf.device("CPU:0"):
        return tf.bitcast(tf.fingerprint(tf.reshape(tensor, [parts, -1])), tf.int64).numpy()
