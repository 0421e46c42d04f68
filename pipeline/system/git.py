"""The git commit of the working folder."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pipeline.spec.record import GitState

_TIMEOUT_S = 10


def git_state(ignored: Sequence[Path]) -> GitState | None:
    """None outside a repository, or without git. As for `git describe --dirty`, only tracked files count."""
    try:
        root, commit = _git("rev-parse", "--show-toplevel", "HEAD").removesuffix("\n").rsplit("\n", 1)
        listed = _git("status", "--porcelain", "-z", "--untracked-files=no", "--no-renames")
    except (OSError, subprocess.SubprocessError):
        return None
    changed = (Path(root, entry[len("XY ") :]) for entry in listed.split("\0") if entry)
    return GitState(commit, dirty=not all(any(map(path.is_relative_to, ignored)) for path in changed))


def _git(*words: str) -> str:
    # Otherwise `status` locks the index, and the user's own git command may fail.
    command = ["git", "--no-optional-locks", *words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_TIMEOUT_S)
    return os.fsdecode(done.stdout)
