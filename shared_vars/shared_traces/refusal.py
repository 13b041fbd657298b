"""How the checks say that the replicas must each trace a step."""

from __future__ import annotations


class CannotShare(BaseException):
    """Its message is the reason. It is not an `Exception`, so a step's handlers do not catch it."""
