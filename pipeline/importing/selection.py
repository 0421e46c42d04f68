"""Which of a script's commands the recipe is for."""

import posixpath
from collections.abc import Iterator, Sequence

from pipeline.errors import Refused
from pipeline.importing import programs
from pipeline.importing.shell.command import Command
from pipeline.importing.steps import Step

MAX_CONDITIONAL_COMMANDS = 64


def possible_runs(commands: Sequence[Command]) -> list[list[Command]]:
    """The commands that one run of the script starts when none fails: several lists, if a condition decides."""
    conditional = [command for command in commands if command.route or command.exits]
    if len(conditional) > MAX_CONDITIONAL_COMMANDS:
        raise Refused(
            f"Over {MAX_CONDITIONAL_COMMANDS} of the script's commands depend on a condition. "
            "Give only the commands to import."
        )
    fallbacks = {command for command in conditional if any(map(command.is_fallback_for, commands))}
    commands = [command for command in commands if command not in fallbacks]
    rivals: dict[Command, set[Command]] = {command: set() for command in commands}
    for command in set(conditional) - fallbacks:
        for other in filter(command.excludes, commands):
            rivals[command].add(other)
            rivals[other].add(command)

    runs: list[list[Command]] = []
    for first in commands:
        if any(first in run for run in runs):
            continue
        started = {first}
        for command in commands:
            if not rivals[command] & started:
                started.add(command)
        runs.append([command for command in commands if command in started])
    return runs


def connect(steps: Sequence[Step]) -> None:
    """Sets each step's `source`."""
    for number, step in enumerate(steps):
        _find_source(step, steps[:number])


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
    elif serves and folder and any(_folder(run, programs.READS) == folder for run in earlier):
        step.facts[programs.READS] = step.facts.pop("model.source")  # an engine that was built elsewhere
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


def last_engine(steps: Sequence[Step]) -> list[Step]:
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


def superseded(steps: Sequence[Step]) -> dict[Step, Step]:
    """For each use of one engine that the recipe is not for, the use that it is for.

    A recipe holds one prompt and one way of sampling. A run beside a server is taken for a test.
    """
    uses = [step for step in steps if step.program.stage == "run"]
    servers = [step for step in uses if step.program.serves]
    runs = [step for step in uses if step.program is programs.RUN]
    if not uses:
        return {}
    chosen = (servers or runs or uses)[-1]
    if chosen.program in programs.TRITON:  # several commands set up one server
        return {step: chosen for step in uses if step.program not in programs.TRITON}
    return {step: chosen for step in uses if step is not chosen}


def optional_winners(steps: Sequence[Step]) -> Iterator[str]:
    """Says so where the last command replaces an earlier one, but only a run would tell whether it starts."""
    *earlier, last = steps
    commands = [step.command for step in steps]
    conditions = [branch for branch in last.command.route if not set(branch.succeeded).intersection(commands)]
    for step in reversed(earlier):
        if step.program is last.program and any(branch not in step.command.route for branch in conditions):
            yield f"{last} runs only under a condition. The recipe takes it that it does, after {step}."
            return
