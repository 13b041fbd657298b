"""Where in the user's code a variable was asked for."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from shared_vars._tf import autograph

# A site leaves out the frames of libraries. They take other routes once their caches are warm, so
# their frames differ between replicas that run the same code.
OWNERLESS_LIBRARIES = frozenset({"shared_vars", "contextlib", "threading"})  # They define no layer.
_LIBRARIES = OWNERLESS_LIBRARIES | {"tensorflow", "keras", "tf_keras", "sonnet"}


class Call(NamedTuple):
    """A call in progress. It holds no frame, which would keep the caller's variables alive."""

    file: str
    function: str
    line: int
    column: object  # Tells apart the two calls in `head(backbone(x))`.


Site = tuple[Call, ...]


def library(frame: FrameType) -> str | None:
    """The library that a frame belongs to, or None for the user's code."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package if package in _LIBRARIES else None


def current_site() -> Site:
    """The user's calls on this thread's stack, innermost first."""
    return tuple(
        Call(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, _column(frame))
        for frame in stack()
        if library(frame) is None
    )


def frames_inside(site: Site, opener: Site) -> tuple[list[FrameType], list[FrameType]]:
    """The frames below the function that opened a scope, innermost first, and that function's own.

    `site` is the current site. The second list is empty if that function is not on this stack.
    """
    remaining = len(site) - _outer_calls(site, opener)
    frames: list[FrameType] = []
    for frame in stack():
        if library(frame) is None:
            if not remaining:
                return frames, [frame]
            remaining -= 1
        frames.append(frame)
    return frames, []


def stack() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None:
        yield frame
        frame = frame.f_back


def common_run(first: Iterable[object], second: Iterable[object]) -> int:
    """How many leading items are equal."""
    length = 0
    for a, b in zip(first, second):
        if a != b:
            break
        length += 1
    return length


def inside(site: Site, opener: Site) -> Site:
    """The calls made below the function that opened a scope, or its own if there are none."""
    return site[: max(1, len(site) - _outer_calls(site, opener))]


def _outer_calls(site: Site, opener: Site) -> int:
    return common_run(*([(c.file, c.function) for c in reversed(s)] for s in (site, opener)))


def describe(site: Site) -> str:
    """`train.py:31 in build_head`. Call it while the site is on the stack."""
    if not site:
        return "library code"
    file, line, function = autograph.original_line(site[0].file, site[0].line, site[0].function)
    return f"{os.path.basename(file)}:{line} in {function}"


if sys.version_info >= (3, 11):
    # A call's offset in the bytecode can move as Python optimizes it, so use its columns.
    def _column(frame: FrameType) -> object:
        return _spans(id(frame.f_code), frame.f_code)[frame.f_lasti // 2]

    @functools.lru_cache(maxsize=512)
    def _spans(identity: int, code: CodeType) -> list[object]:
        del identity  # Only a cache key: equal code objects may differ in their spans.
        return list(code.co_positions())

else:

    def _column(frame: FrameType) -> object:
        return frame.f_lasti
