"""Paired speed measurements. Run them with `python -m benchmarks`."""
