"""Programs that start another: interpreters, launchers and containers."""

import posixpath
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
_DOCKERS = ("docker", "podman")
_DOCKER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|quiet|publish-all|no-healthcheck|sig-proxy"
    r"|oom-kill-disable)"
)
_DOCKER_VALUES = ("--hostname", "--network", "-v", "--volume", "-e", "--env")
_STARTS_A_CONTAINER = {"run", "exec", "create", "start"}
# These take a program's name without starting it.
_NAME_TAKERS = {"which", "pkill", "pgrep", "killall", "grep", "echo", "ls", "rm", "cp", "cat", "chmod", "pip", "pip3"}


@dataclass(frozen=True)
class InnerShell:
    """With neither text nor a file, it reads its standard input."""

    launchers: list[str]
    text: str | None = None
    file: str | None = None
    arguments: list[str] = field(default_factory=list)


def base_name(word: str) -> str:
    return unknown.blanked(word).rpartition("/")[2]


def program_positions(words: Sequence[str]) -> Iterator[int]:
    """Where the real program may be. Wrappers have too many flags to know which take a value, so all words count."""
    yield 0
    if (first := base_name(words[0])) in _WRAPPERS or re.fullmatch(r"python[\d.]*|…", first):
        for at in range(1, len(words)):
            if _starts_nothing(words, at - 1):
                return
            if words[at - 1] in _DOCKER_VALUES and any(word in _DOCKERS for word in words[:at]):
                continue
            if words[at - 1] != "--name":
                yield at
            if words[at].endswith((".py", ".sh")):
                return


def _starts_nothing(words: Sequence[str], at: int) -> bool:
    """Whether this word is a command such as `which` or `docker pull`, so that those after it are only names."""
    name, after = base_name(words[at]), words[at + 1 :]
    if name in CONTAINERS:
        return not _STARTS_A_CONTAINER.intersection(after) and not unknown.within(after[0])
    if name == "command":
        return after[0] in ("-v", "-V")
    return words[at] in _NAME_TAKERS


def values_of(words: Sequence[str], *flags: str) -> list[str]:
    """Every value that these flags are given, after a space or an equals sign."""
    values = []
    for word, following in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        if flag in flags:
            values.append(value if equals else following)
    return values


def starts_an_image(wrappers: Sequence[str]) -> bool:
    """Whether the next word may be an image, rather than the name of a running container or a folder."""
    return any(base_name(word) in CONTAINERS for word in wrappers) and bool({"run", "create"}.intersection(wrappers))


def with_entrypoint(words: list[str]) -> list[str]:
    """`docker run --entrypoint PROGRAM IMAGE ARGS` with the program in place of the image. Others are unchanged."""
    if "run" not in words or not any(word in _DOCKERS for word in words[: words.index("run")]):
        return words
    at = words.index("run") + 1
    kept, entrypoint = words[:at], None
    while at < len(words) and words[at].startswith("-"):
        length = 1 if "=" in words[at] or _DOCKER_SWITCHES.fullmatch(words[at]) else 2
        option = words[at : at + length]
        if given := values_of(option, "--entrypoint"):
            entrypoint = given[0]
        else:
            kept += option
        at += length
    if entrypoint is None:
        return words
    return [*kept, *filter(None, [entrypoint]), *words[at + 1 :]]


def host_path(path: str, wrappers: Sequence[str]) -> str | None:
    """The path on this machine of a file that a program behind `wrappers` opens, or None if there is none."""
    names = {base_name(word) for word in wrappers}
    if names & {"ssh", "kubectl"}:
        return None
    if not names.intersection(CONTAINERS):
        return path
    path = posixpath.normpath(posixpath.join(*values_of(wrappers, "-w", "--workdir")[-1:], path))
    mounts = {}
    for volume in values_of(wrappers, "-v", "--volume", "-B", "--bind"):
        if mount := re.fullmatch(r"(.+):(/[^:]*)(:[\w,]+)?", volume):
            mounts[posixpath.normpath(mount[2])] = mount[1]
    for target in sorted(mounts, key=len, reverse=True):
        if path == target or path.startswith(f"{target}/"):
            return mounts[target] + path.removeprefix(target)
    return None


def inner_shell(words: Sequence[str], files: Collection[str]) -> InnerShell | None:
    """The shell that these words start, if any. `files` are the scripts whose text is known."""
    reader = None
    for at in program_positions(words):
        name, before, after = base_name(words[at]), list(words[:at]), list(words[at + 1 :])
        if name in files:
            return InnerShell(before, file=name, arguments=after)
        if name.endswith((".py", ".sh")):
            return None
        if name == "ssh" and " " in words[-1] and not words[-2].startswith("-"):  # or it is a flag's value
            return InnerShell(list(words[:-1]), words[-1])
        if name in _SHELLS:
            reader = InnerShell(list(words[: at + 1]))
        elif reader and after and re.fullmatch(_TEXT_FLAGS.get(base_name(reader.launchers[-1]), "-[a-z]*c"), words[at]):
            return InnerShell(before, after[0], arguments=after[2:])
    return reader


def environment(wrappers: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
    """What a program gets, given the words before it. Docker and ssh pass on only what they are told to."""
    passed = {} if any(base_name(word) in (*_DOCKERS, "ssh") for word in wrappers) else dict(outer)
    for before, word in pairwise(wrappers):
        if setting := re.fullmatch(r"(?s)(?:--env=)?([A-Z_][A-Z\d_]*)=(.*)", word):
            passed[setting[1]] = setting[2]
        elif before in ("-e", "--env", "-x") and word in outer:
            passed[word] = outer[word]
    return passed
