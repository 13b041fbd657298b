"""Holds only the import path that functions pickled by version 0.1.0 name."""
