"""The command's entry point. It imports the rest only once it can turn Ctrl-C into an exit code."""

import os
import signal
import sys
from collections.abc import Sequence

from pipeline.cli.interrupts import Interrupts


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    # The hub client's bars and transformers' advice would break into our own output.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    interrupts = Interrupts()
    try:
        with interrupts:
            return _import_and_dispatch(sys.argv[1:] if argv is None else argv)
    except BaseException as error:
        # A library that is interrupted while it is imported may raise an error of its own instead.
        if not (interrupts.received or isinstance(error, KeyboardInterrupt)):
            raise
        print("Interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _import_and_dispatch(argv: Sequence[str]) -> int:
    """Imports the rest of the command and runs it, and returns the exit code."""
    import datetime  # noqa: F401 - before msgspec, which crashes if Ctrl-C comes while it imports datetime

    from pipeline.cli.dispatch import dispatch

    return dispatch(argv)
