"""Links a script's steps by the folders that they write and read, and picks the steps that the recipe is for."""

import posixpath
from collections.abc import Sequence

from pipeline.errors import Problem, Refused
from pipeline.importing import programs
from pipeline.importing.shell.command import Command
from pipeline.importing.steps import ScriptStep

MAX_CONDITIONAL_COMMANDS = 64


def possible_runs(commands: Sequence[Command]) -> list[list[Command]]:
    """Returns, for each way that the script may go, the commands that it starts if none fails.

    Every command but a fallback is in some run, though not every combination is. Raises Refused if more than
    MAX_CONDITIONAL_COMMANDS depend on a condition.
    """
    conditional = [command for command in commands if command.branches or command.earlier_exits]
    if len(conditional) > MAX_CONDITIONAL_COMMANDS:
        cause = f"More than {MAX_CONDITIONAL_COMMANDS} of the script's commands depend on a condition"
        raise Refused(Problem(cause, advice="Give only the commands to import", limit=MAX_CONDITIONAL_COMMANDS))

    fallbacks = {command for command in conditional if any(command.is_fallback_for(other) for other in commands)}
    commands = [command for command in commands if command not in fallbacks]
    excluded_by: dict[Command, set[Command]] = {command: set() for command in commands}
    for command in set(conditional) - fallbacks:
        for other in filter(command.excludes, commands):
            excluded_by[command].add(other)
            excluded_by[other].add(command)

    # Each command that no run has yet starts a new run, which then takes every command that is compatible.
    runs: list[list[Command]] = []
    for first in commands:
        if any(first in run for run in runs):
            continue
        started = {first}
        for command in commands:
            if excluded_by[command].isdisjoint(started):
                started.add(command)
        runs.append([command for command in commands if command in started])
    return runs


def link_steps(steps: Sequence[ScriptStep]) -> None:
    """Sets the `producer` of each step that reads an earlier step's checkpoint or engine."""
    for index, step in enumerate(steps):
        if step.program is programs.TRTLLM_SERVE:
            _link_trtllm_serve(step, steps[:index])
        elif _reads_checkpoint_or_engine(step):
            step.producer = _find_producer(step, steps[:index])


def _reads_checkpoint_or_engine(step: ScriptStep) -> bool:
    """Returns whether the step's input is the output of a conversion or a build, rather than a published model."""
    if "model.source" in step.given:
        return False
    return step.program.stage == "run" or step.program is programs.TRTLLM_BUILD


def _link_trtllm_serve(step: ScriptStep, earlier: Sequence[ScriptStep]) -> None:
    """Decides whether trtllm-serve's operand is an engine or a published model.

    Sets `producer` if an earlier build wrote that folder. If an earlier step only read it, moves the operand from
    model.source to INPUT_DIR.
    """
    folder = _folder(step, "model.source")
    if not folder:
        return
    step.producer = _last_writer(folder, [each for each in earlier if each.program.stage == "build"])
    if not step.producer and any(_folder(each, programs.INPUT_DIR) == folder for each in earlier):
        step.given[programs.INPUT_DIR] = step.given.pop("model.source")  # an engine that was built elsewhere


def _find_producer(step: ScriptStep, earlier: Sequence[ScriptStep]) -> ScriptStep | None:
    """Returns the step that wrote this step's input folder, or None if no earlier step is of the right stage.

    Folders get copied, so with no match the latest step of that stage counts. If their folders differ, adds a note.
    """
    producing_stage = "build" if step.program.stage == "run" else "convert"
    candidates = [each for each in earlier if each.program.stage == producing_stage]
    folder = _folder(step, programs.INPUT_DIR)
    writer = _last_writer(folder, candidates)
    if writer:
        return writer

    if step.program is programs.LAUNCH_TRITON:  # it serves the engine that fill_template.py put in its repository
        for each in reversed(earlier):
            if each.program is programs.FILL_TEMPLATE and programs.INPUT_DIR in each.given and each.producer:
                return each.producer

    if not candidates:
        return None
    producer = candidates[-1]
    if folder and _folder(producer, programs.OUTPUT_DIR):
        step.unknown.append(
            f"{step.given[programs.INPUT_DIR]} differs from {producer.given[programs.OUTPUT_DIR]}. "
            "The recipe assumes that they are the same folder, or a copy."
        )
    return producer


def _last_writer(folder: str | None, steps: Sequence[ScriptStep]) -> ScriptStep | None:
    """Returns the last of the steps whose output folder is `folder`, or None."""
    for step in reversed(steps):
        if folder and _folder(step, programs.OUTPUT_DIR) == folder:
            return step
    return None


def _folder(step: ScriptStep, key: str) -> str | None:
    """Returns the normalized path that the step gives for `key`, or None if the step has no such flag."""
    if key not in step.given:
        return None
    return posixpath.normpath(step.given[key].text)


def steps_of_last_engine(steps: Sequence[ScriptStep]) -> list[ScriptStep]:
    """Returns the steps that make and use the engine of the last step."""
    last = steps[-1]
    builder = last.producer if last.program.stage == "run" else last
    if builder:
        users = [step for step in steps if step.producer is builder and step.program.stage == "run"]
        return [step for step in steps if step in builder.chain or step in users]
    if "model.source" in last.given:
        return [last]

    # The engine was built elsewhere.
    users = [step for step in steps if step.program.stage == "run" and "model.source" not in step.given]
    folder = _folder(last, programs.INPUT_DIR)
    if not folder:
        return users
    return [step for step in users if _folder(step, programs.INPUT_DIR) in (None, folder)]


def superseded_steps(steps: Sequence[ScriptStep]) -> dict[ScriptStep, ScriptStep]:
    """Returns a map from each run or server that the recipe is not for, to the one that the recipe is for.

    A recipe holds one prompt and one way of sampling, so it is for the last server, or else the last run.py, or else
    the last use. A run beside a server is assumed to be a smoke test.
    """
    uses = [step for step in steps if step.program.stage == "run"]
    if not uses:
        return {}
    servers = [step for step in uses if step.program.is_server]
    runs = [step for step in uses if step.program is programs.RUN]
    chosen = (servers or runs or uses)[-1]
    if chosen.program in programs.TRITON_PROGRAMS:  # several commands set up one Triton server
        return {step: chosen for step in uses if step.program not in programs.TRITON_PROGRAMS}
    return {step: chosen for step in uses if step is not chosen}


def conditional_last_step_notes(steps: Sequence[ScriptStep]) -> list[str]:
    """Returns one note if the last step replaces an earlier one but runs only under a condition, or else []."""
    *earlier, last = steps
    commands = {step.command for step in steps}
    # A branch that only needs an imported command to succeed is always taken.
    conditions = [branch for branch in last.command.branches if commands.isdisjoint(branch.succeeded)]
    for step in reversed(earlier):
        if step.program is last.program and any(branch not in step.command.branches for branch in conditions):
            return [f"{last} runs only under a condition. The recipe assumes that it runs, and replaces {step}."]
    return []
