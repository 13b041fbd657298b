from tests.merging.emulation import xla  # noqa: F401
