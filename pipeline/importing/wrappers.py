"""Looks through the programs that start another program: interpreters, launchers, shells and container tools.

`wrapper_words` are the words of a command before its real program, such as `docker run -v a:b image mpirun -n 2`.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from pipeline.importing.shell import unknown

LAUNCHERS = ("mpirun", "mpiexec", "orterun", "srun")
CONTAINER_TOOLS = ("docker", "podman", "singularity", "apptainer", "enroot", "kubectl")
_SHELLS = ("bash", "sh", "zsh", "dash", "sbatch", "ssh")
_OTHER_WRAPPERS = """
    env sudo nohup time timeout exec command nice taskset numactl stdbuf setsid xargs uv conda nsys salloc
    trtllm-llmapi-launch
""".split()  # noqa: SIM905
_WRAPPERS = {*LAUNCHERS, *CONTAINER_TOOLS, *_SHELLS, *_OTHER_WRAPPERS}
# Commands that take a program's name as an argument, without starting the program.
_NON_WRAPPERS = {"which", "pkill", "pgrep", "killall", "grep", "echo", "ls", "rm", "cp", "cat", "chmod", "pip", "pip3"}
_SCRIPT_SUFFIXES = (".py", ".sh")

_CONTAINER_START_COMMANDS = {"run", "exec", "create", "start"}
_DOCKER_TOOLS = ("docker", "podman")
# The options of `docker run` that take no value.
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|quiet|publish-all|no-healthcheck|sig-proxy"
    r"|oom-kill-disable)"
)
# The value of one of these may look like a program, as in `-v ./start.sh:/start.sh`.
_DOCKER_VALUE_FLAGS = ("--hostname", "--network", "-v", "--volume", "-e", "--env")


@dataclass(frozen=True)
class InnerShell:
    """A shell that a command starts. With neither `text` nor `file`, the shell reads its standard input."""

    launchers: list[str]  # the words before the shell's script
    text: str | None = None  # the commands given on the command line, as after `bash -c`
    file: str | None = None  # the base name of the script that the shell runs
    arguments: list[str] = field(default_factory=list)  # the script's $1, $2 and so on


def base_name(word: str) -> str:
    """Returns the word without its folder, and with an ellipsis for each unknown part."""
    return unknown.with_ellipses(word).rpartition("/")[2]


def program_positions(words: Sequence[str]) -> Iterator[int]:
    """Yields each position at which the command's real program may be.

    Wrappers have too many flags for us to know which take a value, so nearly every word after a wrapper counts.
    """
    yield 0
    first = base_name(words[0])
    is_python_or_unknown = re.fullmatch(r"python[\d.]*|…", first)  # an unknown word may be any wrapper
    if first not in _WRAPPERS and not is_python_or_unknown:
        return
    for position in range(1, len(words)):
        previous = words[position - 1]
        if _starts_no_program(previous, words[position:]):
            return
        if previous in _DOCKER_VALUE_FLAGS and _has_docker(words[:position]):
            continue
        if previous != "--name":  # a container is often named after its program
            yield position
        if words[position].endswith(_SCRIPT_SUFFIXES):  # the rest are the script's own arguments
            return


def _has_docker(words: Sequence[str]) -> bool:
    """Returns whether `docker` or `podman` is among the words."""
    return any(word in _DOCKER_TOOLS for word in words)


def _starts_no_program(word: str, arguments: Sequence[str]) -> bool:
    """Returns whether `word`, followed by `arguments`, only names programs, as `which` and `docker pull` do."""
    name = base_name(word)
    if name in CONTAINER_TOOLS:
        return _CONTAINER_START_COMMANDS.isdisjoint(arguments) and not unknown.is_in(arguments[0])
    if name == "command":
        return arguments[0] in ("-v", "-V")
    return word in _NON_WRAPPERS


def values_of(words: Sequence[str], *flags: str) -> list[str]:
    """Returns every value that the words give one of these flags, after a space or an equals sign."""
    values = []
    for word, next_word in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        if flag in flags:
            values.append(value if equals else next_word)
    return values


def starts_an_image(wrapper_words: Sequence[str]) -> bool:
    """Returns whether the words hold a container tool's `run` or `create`, so that the next word may be an image.

    After another subcommand, such as `exec` or `build`, the next word is a running container or a folder.
    """
    has_container_tool = any(base_name(word) in CONTAINER_TOOLS for word in wrapper_words)
    return has_container_tool and ("run" in wrapper_words or "create" in wrapper_words)


def with_entrypoint(words: list[str]) -> list[str]:
    """Returns `docker run --entrypoint PROGRAM IMAGE ARGS` as `docker run PROGRAM ARGS`, and other words unchanged."""
    if "run" not in words or not _has_docker(words[: words.index("run")]):
        return words
    position = words.index("run") + 1
    kept = words[:position]
    entrypoint = None
    while position < len(words) and words[position].startswith("-"):
        is_one_word = "=" in words[position] or _DOCKER_SWITCH.fullmatch(words[position])
        end = position + (1 if is_one_word else 2)
        option = words[position:end]
        entrypoints = values_of(option, "--entrypoint")
        if entrypoints:
            entrypoint = entrypoints[0]
        else:
            kept += option
        position = end

    if entrypoint is None:
        return words
    if entrypoint:  # an empty entrypoint makes the first argument the program
        kept.append(entrypoint)
    return kept + words[position + 1 :]


def host_path(path: str, wrapper_words: Sequence[str]) -> str | None:
    """Returns where a file that the wrapped program opens as `path` is on this machine.

    Returns None if the program runs on another host, or in a container that does not mount the file.
    """
    names = {base_name(word) for word in wrapper_words}
    if "ssh" in names or "kubectl" in names:
        return None
    if names.isdisjoint(CONTAINER_TOOLS):
        return path

    working_folders = values_of(wrapper_words, "-w", "--workdir")
    if working_folders:
        path = posixpath.join(working_folders[-1], path)
    path = posixpath.normpath(path)

    source_by_target = {}
    for volume in values_of(wrapper_words, "-v", "--volume", "-B", "--bind"):
        mount = re.fullmatch(r"(?P<source>.+):(?P<target>/[^:]*)(:[\w,]+)?", volume)
        if mount:
            source_by_target[posixpath.normpath(mount["target"])] = mount["source"]
    for target in sorted(source_by_target, key=len, reverse=True):  # the innermost mount wins
        if path == target or path.startswith(f"{target}/"):
            return source_by_target[target] + path.removeprefix(target)
    return None


def inner_shell(words: Sequence[str], known_scripts: Collection[str]) -> InnerShell | None:
    """Returns the shell that the words start. `known_scripts` has the base names of the scripts whose text we have.

    Returns None if the words start no shell, or run a .sh or .py file that is not among `known_scripts`.
    """
    shell = None
    for position in program_positions(words):
        name = base_name(words[position])
        before = list(words[:position])
        after = list(words[position + 1 :])
        if name in known_scripts:
            return InnerShell(before, file=name, arguments=after)
        if name.endswith(_SCRIPT_SUFFIXES):
            return None
        # ssh runs a last word that holds spaces as commands, unless that word is a flag's value.
        if name == "ssh" and " " in words[-1] and not words[-2].startswith("-"):
            return InnerShell(list(words[:-1]), text=words[-1])
        if name in _SHELLS:
            shell = InnerShell([*before, words[position]])
        elif shell and after and _is_command_text_flag(words[position], shell.launchers[-1]):
            return InnerShell(before, text=after[0], arguments=after[2:])  # after[1] is $0
    return shell


def _is_command_text_flag(word: str, shell: str) -> bool:
    """Returns whether the word is the flag after which `shell` takes its commands, such as `-c` or `-lc`."""
    if base_name(shell) == "sbatch":
        return word == "--wrap"
    return bool(re.fullmatch(r"-[a-z]*c", word))


def environment(wrapper_words: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
    """Returns the wrapped program's environment: the shell's, `outer`, with the variables that the wrappers set.

    Docker, Podman and ssh pass on only the variables that their words name.
    """
    is_isolated = any(base_name(word) in (*_DOCKER_TOOLS, "ssh") for word in wrapper_words)
    passed = {} if is_isolated else dict(outer)
    for previous, word in pairwise(wrapper_words):
        assignment = re.fullmatch(r"(?s)(?:--env=)?([A-Z_][A-Z\d_]*)=(.*)", word)
        if assignment:
            passed[assignment[1]] = assignment[2]
        elif previous in ("-e", "--env", "-x") and word in outer:  # `docker -e NAME` or `mpirun -x NAME` passes it on
            passed[word] = outer[word]
    return passed
