"""The error for a model that cannot be read or written."""

from __future__ import annotations

import re

_LONGEST = 300  # Characters of another library's message.


class SavedModelError(OSError):
    """Its message is one line. An OSError, as `tf.saved_model.load` raises for a bad path."""


def one_line(error: BaseException) -> str:
    """The cause in another library's error, without the stack and node lists around it."""
    text = str(getattr(error, "strerror", None) or getattr(error, "message", None) or error)
    text = re.split(r"\nNode: '.*'\n|^Graph execution error:", text)[-1]
    text = re.split(r"\n\s*\[\[|\nOriginal stack trace", text)[0]
    text = re.sub(r"\{\{function_node \S+\}\}|\d+ root error\(s\) found\.", "", text)
    text = " ".join(text.split()).rstrip(".") or type(error).__name__
    return text if len(text) <= _LONGEST else text[:_LONGEST] + " [...]"
