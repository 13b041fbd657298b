"""How the checks say that the replicas must each trace a step."""

from __future__ import annotations


class CannotShare(BaseException):
    """Its message is the reason. It is no `Exception`, so that a step's own handlers let it by."""
