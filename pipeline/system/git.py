"""Reads the git commit of the working folder."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pipeline.spec.record import GitState

_TIMEOUT_S = 10
_STATUS_CODE_CHARS = len("XY ")  # what comes before each path in `git status --porcelain`


def git_state(ignored: Sequence[Path]) -> GitState | None:
    """Returns the commit and whether the tree is dirty, or None if git is missing or fails, as outside a repository.

    As for `git describe --dirty`, only tracked files count. Changes under the `ignored` paths do not.
    """
    try:
        root, commit = _run_git("rev-parse", "--show-toplevel", "HEAD").removesuffix("\n").rsplit("\n", 1)
        status = _run_git("status", "--porcelain", "-z", "--untracked-files=no", "--no-renames")
    except (OSError, subprocess.SubprocessError):
        return None

    changed_paths = [Path(root, entry[_STATUS_CODE_CHARS:]) for entry in status.split("\0") if entry]
    dirty = any(not _is_under_any(path, ignored) for path in changed_paths)
    return GitState(commit, dirty=dirty)


def _is_under_any(path: Path, folders: Sequence[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _run_git(*arguments: str) -> str:
    """Runs git and returns its output. Raises SubprocessError if it fails or times out."""
    # Without this option `status` locks the index, and a git command of the user's may then fail.
    command = ["git", "--no-optional-locks", *arguments]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_TIMEOUT_S)
    return os.fsdecode(process.stdout)
