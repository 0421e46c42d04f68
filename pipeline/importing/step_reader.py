"""Turns a command into a ScriptStep: finds the program among its words, and reads the words on either side."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.importing import programs, wrappers
from pipeline.importing.config_files import read_file_flags
from pipeline.importing.flag_reader import read_flags, record_value
from pipeline.importing.flags import Flag, parse_arguments
from pipeline.importing.launchers import read_environment, read_launcher
from pipeline.importing.programs import Program
from pipeline.importing.shell import unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.steps import FlagValue, ScriptStep
from pipeline.importing.vllm_options import option_key
from pipeline.text import pluralize

_HELP_OR_VERSION = re.compile(r"-h|--help(=.*)?|--version")
_MODEL_NAME = re.compile(r"[\w./~-]*/[\w.-]+/?")
# A flag with one of these in its name may take a path or a secret that looks like a model's name.
_NON_MODEL_FLAG = re.compile(r"key|tok|secret|pass|auth|dir|path|file|template|config|plugin|parser|ssl|uds|endpoint")
_VLLM_SERVE = ["vllm", "serve"]


class _ProgramCall(NamedTuple):
    """A command's words, split around the program that the command starts."""

    wrapper_words: Sequence[str]
    program: Program
    name: str
    arguments: Sequence[str]


def read_step(command: Command) -> ScriptStep | None:
    """Returns the command as a step, or None if the command does no work with a program that can be imported."""
    call = _find_program(command.words)
    if not call:
        return None
    program = call.program
    if program is programs.FILL_TEMPLATE:
        flags = _parse_substitutions(call.arguments)
        operands: list[str] = []
    else:
        flags, operands = parse_arguments(call.arguments, program.known_flags)
    if not _is_importable(call, flags, operands):
        return None

    step = ScriptStep(program, call.name, command)
    operand_flags, operands_may_hide_flags = _read_operands(step, flags, operands)
    flags += operand_flags
    file_flags = read_file_flags(step, flags, call.wrapper_words)
    read_flags(step, flags, file_flags or [])
    if program.is_server and program.operands and "model.source" not in step.given:
        _recover_model(step, flags)

    if file_flags is not None and not operands_may_hide_flags:  # an unseen flag could replace any default
        for key, (spelling, value) in program.defaults.items():
            step.defaults[key] = FlagValue(value, f"{spelling} {value} by default", step.name, step.place)
    read_launcher(step, call.wrapper_words)
    read_environment(step, call.wrapper_words)
    _infer_tp_from_world_size(step)
    return step


def _find_program(words: Sequence[str]) -> _ProgramCall | None:
    """Returns the words split around the first known program that they start, or None if they start none."""
    for position in wrappers.program_positions(words):
        first = re.sub(r"[:@].*", "", wrappers.base_name(words[position]))  # without an image's tag or digest
        following = list(words[position + 1 : position + 3])  # a program's name has up to three words
        if first.startswith(programs.VLLM_IMAGE):
            if not wrappers.starts_an_image(words[:position]) or following == _VLLM_SERVE:
                continue
            first = programs.VLLM_IMAGE
        for program in programs.PROGRAMS:
            for name in program.names:
                name_words = name.split()
                if [first, *following][: len(name_words)] == name_words:
                    return _ProgramCall(words[:position], program, name, words[position + len(name_words) :])
    return None


def _parse_substitutions(arguments: Sequence[str]) -> list[Flag]:
    """Returns a flag for each pair in fill_template.py's last argument, which reads `key:value,key:value`."""
    if not arguments:
        return []
    pairs = re.findall(rf"(?:^|,)(\w+):((?:{unknown.PATTERN}|\\.|[^,])*)", arguments[-1])
    return [Flag(f"{key}:", key, [re.sub(r"\\(.)", r"\1", value)]) for key, value in pairs]


def _is_importable(call: _ProgramCall, flags: Sequence[Flag], operands: Sequence[str]) -> bool:
    """Returns whether the call works on a model.

    A request for help does not, nor an unrelated script of the same name, nor trtllm-serve's other subcommands.
    """
    if any(_HELP_OR_VERSION.fullmatch(word) for word in call.arguments):
        return False
    if call.program.has_generic_name:
        return any(flag.name in call.program.known_flags for flag in flags)
    if call.program is programs.TRTLLM_SERVE and operands:
        return operands[0] not in programs.TRTLLM_SERVE_OTHER_COMMANDS
    return True


def _read_operands(step: ScriptStep, flags: Sequence[Flag], operands: Sequence[str]) -> tuple[list[Flag], bool]:
    """Returns the flags that the operands stand for, and whether the other operands may hide more flags.

    Adds notes on those other operands to the step. The notes quote no operand, since one may be a secret.
    """
    unsplit = [word for word in operands if word.lstrip().startswith("-") and re.search(r"\s", word)]
    if unsplit:
        step.unknown.append(
            f"{step} has {pluralize(len(unsplit), 'word')} with both a flag and a space, which the program would "
            "refuse. Give each flag and each value as a word of its own."
        )

    remaining = [word for word in operands if word not in unsplit]
    flag_names = {flag.name for flag in flags}
    operand_flags = []
    for name in step.program.operands:
        if remaining and name not in flag_names:
            operand_flags.append(Flag(spelling="", name=name, values=[remaining.pop(0)]))

    unknown_words = [word for word in remaining if unknown.is_in(word)]
    for word in unknown_words:
        step.unknown.append(f"{step} may have more flags: {unknown.reason(word)}.")
    num_extra = len(remaining) - len(unknown_words)
    if num_extra:
        step.leave_out(pluralize(num_extra, "more word"), "The program takes no more positional arguments.")
    return operand_flags, bool(unknown_words or unsplit)


def _recover_model(step: ScriptStep, flags: Sequence[Flag]) -> None:
    """Sets the model of a server that seems to have none, or records that the model is unknown.

    A switch that is newer than our list looks like a flag with a value, so it takes the model that follows it.
    """
    candidates = [flag for flag in flags if _may_hold_model(flag, step.program)]
    if len(candidates) == 1 and not step.unknown:
        (switch,) = candidates
        step.unknown.append(f"{step} has no other model, so {switch.spelling} is read as a switch before the model.")
        record_value(step, "model.source", Flag(spelling="", name="model", values=switch.values))
        if option_key(switch.name) in step.given:
            record_value(
                step, option_key(switch.name), Flag(switch.spelling, switch.name, ["true"], True), as_data=True
            )
    else:
        step.unknown.append(f"{step} names no model.")
        step.given["model.source"] = FlagValue(value=None, shown="MODEL", program=step.name, place=step.place)


def _may_hold_model(flag: Flag, program: Program) -> bool:
    """Returns whether the flag is unknown to us, and its value looks like a model's name."""
    if flag.root in program.known_flags or _NON_MODEL_FLAG.search(flag.name):
        return False
    if "api_key".startswith(flag.name) or "hf_token".startswith(flag.name):  # abbreviations of flags with secrets
        return False
    return bool(flag.values and _MODEL_NAME.fullmatch(flag.values[0]))


def _infer_tp_from_world_size(step: ScriptStep) -> None:
    """Sets the step's tp from --world_size if it gives neither tp nor pp, as before pipeline parallelism existed.

    optimum-nvidia's examples are left as they are.
    """
    if step.program is programs.OPTIMUM_EXAMPLE or "parallel.tp" in step.given or "parallel.pp" in step.given:
        return
    if programs.WORLD_SIZE in step.given:
        step.given["parallel.tp"] = step.given[programs.WORLD_SIZE]
