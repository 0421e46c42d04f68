"""Words the notes on the flags and commands that a recipe leaves out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pipeline.importing.shell import unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.steps import ScriptStep
from pipeline.importing.wrappers import base_name

NO_COUNTERPART = "There is no counterpart."
# Commands that say nothing about the model, and so need no note.
_ROUTINE_COMMANDS = """
    : true set echo printf cd pushd popd pwd ls mkdir rm cp mv ln cat tee chmod touch sleep wait trap kill date grep
    head tail wc dirname basename realpath which git pip pip3 apt apt-get nvidia-smi
""".split()  # noqa: SIM905


def flag_notes(steps: Sequence[ScriptStep]) -> Iterator[str]:
    """Yields a note for each step and reason, listing the flags left out, and then any note on the environment."""
    for step in steps:
        flags_by_reason = defaultdict(list)
        for flag, reason in step.left_out:
            flags_by_reason[reason or NO_COUNTERPART].append(flag.removesuffix(":"))
        for reason, flags in flags_by_reason.items():
            yield f"{step}: {', '.join(dict.fromkeys(flags))}. {reason}"

    variables = sorted({name for step in steps for name in step.environment})
    if variables:
        yield f"The environment: {', '.join(variables)}. Set what you still need where you run `pipeline`."


def fallback_notes(steps: Sequence[ScriptStep], started_steps: Sequence[ScriptStep]) -> Iterator[str]:
    """Yields a note for each step that is not among `started_steps`, because it runs only if another step fails."""
    # Compared by place and words, since `test && a || b` reaches one command by two routes.
    started = [(step.place, step.command.words) for step in started_steps]
    for step in steps:
        if (step.place, step.command.words) not in started:
            first_try = next(other for other in steps if step.command.is_fallback_for(other.command))
            yield f"{step} runs only if {first_try} fails, so the recipe ignores it."


def other_command_notes(commands: Sequence[Command]) -> Iterator[str]:
    """Yields notes on commands that start no known program, except routine ones such as `cd` and `echo`.

    The notes quote no argument, since one may be a secret.
    """
    first_places: dict[str, str] = {}
    for command in commands:
        program = command.words[0]
        if program.startswith("--"):
            flag = unknown.with_ellipses(program).partition("=")[0]
            yield (
                f"{flag} ({command.place}) and what follows belong to no command. "
                "The line before lacks its backslash, or is a comment."
            )
        elif "…" in base_name(program):
            yield f"The command on {command.place} cannot be known: {unknown.reason(program)}."
        elif program not in _ROUTINE_COMMANDS:
            first_places.setdefault(_command_name(command.words), command.place)
    if first_places:
        listed = ", ".join(f"{name} ({place})" for name, place in first_places.items())
        yield f"Other commands, not read: {listed}."


def _command_name(words: Sequence[str]) -> str:
    """Returns the name of the program, with that of the script that it runs, if any: `python train.py`."""
    name = base_name(words[0])
    if len(words) > 1 and (words[0] in ("source", ".") or words[1].endswith((".py", ".sh"))):
        return f"{name} {base_name(words[1])}"
    return name
