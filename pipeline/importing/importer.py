"""Imports scripts: returns a recipe, with notes on everything in the scripts that the recipe does not reproduce."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import Problem, Refused
from pipeline.importing import left_out, manifests, programs, selection
from pipeline.importing.mismatches import Mismatch, find_mismatches
from pipeline.importing.recipe import find_model_preset, format_recipe, has_model
from pipeline.importing.settings import merge_settings
from pipeline.importing.shell import unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.shell.interpreter import Shell
from pipeline.importing.step_reader import read_step
from pipeline.importing.steps import ScriptStep, SettingValues
from pipeline.redaction import mask_secrets
from pipeline.text import shorten

_PATH_KEYS = ("model.source", "model.tokenizer", "model.adapter", "prompts.file", "engine")


@dataclass(frozen=True)
class InputScript:
    """A shell script, a Compose file or a Kubernetes manifest."""

    text: str
    name: str = ""  # the name that notes give the script, needed only to tell several scripts apart
    path: Path | None = None


@dataclass(frozen=True)
class ImportResult:
    """A recipe's YAML, and the notes on the recipe by kind."""

    recipe: str
    mismatches: list[str]  # where the commands disagree
    unknown: list[str]  # what only running the script would tell
    differences: list[str]  # where the recipe behaves differently from the script
    left_out: list[str]  # what the script has and the recipe lacks


@dataclass(frozen=True)
class _ScriptRun:
    """The steps of one possible run of the script, with the settings and the notes that they give."""

    steps: list[ScriptStep]
    settings: SettingValues
    mismatches: list[str]
    unknown: list[str]
    differences: list[str]
    left_out: list[str]


def import_scripts(scripts: Sequence[InputScript]) -> ImportResult:
    """Returns the recipe for the scripts, which are read in order, with the notes on that recipe.

    Raises Refused if a script is invalid or too complex, or if no script has a command to import.
    """
    shell = Shell()
    unread_notes = []
    for script in scripts:
        if manifests.is_yaml(script.text, script.path):
            unread_notes += _read_manifest(script, shell)
        else:
            unread_notes += _read_shell_script(script, shell)

    steps = _read_steps(shell.commands)
    commands = [step.command for step in steps]
    unread_notes += _unread_notes(shell, set(commands))
    if not steps:
        raise Refused(_nothing_to_import(unread_notes))

    runs = [_import_run(run_commands) for run_commands in selection.possible_runs(commands)]
    settings, unknown_notes = _common_settings(runs)
    for run in runs:
        unknown_notes += run.unknown
    unknown_notes += _model_and_path_notes(settings, shell.commands)

    left_out_notes = [note for run in runs for note in run.left_out]
    left_out_notes += left_out.fallback_notes(steps, [step for run in runs for step in run.steps])
    left_out_notes += unread_notes
    return ImportResult(
        recipe=format_recipe(settings),
        mismatches=_printable(note for run in runs for note in run.mismatches),
        unknown=_printable(unknown_notes),
        differences=_printable(note for run in runs for note in run.differences),
        left_out=_printable(left_out_notes),
    )


def _read_shell_script(script: InputScript, shell: Shell) -> list[str]:
    """Adds a script's commands to the shell's. Returns a note if the script has #SBATCH lines, or else []."""
    roots = [Path()]
    if script.path:
        roots.append(script.path.parent)
    shell.read(script.text, script.name, roots)
    if re.search("(?m)^#SBATCH", script.text):
        return ["The #SBATCH lines. With launch=slurm the job is written for you; launch.sbatch adds options."]
    return []


def _read_manifest(script: InputScript, shell: Shell) -> list[str]:
    """Adds the commands of a manifest's containers to the shell's, and returns notes on what is left out.

    A container that starts no known program adds only a note. Raises Refused if the manifest is invalid.
    """
    roots = [script.path.parent if script.path else Path()]
    try:
        containers = manifests.read_containers(script.text, shell, roots)
    except ValueError as error:
        raise Refused(mask_secrets(f"{script.path or 'The input'} {error}.")) from None

    notes = []
    for container in containers:
        start = len(shell.commands)
        shell.read(container.command, script.name, roots, container.line)
        reasons = container.left_out
        if not _read_steps(shell.commands[start:]):
            del shell.commands[start:]
            image = unknown.with_ellipses(container.image)
            reasons = [f"Neither its image, {image}, nor its command is a program that can be imported."]
        notes += [f"The container at {shell.place(container.line)}. {reason}" for reason in reasons]
    return notes


