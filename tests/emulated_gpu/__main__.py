"""`python -m tests.emulated_gpu ARGUMENTS` is `python ARGUMENTS` with $EMULATED_GPUS GPUs (or 2).

Child processes inherit the GPUs. The first use compiles the plugin.
"""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    count = os.environ.setdefault("EMULATED_GPUS", "2")
    if not count.isdecimal():
        sys.exit(f"EMULATED_GPUS must be a number of GPUs, not {count!r}.")
    command = ["sh", Path(__file__).with_name("build"), sys.executable]
    build = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if build.returncode:
        sys.exit(build.returncode)
    os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = build.stdout.strip()  # Read on import.
    os.environ["SHARED_VARS_TEST_DEVICE"] = "GPU"
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
