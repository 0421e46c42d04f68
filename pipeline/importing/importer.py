"""Scripts in; a recipe out, with an account of all that is not in it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import Refused
from pipeline.importing import manifests, programs, selection, wrappers
from pipeline.importing.mismatches import mismatches
from pipeline.importing.recipe import model_preset, recipe_text, settings_of
from pipeline.importing.shell import unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.shell.interpreter import Shell
from pipeline.importing.step_reader import read_step
from pipeline.importing.steps import Step
from pipeline.redaction import mask_secrets
from pipeline.text import shorten

_CHORES = (
    ": true set echo printf cd pushd popd pwd ls mkdir rm cp mv ln cat tee chmod touch sleep wait trap kill date grep "
    "head tail wc dirname basename realpath which git pip pip3 apt apt-get nvidia-smi"
)
NO_COUNTERPART = "There is no counterpart."
_PATHS = ("model.source", "model.tokenizer", "model.adapter", "prompts.file", "engine")


@dataclass(frozen=True)
class InputScript:
    text: str
    name: str = ""  # needed only to tell several apart
    path: Path | None = None


@dataclass(frozen=True)
class Imported:
    recipe: str
    mismatches: list[str]
    unknown: list[str]  # what only running the script would tell
    differences: list[str]  # between what the script did and what the recipe does
    left_out: list[str]


@dataclass(frozen=True)
class _Run:
    """What one possible run of the script amounts to."""

    steps: list[Step]
    values: dict[str, Any]
    mismatches: list[str]
    unknown: list[str]
    differences: list[str]
    left_out: list[str]


def import_scripts(scripts: Sequence[InputScript]) -> Imported:
    shell = Shell()
    unread = [note for script in scripts for note in _read(script, shell)]
    steps = {command: step for command in shell.commands if (step := read_step(command))}
    unread += _unread([command for command in shell.commands if command not in steps], shell)
    if not steps:
        names = ", ".join(program.names[-1 if program is programs.TRTLLM_SERVE else 0] for program in programs.PROGRAMS)
        raise Refused(mask_secrets(" ".join([f"There is no command to import. Give one of {names}.", *unread])))

    runs = [_follow(commands) for commands in selection.possible_runs(list(steps))]
    values, doubts = _agreed(runs)
    doubts += [note for run in runs for note in run.unknown]
    doubts += _missing(values, shell.commands)
    sections = (
        [note for run in runs for note in run.mismatches],
        doubts,
        [note for run in runs for note in run.differences],
        [*(note for run in runs for note in run.left_out), *_fallbacks(list(steps.values()), runs), *unread],
    )
    return Imported(recipe_text(values), *([mask_secrets(note) for note in dict.fromkeys(notes)] for notes in sections))


def _read(script: InputScript, shell: Shell) -> list[str]:
    """Adds the script's commands to the shell's. Returns notes on what else the script holds."""
    beside = [script.path.parent] if script.path else []
    if not manifests.is_yaml(script.text, script.path):
        shell.read(script.text, script.name, [Path(), *beside])
        if re.search("(?m)^#SBATCH", script.text):
            return ["The #SBATCH lines. With launch=slurm the job is written for you; launch.sbatch adds options."]
        return []
    roots = beside or [Path()]
    try:
        containers = manifests.containers(script.text, shell, roots)
    except ValueError as error:
        raise Refused(mask_secrets(f"{script.path or 'The input'} {error}.")) from None
    notes = []
    for container in containers:
        start = len(shell.commands)
        shell.read(container.command, script.name, roots, container.line)
        problems = container.left_out
        if not any(map(read_step, shell.commands[start:])):
            del shell.commands[start:]
            image = unknown.blanked(container.image)
            problems = [f"Neither its image, {image}, nor its command is a program that can be imported."]
        notes += [f"The container at {shell.place(container.line)}. {problem}" for problem in problems]
    return notes


def _follow(commands: Sequence[Command]) -> _Run:
    steps = [step for command in commands if (step := read_step(command))]  # afresh, since each run changes its own
    selection.connect(steps)
    kept = selection.last_engine(steps)
    values = settings_of(kept)
    passed_over = selection.superseded(kept)
    found = [(step, mismatch) for step in steps for mismatch in mismatches(step)]
    for mend in (mismatch.mend for step, mismatch in found if step in kept and step not in passed_over):
        values = {key: value for key, value in (values | dict(mend)).items() if mend.get(key, "") is not None}

    doubts = [note for step in steps for note in step.unknown]
    doubts += [mismatch.text for _, mismatch in found if not mismatch.certain]
    doubts += selection.optional_winners(steps)
    others = [f"{step} is for another engine. Import it by itself." for step in steps if step not in kept]
    return _Run(
        steps,
        values,
        [mismatch.text for _, mismatch in found if mismatch.certain],
        doubts,
        [note for step in kept for note in step.differences],
        [*_left_out(kept), *others],
    )


def _agreed(runs: Sequence[_Run]) -> tuple[dict[str, Any], list[str]]:
    """The settings, with None for each on which the possible runs differ, and a note that names those."""
    values: dict[str, Any] = {}
    differing = []
    for key in dict.fromkeys(key for run in runs for key in run.values):
        options = [run.values.get(key, "not given") for run in runs]
        if all(option == options[0] for option in options):
            values[key] = options[0]
            continue
        values[key] = None
        shown = ["not known" if option is None else shorten(str(option), 60) for option in options]
        differing.append(f"{key} ({' or '.join(shown)})")
    if not differing:
        return values, []
    shared = set.intersection(*({step.command for step in run.steps} for run in runs))
    names = [" with ".join(str(step) for step in run.steps if step.command not in shared) for run in runs]
    note = (
        f"Only running the script would decide between {' and '.join(names)}. They differ in {', '.join(differing)}. "
        "The recipe has what they agree on: set the rest, or import one of them by itself."
    )
    return values, [note]


def _fallbacks(steps: Sequence[Step], runs: Sequence[_Run]) -> Iterator[str]:
    followed = [step for run in runs for step in run.steps]
    # A chain such as `test && a || b` reaches one command by two routes.
    started = [(step.place, step.command.words) for step in followed]
    for step in steps:
        if (step.place, step.command.words) not in started:
            first = next(other for other in steps if step.command.is_fallback_for(other.command))
            yield f"{step} runs only if {first} fails, so the recipe is not for it."


def _missing(values: dict[str, Any], commands: Sequence[Command]) -> Iterator[str]:
    if not values.keys() & {"model.source", "engine"}:
        if preset := model_preset(values):
            yield f"No command names the model's folder. The recipe has model={preset}, which is of that version."
        else:
            yield "No command names the model. Give it as model.source."
    moves = [command.place for command in commands if command.words[0] in ("cd", "pushd")]
    if moves and (paths := [key for key in _PATHS if values.get(key) and not values[key].startswith(("/", "~"))]):
        yield f"The script changes folder ({moves[0]}), and paths are kept as typed. Check {', '.join(paths)}."


def _left_out(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        by_reason = defaultdict(list)
        for flag, why in step.left_out:
            by_reason[why or NO_COUNTERPART].append(flag.removesuffix(":"))
        yield from (f"{step}: {', '.join(dict.fromkeys(flags))}. {why}" for why, flags in by_reason.items())
    if names := sorted({name for step in steps for name in step.environment}):
        yield f"The environment: {', '.join(names)}. Set what you still need where you run `pipeline`."


def _unread(commands: Sequence[Command], shell: Shell) -> Iterator[str]:
    """Only names are shown, since an argument may be a secret."""
    others: dict[str, str] = {}
    for command in commands:
        first, *rest = command.words
        if first.startswith("--"):
            yield (
                f"{unknown.blanked(first).partition('=')[0]} ({command.place}) and what follows belong to no command. "
                "The line before lacks its backslash, or is a comment."
            )
        elif "…" in wrappers.base_name(first):
            yield f"The command on {command.place} cannot be known: {unknown.why(first)}."
        elif first not in _CHORES.split():
            scripts = [word for word in rest[:1] if first in ("source", ".") or word.endswith((".py", ".sh"))]
            others.setdefault(" ".join(wrappers.base_name(word) for word in (first, *scripts)), command.place)
    if others:
        yield f"Other commands, not read: {', '.join(f'{name} ({place})' for name, place in others.items())}."
    if idle := [name for name in shell.functions if name not in shell.called]:
        yield f"Functions that nothing calls by name: {', '.join(idle)}. To read one, add a line that calls it."
