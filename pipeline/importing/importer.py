"""Scripts in; a recipe out, with an account of all that is not in it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import Refused
from pipeline.importing import programs, wrappers
from pipeline.importing.mismatches import mismatches
from pipeline.importing.recipe import model_preset, recipe_text, settings_of
from pipeline.importing.shell import unknown
from pipeline.importing.shell.walk import Command, Shell
from pipeline.importing.steps import Step, read_step
from pipeline.redaction import masked

_CHORES = (
    ": true set echo printf cd pushd popd pwd ls mkdir rm cp mv ln cat tee chmod touch sleep wait trap kill date grep "
    "head tail wc dirname basename realpath which git pip pip3 apt apt-get nvidia-smi"
)
_PATHS = ("model.source", "model.tokenizer", "model.adapter", "prompts.file", "engine")


@dataclass(frozen=True)
class Script:
    text: str
    name: str = ""  # needed only to tell several apart


@dataclass(frozen=True)
class Imported:
    recipe: str
    mismatches: list[str]
    unknown: list[str]  # what only running the script would tell
    left_out: list[str]


def import_scripts(scripts: Sequence[Script]) -> Imported:
    shell = Shell()
    for script in scripts:
        shell.read(script.text, script.name)
    read = [(command, read_step(command)) for command in shell.commands]
    steps = [step for _, step in read if step]
    unread = list(_unread([command for command, step in read if not step], shell))
    if not steps:
        names = ", ".join(program.names[-1 if program is programs.TRTLLM_SERVE else 0] for program in programs.PROGRAMS)
        raise Refused(masked(" ".join([f"There is no command to import. Give one of {names}.", *unread])))

    for number, step in enumerate(steps):
        _find_source(step, steps[:number])
    kept = _last_engine(steps)
    values = settings_of(kept)
    found = [(step, mismatch) for step in steps for mismatch in mismatches(step)]
    for mend in (mismatch.mend for step, mismatch in found if step in kept):
        values = {key: value for key, value in (values | dict(mend)).items() if mend.get(key, "") is not None}

    doubts = [note for step in steps for note in step.unknown]
    doubts += [mismatch.text for _, mismatch in found if not mismatch.certain]
    doubts += _missing(values, shell.commands)
    others = [f"{step} is for another engine. Import it by itself." for step in steps if step not in kept]
    if any(re.search("(?m)^#SBATCH", script.text) for script in scripts):
        others.append("The #SBATCH lines. With launch=slurm the job is written for you; launch.sbatch adds options.")
    sections = (
        [mismatch.text for _, mismatch in found if mismatch.certain],
        doubts,
        [*_left_out(kept), *others, *unread],
    )
    return Imported(recipe_text(values), *([masked(note) for note in dict.fromkeys(notes)] for notes in sections))


def _folder(step: Step, key: str) -> str | None:
    return posixpath.normpath(step.facts[key].text) if key in step.facts else None


def _find_source(step: Step, earlier: Sequence[Step]) -> None:
    """The step that wrote the folder that it reads, or else the latest that could have: folders get copied."""
    serves = step.program is programs.TRTLLM_SERVE
    if step.program.stage == "convert" or ("model.source" in step.facts and not serves):
        return
    if step.program.stage == "build" and step.program is not programs.TRTLLM_BUILD:
        return
    makers = [each for each in earlier if each.program.stage == ("build" if step.program.stage == "run" else "convert")]
    folder = _folder(step, "model.source" if serves else programs.READS)
    if writers := [maker for maker in makers if folder and _folder(maker, programs.WRITES) == folder]:
        step.source = writers[-1]
    elif step.program is programs.LAUNCH_TRITON and (filled := _filled_engines(earlier)):
        step.source = filled[-1]
    elif makers and not serves and step.program is not programs.VLLM:
        step.source = makers[-1]
        if folder and _folder(step.source, programs.WRITES):
            reads, writes = step.facts[programs.READS], step.source.facts[programs.WRITES]
            step.unknown.append(f"{reads} is not {writes}, but is taken for the same folder or a copy.")


def _filled_engines(steps: Sequence[Step]) -> list[Step]:
    """Those that Triton's model repository was pointed at."""
    fillers = [step for step in steps if step.program is programs.FILL_TEMPLATE and programs.READS in step.facts]
    return [step.source for step in fillers if step.source]


def _last_engine(steps: Sequence[Step]) -> list[Step]:
    """The steps that make and use the engine of the last command."""
    last = steps[-1]
    engine = last.source if last.program.stage == "run" else last
    if engine:
        return [
            step for step in steps if step in engine.lineage or (step.source is engine and step.program.stage == "run")
        ]
    if "model.source" in last.facts:
        return [last]
    # The engine was built elsewhere.
    folder = _folder(last, programs.READS)
    users = [step for step in steps if step.program.stage == "run" and "model.source" not in step.facts]
    return [step for step in users if not folder or _folder(step, programs.READS) in (None, folder)]


def _missing(values: dict[str, Any], commands: Sequence[Command]) -> Iterator[str]:
    if not values.keys() & {"model.source", "engine"}:
        if preset := model_preset(values):
            yield f"No command names the model's folder. The recipe has model={preset}, which is of that version."
        else:
            yield "No command names the model. Add model.source to the recipe, or it runs the default model."
    moves = [command.place for command in commands if command.words[0] in ("cd", "pushd")]
    if moves and (paths := [key for key in _PATHS if values.get(key) and not values[key].startswith(("/", "~"))]):
        yield f"The script changes folder ({moves[0]}), and paths are kept as typed. Check {', '.join(paths)}."


def _left_out(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        by_reason = defaultdict(list)
        for flag, why in step.left_out:
            by_reason[why or "There is no counterpart."].append(flag.removesuffix(":"))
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
        elif "…" in wrappers.name_of(first):
            yield f"The command on {command.place} cannot be known: {unknown.why(first)}."
        elif first not in _CHORES.split():
            scripts = [word for word in rest[:1] if first in ("source", ".") or word.endswith((".py", ".sh"))]
            others.setdefault(" ".join(wrappers.name_of(word) for word in (first, *scripts)), command.place)
    if others:
        yield f"Other commands, not read: {', '.join(f'{name} ({place})' for name, place in others.items())}."
    if idle := [name for name in shell.functions if name not in shell.called]:
        yield f"Functions that nothing calls by name: {', '.join(idle)}. To read one, add a line that calls it."
