"""The `shared-vars` command."""

from __future__ import annotations

import argparse
import faulthandler
import os
import signal
import sys
from collections.abc import Sequence

from absl import logging
from absl.flags import argparse_flags

from shared_vars.saved_models.errors import SavedModelError

_MODEL = "a SavedModel's directory, its saved_model.pb, or a folder with one numbered version"


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line, whose first item is the program's name."""
    parser = argparse_flags.ArgumentParser(
        prog="shared-vars",
        description="Makes a SavedModel's variables cheap to serve, without freezing them.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    merge, inspect = (
        subparsers.add_parser(name, help=purpose, description=purpose, inherited_absl_flags=None)
        for name, purpose in (
            ("merge", "Write a merged copy of a SavedModel, for plain TensorFlow to serve."),
            ("inspect", "Show what would merge in each signature, and why the rest would not."),
        )
    )
    merge.add_argument("src", metavar="SRC", help=_MODEL)
    merge.add_argument("dst", metavar="DST", help="the directory to write, which must not exist")
    inspect.add_argument("path", metavar="PATH", help=_MODEL)
    for subparser in (merge, inspect):
        subparser.add_argument(
            "--merge",
            choices=("auto", "all"),
            default="auto",
            help="auto (the default) merges what pays on each device; all applies every rewrite",
        )
        subparser.add_argument(
            "--device_type",
            "--device-type",
            type=str.upper,
            choices=("CPU", "GPU", "TPU"),
            default="CPU",
            help="what will serve the nodes that have no device (default: CPU)",
        )
    merge.add_argument(
        "--noverify",
        "--no-verify",
        dest="verify",
        action="store_false",
        help="do not load and compare the result: for a model that is too large, has custom ops, "
        "or has no signature that can be tried",
    )
    inspect.add_argument("--json", action="store_true", help="print JSON")
    return parser.parse_args(argv[1:])


def main(args: argparse.Namespace) -> int:
    """Runs a parsed command and returns its exit status."""
    from shared_vars.saved_models import commands  # It imports TensorFlow.

    settings = {"mode": args.merge, "device_type": args.device_type}
    try:
        if args.command == "merge":
            commands.merge(args.src, args.dst, verify=args.verify, **settings)
        else:
            commands.inspect(args.path, as_json=args.json, **settings)
    except SavedModelError as error:
        print(f"shared-vars: {error}", file=sys.stderr)
        return 1
    return 0


def run() -> None:
    """The entry point of the installed script."""
    # Not under absl's app.run, which has TensorFlow start the GPU driver even to report a typo.
    args = parse_flags(sys.argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding removes partial output.
    try:
        _start_tensorflow()
        status = main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("shared-vars: Interrupted.", file=sys.stderr)
        status = 130
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


def _start_tensorflow() -> None:
    """Keeps TensorFlow's log from burying our output, unless the user has asked to see it."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
        _drop_native_log()
    import tensorflow as tf

    # Its loaders warn of their own deprecation, which a user here cannot act on.
    logging.set_verbosity(logging.ERROR)
    tf.get_logger().setLevel("ERROR")


def _drop_native_log() -> None:
    """Gives stderr to Python alone, since some of TensorFlow's C++ code ignores the log level."""
    sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, sys.stderr.errors)
    faulthandler.enable(sys.stderr)  # A crash in that code must still show.
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)


if __name__ == "__main__":
    run()
