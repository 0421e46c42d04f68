"""A rank that loads its engine while the command is still importing and planning.

The engine is a guess: the one that the same words gave last time in this folder. The rank is put to work only if the
new Plan asks for exactly what it has loaded, and is otherwise ended. Until then it has written nothing.

The command imports this module first, so it must stay light.
"""

import datetime  # noqa: F401 - before msgspec, which crashes if Ctrl-C comes while it imports this
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

from pipeline.launch import outer
from pipeline.store import memo
from pipeline.system.processes import python_module

AHEAD = "--ahead"  # the worker's flag, followed by a descriptor that holds the Plan
# Words that say what to do with an engine, and seldom change which one it is.
_VERBS = ("build", "run", "evaluate", "--json")
_WORK = ("prompts.", "generation.", "evaluate.", "evaluate=", "name=", "tags.")
_TOPIC, _SLOTS = "head-starts", 64  # commands share slots, so that the folder does not grow


@dataclass
class _Guess:
    question: str
    plan: bytes
    env: dict[str, str]  # the Plan's own


@dataclass
class _Command:
    question: str
    guess: _Guess | None = None
    rank: subprocess.Popen[bytes] | None = None
    env: Mapping[str, str] | None = None  # that the rank was started with

    @property
    def slot(self) -> int:
        return int(self.question, 16) % _SLOTS

    def start_rank(self, guess: _Guess) -> None:
        command, own = python_module("pipeline.worker")
        self.env = guess.env | outer.without_launcher(os.environ) | own
        with open(os.memfd_create("plan"), "wb") as plan, open(os.memfd_create("log"), "wb") as log:  # noqa: PTH123
            plan.write(guess.plan)
            plan.seek(0)
            self.rank = subprocess.Popen(
                (*command, AHEAD, str(plan.fileno())),
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[plan.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the driver
            )

    def end_rank(self) -> None:
        if rank := self.rank:
            self.rank = None
            with rank:
                rank.kill()


_current: list[_Command] = []


@contextmanager
def guessing(argv: Sequence[str]) -> Iterator[None]:
    """Around a command. A rank that it has not put to work ends with it."""
    with ExitStack() as held:
        with suppress(OSError):  # then the rank starts in the usual way, and any fault is reported there
            words = [word for word in argv if word not in _VERBS and not word.startswith(_WORK)]
            asked = ascii([os.getcwd(), python_module("pipeline.worker"), words])  # noqa: PTH109
            _current.append(command := _Command(sha256(asked.encode()).hexdigest()))
            held.callback(_current.clear)
            held.callback(command.end_rank)
            if (guess := memo.recall(_TOPIC, command.slot, _Guess)) and guess.question == command.question:
                command.guess = guess
                if "build" not in argv and not outer.outer_launcher():
                    command.start_rank(guess)
        yield


def settle(plan: bytes | None, env: dict[str, str], *, rebuilding: bool) -> None:
    """Once the Plan is known. A wrong guess gives its memory back before any stage needs it."""
    for command in _current:
        guess = _Guess(command.question, plan, env) if plan else None
        if rebuilding or guess != command.guess:
            command.end_rank()
        if guess != command.guess:
            memo.remember(_TOPIC, command.slot, guess)
            command.guess = guess


def take(plan: bytes | None, env: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    """The rank that has this Plan and this whole environment, if one has. It waits for `outer.invite`."""
    for command in _current:
        rank, guess = command.rank, command.guess
        if rank and guess and (guess.plan, command.env) == (plan, env) and rank.poll() is None:
            command.rank = None
            return rank
        command.end_rank()
    return None
