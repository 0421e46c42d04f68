"""The command's entry point. It imports the rest only once it can turn Ctrl-C into an exit code."""

import os
import signal
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    signals = []

    def interrupt(number: int, _: object) -> None:
        signals.append(number)
        raise KeyboardInterrupt

    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # nohup
            signal.signal(ending, interrupt)
    # The hub client's bars and transformers' advice would break into our own output.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from pipeline.launch.head_start import guessing

        with guessing(words := sys.argv[1:] if argv is None else argv):
            from pipeline.cli.dispatch import dispatch

            return dispatch(words)
    except BaseException as error:
        # A library that is interrupted while it is imported may raise an error of its own instead.
        if not (signals or isinstance(error, KeyboardInterrupt)):
            raise
        print("Interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
