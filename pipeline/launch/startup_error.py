"""The error of a rank that dies before it can call the driver, which only the launcher's log then holds.

A rank imports this when its other imports may be broken, so it needs only the standard library.
"""

import re
import sys
import traceback
from pathlib import Path

_END = "This rank could not start.\n"  # what follows is the launcher's, and says at length only that a rank died
_QUOTED_LINES = 6
# What a rank prints if the launcher ends it while Python is still starting. It would bury the cause.
_INTERRUPTED = re.compile(
    r"^(Fatal Python error: .*\nPython runtime state: .*\n)?Traceback .*\n( .*\n)*KeyboardInterrupt$\n?", re.M
)


def say(error: Exception) -> None:
    lines = traceback.format_exception(error, limit=0 if isinstance(error, ConnectionError) else None, chain=False)
    sys.stderr.write("".join([*lines, _END]))  # in one piece, since other ranks may be failing too
    sys.stderr.flush()


def quoted(log: Path) -> list[str]:
    """The end of the first rank's error, or of the whole log if no rank gave one."""
    said = log.read_text(errors="replace").partition(_END)[0]
    return _INTERRUPTED.sub("", said).strip().splitlines()[-_QUOTED_LINES:]
