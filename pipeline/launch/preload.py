"""Starts a rank that loads its engine while the command is still importing and planning.

The rank preloads the engine that the same command last used in this folder. It is put to work only if the new plan
asks for exactly that engine, and is otherwise killed. Until then it has written nothing.

The command imports this module first, so it must stay light.
"""

import datetime  # noqa: F401 - before msgspec, which crashes if Ctrl-C comes while it imports datetime
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

from pipeline.launch import external_launcher
from pipeline.store import memo
from pipeline.system.processes import python_module_command

PRELOAD_FLAG = "--preload"  # the worker's flag, followed by a file descriptor that holds the plan

# These arguments say what to do with an engine, and seldom change which engine it is.
_IGNORED_ARGUMENTS = ("build", "run", "evaluate", "--json")
_IGNORED_PREFIXES = ("prompts.", "generation.", "evaluate.", "evaluate=", "name=", "tags.")
_MEMO_TOPIC = "head-starts"
_NUM_MEMO_SLOTS = 64  # commands share slots, so that the memo's folder does not grow


@dataclass
class _PreloadEntry:
    """What a command loaded the last time that it ran."""

    command_digest: str
    encoded_plan: bytes
    plan_env: dict[str, str]


@dataclass
class _Preloader:
    """The running command's remembered entry, and the rank that is preloading it."""

    command_digest: str
    entry: _PreloadEntry | None = None
    rank_process: subprocess.Popen[bytes] | None = None
    rank_env: Mapping[str, str] | None = None  # the whole environment that the rank was started with

    @property
    def memo_slot(self) -> int:
        """Returns the key under which the memo stores this command's entry."""
        return int(self.command_digest, 16) % _NUM_MEMO_SLOTS

    def start_rank(self, entry: _PreloadEntry) -> None:
        """Starts a worker on the entry's plan. The plan and the worker's log are in memory, so no file is written."""
        command, import_env = python_module_command("pipeline.worker")
        self.rank_env = entry.plan_env | external_launcher.without_launcher_variables(os.environ) | import_env
        with open(os.memfd_create("plan"), "wb") as plan_file, open(os.memfd_create("log"), "wb") as log:  # noqa: PTH123
            plan_file.write(entry.encoded_plan)
            plan_file.seek(0)
            self.rank_process = subprocess.Popen(
                (*command, PRELOAD_FLAG, str(plan_file.fileno())),
                env=self.rank_env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[plan_file.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the driver
            )

    def kill_rank(self) -> None:
        """Kills the preloading rank, if there is one, and waits for it."""
        process = self.rank_process
        self.rank_process = None
        if process:
            with process:
                process.kill()

    def has_rank_for(self, encoded_plan: bytes | None, env: Mapping[str, str]) -> bool:
        """Returns whether a live rank is preloading exactly this plan, in exactly this environment."""
        if not (self.rank_process and self.entry):
            return False
        matches = self.entry.encoded_plan == encoded_plan and self.rank_env == env
        return matches and self.rank_process.poll() is None


_preloader: _Preloader | None = None  # set while a command is inside `preload_last_engine`


@contextmanager
def preload_last_engine(argv: Sequence[str]) -> Iterator[None]:
    """Preloads the engine that this command line last used. An unclaimed rank is killed when the block ends.

    Nothing is preloaded for `build`, or under an external launcher.
    """
    global _preloader
    try:
        with suppress(OSError):  # the rank then starts in the usual way, which reports any fault
            _preloader = _Preloader(_command_digest(argv))
            entry = memo.recall(_MEMO_TOPIC, _preloader.memo_slot, _PreloadEntry)
            if entry and entry.command_digest == _preloader.command_digest:
                _preloader.entry = entry
                if "build" not in argv and not external_launcher.detect_external_launcher():
                    _preloader.start_rank(entry)
        yield
    finally:
        if _preloader:
            _preloader.kill_rank()
        _preloader = None


def _command_digest(argv: Sequence[str]) -> str:
    """Returns a digest of the working folder, this installation, and the arguments that may choose the engine."""
    arguments = [word for word in argv if word not in _IGNORED_ARGUMENTS and not word.startswith(_IGNORED_PREFIXES)]
    identity = ascii([os.getcwd(), python_module_command("pipeline.worker"), arguments])  # noqa: PTH109
    return sha256(identity.encode()).hexdigest()


def confirm_or_discard(encoded_plan: bytes | None, plan_env: dict[str, str], *, rebuilding: bool) -> None:
    """Kills the preloading rank unless it has the engine of the real plan, and remembers that plan for next time.

    The rank is also killed if the engine is `rebuilding`. `encoded_plan` is None for a plan that cannot be preloaded.
    This is called as soon as the plan is known, so that a wrong rank frees its memory before any stage needs it.
    """
    if not _preloader:
        return
    entry = None
    if encoded_plan:
        entry = _PreloadEntry(_preloader.command_digest, encoded_plan, plan_env)

    changed = entry != _preloader.entry
    if changed or rebuilding:
        _preloader.kill_rank()
    if changed:
        memo.remember(_MEMO_TOPIC, _preloader.memo_slot, entry)
        _preloader.entry = entry


def take_preloaded_rank(encoded_plan: bytes | None, env: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    """Hands over the rank that preloaded this plan in this environment, or returns None if there is no such rank.

    The rank waits for `send_rendezvous`. A rank that preloaded anything else is killed.
    """
    if not _preloader:
        return None
    if not _preloader.has_rank_for(encoded_plan, env):
        _preloader.kill_rank()
        return None
    process = _preloader.rank_process
    _preloader.rank_process = None
    return process
