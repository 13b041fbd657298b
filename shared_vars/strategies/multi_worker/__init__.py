"""The strategy for several machines."""