def _read_steps(commands: Sequence[Command]) -> list[ScriptStep]:
    """Returns a new step for each command that can be imported."""
    steps = [read_step(command) for command in commands]
    return [step for step in steps if step]


def _unread_notes(shell: Shell, imported: set[Command]) -> Iterator[str]:
    """Yields notes on the shell's commands that are not imported, and on the functions that never ran."""
    yield from left_out.other_command_notes([command for command in shell.commands if command not in imported])
    uncalled = [name for name in shell.functions if name not in shell.called]
    if uncalled:
        yield f"Functions that nothing calls by name: {', '.join(uncalled)}. To import one, add a line that calls it."


def _nothing_to_import(unread_notes: Sequence[str]) -> Problem:
    """Returns the problem for scripts that start no known program, with the notes on what they hold instead."""
    names = ", ".join(program.usual_name for program in programs.PROGRAMS)
    advice = " ".join([f"Give one of {names}.", *unread_notes])
    return Problem("There is no command to import", advice=mask_secrets(advice))


def _import_run(commands: Sequence[Command]) -> _ScriptRun:
    """Returns the steps, settings and notes of one run of the script.

    The settings are for the run's last engine, with its mismatches fixed. Other engines are only checked.
    """
    steps = _read_steps(commands)  # read again, since each run adds its own links and notes to its steps
    selection.link_steps(steps)
    engine_steps = selection.steps_of_last_engine(steps)
    settings = merge_settings(engine_steps)

    superseded = selection.superseded_steps(engine_steps)
    mismatches = []
    for step in steps:
        for mismatch in find_mismatches(step):
            mismatches.append(mismatch)
            if step in engine_steps and step not in superseded:
                _apply_fix(mismatch, settings)

    unknown_notes = [note for step in steps for note in step.unknown]
    unknown_notes += [mismatch.note for mismatch in mismatches if not mismatch.is_certain]
    unknown_notes += selection.conditional_last_step_notes(steps)
    other_engine_notes = [
        f"{step} is for another engine. Import it by itself." for step in steps if step not in engine_steps
    ]
    return _ScriptRun(
        steps=steps,
        settings=settings,
        mismatches=[mismatch.note for mismatch in mismatches if mismatch.is_certain],
        unknown=unknown_notes,
        differences=[note for step in engine_steps for note in step.differences],
        left_out=[*left_out.flag_notes(engine_steps), *other_engine_notes],
    )


def _apply_fix(mismatch: Mismatch, settings: SettingValues) -> None:
    """Changes `settings` so that the recipe does not have the mismatch."""
    for key, value in mismatch.fix.items():
        if value is None:
            settings.pop(key, None)
        else:
            settings[key] = value


def _common_settings(runs: Sequence[_ScriptRun]) -> tuple[SettingValues, list[str]]:
    """Returns the settings, with None for each on which the runs differ, and a list of at most one note on those."""
    settings: SettingValues = {}
    differing = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key, "not given") for run in runs]
        if all(value == values[0] for value in values):
            settings[key] = values[0]
        else:
            settings[key] = None
            shown = ["not known" if value is None else shorten(str(value), 60) for value in values]
            differing.append(f"{key} ({' or '.join(shown)})")
    if not differing:
        return settings, []

    commands_by_run = [{step.command for step in run.steps} for run in runs]
    shared = set.intersection(*commands_by_run)
    alternatives = [" with ".join(str(step) for step in run.steps if step.command not in shared) for run in runs]
    note = (
        f"Only running the script would decide between {' and '.join(alternatives)}. "
        f"They differ in {', '.join(differing)}. "
        "The recipe has what they agree on: set the rest, or import one of them by itself."
    )
    return settings, [note]


def _model_and_path_notes(settings: SettingValues, commands: Sequence[Command]) -> Iterator[str]:
    """Yields a note if no command names the model, and one if a `cd` may have changed what a relative path means."""
    if not has_model(settings):
        preset = find_model_preset(settings)
        if preset:
            yield f"No command names the model's folder. The recipe has model={preset}, which matches the version flag."
        else:
            yield "No command names the model. Give it as model.source."

    cd_places = [command.place for command in commands if command.words[0] in ("cd", "pushd")]
    relative = [key for key in _PATH_KEYS if settings.get(key) and not settings[key].startswith(("/", "~"))]
    if cd_places and relative:
        yield f"The script changes folder ({cd_places[0]}), and paths are kept as typed. Check {', '.join(relative)}."


def _printable(notes: Iterable[str]) -> list[str]:
    """Returns the notes without repeats, and with any secret masked."""
    return [mask_secrets(note) for note in dict.fromkeys(notes)]
