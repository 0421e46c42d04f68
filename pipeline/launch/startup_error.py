"""Carries the error of a rank that dies before it can call the driver, by way of the launcher's log.

A rank imports this module when its other imports may be broken, so it imports only the standard library.
"""

import re
import sys
import traceback
from pathlib import Path

# What follows this line in the log is the launcher's, which says at length only that a rank died.
_END_MARKER = "This rank could not start.\n"
_NUM_QUOTED_LINES = 6
# A rank prints this if the launcher ends it while Python is still starting. It would hide the real cause.
_INTERRUPTED_TRACEBACK = re.compile(
    r"^(Fatal Python error: .*\nPython runtime state: .*\n)?Traceback .*\n( .*\n)*KeyboardInterrupt$\n?", re.M
)


def print_error(error: Exception) -> None:
    """Writes a rank's error to stderr, followed by the marker that `read_error_lines` looks for."""
    max_frames = 0 if isinstance(error, ConnectionError) else None
    lines = traceback.format_exception(error, limit=max_frames, chain=False)
    sys.stderr.write("".join([*lines, _END_MARKER]))  # in one write, since other ranks may be failing too
    sys.stderr.flush()


def read_error_lines(launcher_log: Path) -> list[str]:
    """Returns the last few lines of the earliest error that a rank printed, or of the whole log if none printed one."""
    text = launcher_log.read_text(errors="replace").partition(_END_MARKER)[0]
    lines = _INTERRUPTED_TRACEBACK.sub("", text).strip().splitlines()
    return lines[-_NUM_QUOTED_LINES:]
