"""Checks that users run on their own hardware: `check_step` and `check_replicas`."""
