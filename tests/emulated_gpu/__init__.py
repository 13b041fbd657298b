"""A device plugin of type GPU for machines that have none. docs/development.md has its limits."""

import ctypes
import os


def bytes_copied():
    """How many bytes this process has copied between GPUs, and how many to or from the host."""
    plugin = ctypes.CDLL(os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"])
    names = "emulated_gpu_bytes_across", "emulated_gpu_bytes_with_host"
    return tuple(ctypes.c_uint64.in_dll(plugin, name).value for name in names)
