"""Where functions that version 0.1.0 pickled look for their mode."""

from shared_vars.functions.merged_call import Planner

__all__ = ["Planner"]
