"""Loads a merged model as plain TensorFlow does, and compares its outputs with the source's."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shared_vars._tf.protos import NodeDef
from shared_vars._tf.saved_model_internals import MetaGraphDef
from shared_vars.rewrite import GraphView, is_unseeded, reached
from shared_vars.saved_models import locating, references, samples, variable_devices
from shared_vars.saved_models.errors import SavedModelError, one_line
from shared_vars.saved_models.reading import SourceModel

IDENTICAL, CLOSE = "identical", "equal but for rounding"
_DIFFERS, _FAILS = "gives other outputs", "fails"

_TIMEOUT_MS = 120_000  # A signature may wait for ever on a queue.
# Name prefixes of the ops that write files or call servers. They must not run on made-up inputs.
_WRITING_OPS = ("Save", "Write", "MergeV2Checkpoints", "CreateSummary", "Rpc", "DatasetToTFRecord")


@dataclasses.dataclass(frozen=True)
class Check:
    """How a signature's outputs compare with the source's or, if not `tried`, why they don't."""

    tags: str
    signature: str
    tried: bool
    outcome: str


class _Trial(NamedTuple):
    signature: str
    fetches: list[str]
    feed: samples.Feed


class _LoadError(Exception):
    pass


def verify(source: SourceModel, merged: str) -> list[Check]:
    """Raises a SavedModelError unless the model in the directory `merged` behaves as `source`.

    At least one signature must show that it does. One model is in memory at a time.
    """
    checks, failures = [], []
    with _loadable(source) as original:
        for meta_graph in source.proto.meta_graphs:
            try:
                checks += _compare(meta_graph, original, merged)
            except _LoadError as error:
                failures.append(error)
                tags, why = references.label(meta_graph), f"the source does not load here: {error}"
                checks += [Check(tags, x, False, why) for x in references.signatures(meta_graph)]
            else:
                _check_eager_load(meta_graph, original, merged)
    if len(failures) == len(source.proto.meta_graphs):
        raise SavedModelError(
            f"Cannot check the result, because {source.directory} itself does not load: "
            f"{failures[0]}. If it needs custom ops or more memory, pass --noverify."
        ) from failures[0]
    if not any(check.tried for check in checks):
        reasons = "; ".join(f"{check.signature}: {check.outcome}" for check in checks)
        raise SavedModelError(
            "Nothing was written, because no signature could be tried "
            f"({reasons or 'the model has none'}). To write the copy unchecked, pass --noverify."
        )
    return checks


def _compare(meta_graph: MetaGraphDef, original: str, merged: str) -> list[Check]:
    with _session(original, meta_graph) as session:
        calls, expected, untried, random = _run_source(session, meta_graph)
        devices = variable_devices.in_session(session, meta_graph)
    del session  # Closing it does not free its variables.
    try:
        actual, new_devices = _replay(merged, meta_graph, calls)
    except _LoadError as error:
        raise _merge_bug(f"does not load in a Session ({error})") from error

    for name, device in devices.items():
        if new_devices.get(name, device) != device:
            raise _merge_bug(f"moves variable {name!r} from {device} to {new_devices[name]}")
    outcomes = _outcomes(calls, expected, actual)
    differing = [name for name, outcome in outcomes.items() if outcome not in (IDENTICAL, CLOSE)]
    if differing:
        again = _outcomes(calls, expected, _replay(original, meta_graph, calls)[0])
        for name in differing:
            repeats = name not in random and again[name] in (IDENTICAL, CLOSE)
            only_copy_fails = _is_failure(outcomes[name]) and not _is_failure(again[name])
            if repeats or only_copy_fails:
                raise _merge_bug(f"{outcomes[name]} in signature {name!r}")
            untried[name] = "the source's own outputs change from run to run"
    tags = references.label(meta_graph)
    return [
        Check(tags, name, name not in untried, untried.get(name) or outcomes[name])
        for name in references.signatures(meta_graph)
    ]


def _run_source(
    session: Any, meta_graph: MetaGraphDef
) -> tuple[list[_Trial], list[Any], dict[str, str], set[str]]:
    """Finds inputs that each signature accepts, then runs all again to show what they wrote.

    Returns:
        Every call made, its result, why any signature cannot be tried, and the random ones.
    """
    graph = GraphView(meta_graph.graph_def)
    library = {function.signature.name: function for function in graph.proto.library.function}
    calls, results, accepted, untried, random = [], [], [], {}, set()
    for name, signature in references.signatures(meta_graph).items():
        fetches = references.tensors(info for _, info in sorted(signature.outputs.items()))
        if not fetches:
            untried[name] = "it has no outputs to compare"
            continue
        nodes = list(reached(graph, fetches, library.get))
        if any(is_unseeded(node) for _, node in nodes):
            random.add(name)
        if op := next((node.op for _, node in nodes if _acts_outside(node)), None):
            untried[name] = f"it acts outside the model ({op})"
            continue
        try:
            feeds = list(samples.feeds(signature, nodes))
        except samples.UnsupportedInputError as error:
            untried[name] = str(error)
            continue
        for feed in feeds:
            calls.append(_Trial(name, fetches, feed))
            results.append(_run(session, calls[-1]))
            if not isinstance(results[-1], Exception) and any(map(_has_a_value, results[-1])):
                accepted.append(calls[-1])
                break
        else:
            first = results[-len(feeds)]
            untried[name] = (
                f"the source rejects made-up inputs: {first}"
                if isinstance(first, Exception)
                else "the source's outputs are empty or not finite for made-up inputs"
            )
    results += [_run(session, call) for call in accepted]
    return calls + accepted, results, untried, random


