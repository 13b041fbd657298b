"""Merged calls of traced functions: `function`, `explain`, and the choice of a trace."""
