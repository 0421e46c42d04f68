"""Programs that start another: interpreters, launchers and containers."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from pipeline.importing.shell import unknown

LAUNCHERS = ("mpirun", "mpiexec", "orterun", "srun")
CONTAINERS = ("docker", "podman", "singularity", "apptainer", "enroot", "kubectl")
_SHELLS = ("bash", "sh", "zsh", "dash", "sbatch", "ssh")
_TEXT_FLAGS = {"sbatch": "--wrap"}  # what comes before the commands, where that is not -c
_OTHERS = "env sudo nohup time timeout exec command nice taskset numactl stdbuf setsid xargs uv conda nsys salloc"
_WRAPPERS = {*LAUNCHERS, *CONTAINERS, *_SHELLS, *_OTHERS.split(), "trtllm-llmapi-launch"}


@dataclass(frozen=True)
class InnerShell:
    """With neither text nor a file, it reads its standard input."""

    launchers: list[str]
    text: str | None = None
    file: str | None = None
    arguments: list[str] = field(default_factory=list)


def name_of(word: str) -> str:
    return unknown.blanked(word).rpartition("/")[2]


def candidates(words: Sequence[str]) -> Iterator[int]:
    """Where the real program may be. Wrappers have too many flags to know which take a value, so all words count."""
    yield 0
    if (first := name_of(words[0])) in _WRAPPERS or re.fullmatch(r"python[\d.]*|…", first):
        for at in range(1, len(words)):
            if words[at - 1] != "--name":
                yield at
            if words[at].endswith((".py", ".sh")):
                return


def inner_shell(words: Sequence[str], files: Collection[str]) -> InnerShell | None:
    """The shell that these words start, if any. `files` are the scripts whose text is known."""
    reader = None
    for at in candidates(words):
        name, before, after = name_of(words[at]), list(words[:at]), list(words[at + 1 :])
        if name in files:
            return InnerShell(before, file=name, arguments=after)
        if name.endswith((".py", ".sh")):
            return None
        if name == "ssh" and " " in words[-1] and not words[-2].startswith("-"):  # or it is a flag's value
            return InnerShell(list(words[:-1]), words[-1])
        if name in _SHELLS:
            reader = InnerShell(list(words[: at + 1]))
        elif reader and after and re.fullmatch(_TEXT_FLAGS.get(name_of(reader.launchers[-1]), "-[a-z]*c"), words[at]):
            return InnerShell(before, after[0], arguments=after[2:])
    return reader


def environment(wrappers: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
    """What a program gets, given the words before it. Docker and ssh pass on only what they are told to."""
    passed = {} if any(name_of(word) in ("docker", "podman", "ssh") for word in wrappers) else dict(outer)
    for before, word in pairwise(wrappers):
        if setting := re.fullmatch(r"(?s)(?:--env=)?([A-Z_][A-Z\d_]*)=(.*)", word):
            passed[setting[1]] = setting[2]
        elif before in ("-e", "--env", "-x") and word in outer:
            passed[word] = outer[word]
    return passed
