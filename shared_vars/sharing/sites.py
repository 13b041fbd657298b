"""Where in the user's code a variable was asked for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from shared_vars._tf import autograph

# These take other routes once their caches are warm, so their frames differ between replicas
# that run the same code.
_LIBRARIES = frozenset(
    {"tensorflow", "keras", "tf_keras", "sonnet", "shared_vars", "contextlib", "threading"}
)


class Call(NamedTuple):
    """A call in progress. It holds no frame, which would keep the caller's variables alive."""

    file: str
    function: str
    line: int
    column: object  # Tells apart the two calls in `head(backbone(x))`.


Site = tuple[Call, ...]


def current_site() -> Site:
    """The user's calls on this thread's stack, innermost first."""
    calls = []
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            code = frame.f_code
            calls.append(Call(code.co_filename, code.co_name, frame.f_lineno, _column(frame)))
        frame = frame.f_back
    return tuple(calls)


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
    outer = common_run(*([(c.file, c.function) for c in reversed(s)] for s in (site, opener)))
    return site[: max(1, len(site) - outer)]


def describe(site: Site) -> str:
    """`train.py:31 in build_head`. Call it while the site is on the stack."""
    if not site:
        return "library code"
    file, line, function = autograph.original_line(site[0].file, site[0].line, site[0].function)
    return f"{os.path.basename(file)}:{line} in {function}"


if sys.version_info >= (3, 11):
    # The instruction offset of a call moves when the interpreter specializes it; its span does not.
    def _column(frame: FrameType) -> object:
        return _spans(id(frame.f_code), frame.f_code)[frame.f_lasti // 2]

    @functools.lru_cache(maxsize=512)
    def _spans(identity: int, code: CodeType) -> list[object]:
        del identity  # Only a cache key: equal code objects may differ in their spans.
        return list(code.co_positions())

else:

    def _column(frame: FrameType) -> object:
        return frame.f_lasti
