"""Turns Ctrl-C, SIGTERM and SIGHUP into a KeyboardInterrupt that cannot be lost.

Python drops an exception that is raised inside a finalizer, such as the one that ends every import, and a library may
catch one and carry on. So the interrupt is raised again until the command has ended. Code that catches it must
re-raise it.

The command imports this module first, so it must stay light.
"""

import signal
import sys

_RETRY_S = 0.2


class Interrupts:
    """A context in which a signal to stop raises KeyboardInterrupt. `received` says whether one came.

    The signal handlers stay installed after the block.
    """

    def __init__(self) -> None:
        self.received = False
        self._ended = False

    def __enter__(self) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                signal.signal(signal_number, self._on_signal)

    def __exit__(self, *_: object) -> None:
        self._ended = True
        if self.received:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_signal(self, *_: object) -> None:
        """Raises KeyboardInterrupt, and starts the timer that raises it again in case it is dropped."""
        self.received = True
        if not self._ended:  # afterwards, nothing would stop the timer
            sys.unraisablehook = _report_unless_interrupt
            signal.signal(signal.SIGALRM, _raise_again)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_S, _RETRY_S)
        raise KeyboardInterrupt


def _raise_again(*_: object) -> None:
    """Raises KeyboardInterrupt, unless an exception is being handled: the command may then be cleaning up."""
    if sys.exception() is None:
        raise KeyboardInterrupt


def _report_unless_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Prints an exception that Python had to drop, unless it is an interrupt, which will be raised again."""
    if dropped.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(dropped)