def _acts_outside(node: NodeDef) -> bool:
    if node.op == "PrintV2" and "output_stream" in node.attr:
        return node.attr["output_stream"].s.startswith(b"file://")
    return node.op.startswith(_WRITING_OPS)


def _has_a_value(output: Any) -> bool:
    """False if it is empty or all NaN and infinite, as it would be with wrong weights too."""
    array = np.asarray(output)
    return bool(np.isfinite(array.astype(complex)).any() if _is_inexact(array) else array.size)


def _is_inexact(array: Any) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def _replay(
    directory: str, meta_graph: MetaGraphDef, calls: Sequence[_Trial]
) -> tuple[list[Any], dict[str, str]]:
    """The result of every call, and the variables' devices. Even a call that fails may write."""
    with _session(directory, meta_graph) as session:
        results = [_run(session, call) for call in calls]
        return results, variable_devices.in_session(session, meta_graph)


def _run(session: Any, call: _Trial) -> Any:
    """The outputs, or an error with no traceback, which would keep the session alive."""
    options = tf.compat.v1.RunOptions(timeout_in_ms=_TIMEOUT_MS)
    try:
        return session.run(call.fetches, call.feed, options=options)
    except (tf.errors.OpError, ValueError, TypeError) as error:
        return RuntimeError(one_line(error))


def _outcomes(calls: Sequence[_Trial], expected: list[Any], actual: list[Any]) -> dict[str, str]:
    """The worst outcome for each signature, among the calls that the source accepted."""
    outcomes: dict[str, str] = {}
    for call, wanted, got in zip(calls, expected, actual):
        if isinstance(wanted, Exception):
            continue
        if isinstance(got, Exception):
            found = [f"{_FAILS} ({got})"]
        else:
            found = [_match(np.asarray(a), np.asarray(b)) for a, b in zip(wanted, got)]
        found.append(outcomes.get(call.signature, IDENTICAL))
        outcomes[call.signature] = max(found, key=_severity)
    return outcomes


def _severity(outcome: str) -> int:
    return 3 if _is_failure(outcome) else (IDENTICAL, CLOSE, _DIFFERS).index(outcome)


def _is_failure(outcome: str) -> bool:
    return outcome.startswith(_FAILS)


def _match(wanted: Any, got: Any) -> str:
    if wanted.shape != got.shape or wanted.dtype != got.dtype:
        return _DIFFERS
    if wanted.tobytes() == got.tobytes() or np.array_equal(wanted, got):
        return IDENTICAL
    if _is_inexact(wanted):
        # Some kernels, above all on GPUs, add in an order that changes from run to run.
        tolerance = 1e-2 if wanted.dtype.itemsize == 2 else 1e-5
        wanted, got = wanted.astype(complex), got.astype(complex)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if np.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True):
            return CLOSE
    return _DIFFERS


def _check_eager_load(meta_graph: MetaGraphDef, original: str, merged: str) -> None:
    """`tf.saved_model.load` must open the result if it opens the source."""
    errors = []
    for directory in (merged, original):
        try:
            tf.saved_model.load(directory, list(meta_graph.meta_info_def.tags))
            break
        except Exception as error:  # TensorFlow's importer raises errors of many types.
            errors.append(error)
    if len(errors) == 1:
        (cause,) = errors
        raise _merge_bug(f"does not open in tf.saved_model.load ({one_line(cause)})") from cause


def _merge_bug(what: str) -> SavedModelError:
    return SavedModelError(
        f"The merged model {what}, so it was not written. This is a bug in shared_vars."
    )


@contextlib.contextmanager
def _session(directory: str, meta_graph: MetaGraphDef) -> Iterator[Any]:
    v1, graph = tf.compat.v1, tf.Graph()
    config = v1.ConfigProto(allow_soft_placement=True)
    with contextlib.closing(v1.Session(graph=graph, config=config)) as session:
        try:
            with graph.as_default():
                v1.saved_model.load(session, list(meta_graph.meta_info_def.tags), directory)
        except Exception as error:  # TensorFlow's importer raises errors of many types.
            raise _LoadError(one_line(error)) from error
        yield session


@contextlib.contextmanager
def _loadable(source: SourceModel) -> Iterator[str]:
    """The source's directory or, for text that TensorFlow may not parse, a binary view of it."""
    if not source.file.endswith(locating.TEXT):
        yield source.directory
        return
    with tempfile.TemporaryDirectory() as view:
        pathlib.Path(view, locating.BINARY).write_bytes(source.proto.SerializeToString())
        for path in pathlib.Path(source.directory).resolve().iterdir():
            pathlib.Path(view, path.name).symlink_to(path, path.is_dir())
        yield view
