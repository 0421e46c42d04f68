"""Runs the command that the arguments name, and turns a refusal or a failure into an exit code.

A command's module is imported only when it is run, so that help and refusals come quickly.
"""

import atexit
import gc
import json
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from pipeline.cli import mistakes
from pipeline.cli.command_line import EXIT_CODES, CommandLine, parse_command_line
from pipeline.cli.commands import COMMANDS
from pipeline.cli.flags import FLAGS, SWEEPING_COMMANDS
from pipeline.cli.help import command_help, overview_help
from pipeline.cli.terminal import Terminal, print_error, printing_logs
from pipeline.errors import Failed, Problem, Refused
from pipeline.launch.external_launcher import elect_driver
from pipeline.redaction import mask_typed_secrets

_GC_THRESHOLD = 50_000  # importing and composing make many objects and little garbage


def dispatch(argv: Sequence[str]) -> int:
    """Runs the command, prints any refusal or failure, and returns the exit code."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # no garbage is worth collecting on the way out
    try:
        with (
            elect_driver(),
            printing_logs("pipeline.tracking"),
            printing_logs("pipeline.serve"),
            printing_logs("pipeline.backends"),
        ):
            return _run_command(argv)
    except Refused as refusal:
        print_error(mask_typed_secrets(str(refusal), argv))
        if "--json" in argv:
            _print_refusal_json(refusal, argv)
        return EXIT_CODES["refused"]
    except (Failed, OSError) as failure:
        print_error(mask_typed_secrets(f"Failed: {failure}", argv).replace("\n", "\n  "))
        return EXIT_CODES["failed"]


def _print_refusal_json(refusal: Refused, argv: Sequence[str]) -> None:
    """Prints each problem's data and its sentence, with secrets masked."""
    problems = [problem._asdict() | {"sentence": problem.sentence()} for problem in refusal.details]
    print(json.dumps({"status": "refused", "problems": _mask_strings(problems, argv)}, indent=2, default=str))


def _mask_strings(value: Any, argv: Sequence[str]) -> Any:
    """Returns a copy of a JSON value, with secrets masked in each of its strings."""
    if isinstance(value, dict):
        return {name: _mask_strings(item, argv) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mask_strings(item, argv) for item in value]
    return mask_typed_secrets(value, argv) if isinstance(value, str) else value


def _run_command(argv: Sequence[str]) -> int:
    """Parses the arguments, runs the command or the flag that stands in for one, and returns the exit code."""
    # The words after `import` are another program's, so our parser must not see them.
    if list(argv[:1]) == ["import"] and list(argv[1:]) not in (["--help"], ["-h"]):
        from pipeline.cli.importing import import_command

        return import_command(argv[1:])

    line = parse_command_line(argv)
    if line.flags.complete is not None:
        from pipeline.cli.completion import completions

        sys.stdout.writelines(f"{word}\n" for word in completions(line.flags.complete))
        return 0
    if line.flags.version:
        print(version("llm-engine-pipeline"))
        return 0
    if line.flags.help:
        has_own_help = line.names_its_command and line.command in COMMANDS
        Terminal().print(command_help(line.command, line.config_dirs) if has_own_help else overview_help())
        return 0

    _check_command_line(line)
    handler: Callable[[CommandLine], int] = pkgutil.resolve_name(f"pipeline.cli.{_handler_name(line)}")
    return handler(line)


def _check_command_line(line: CommandLine) -> None:
    """Raises Refused if the command is unknown or does not take a flag. Warns of overrides that it will not read."""
    if line.command not in COMMANDS:
        raise Refused(mistakes.explain_unknown_command(line.command, list(COMMANDS), line.config_dirs))

    usages = {line.command, " ".join([line.command, *line.operands])}
    for flag in FLAGS.values():
        if flag.only_with and getattr(line.flags, flag.attribute) and usages.isdisjoint(flag.only_with):
            advice = "Drop it, and give each key one value" if flag.name == "--multirun" else "Drop it"
            raise Refused(Problem(f"goes only with {', '.join(flag.only_with)}", advice=advice, subject=flag.name))
    if line.flags.package and not line.flags.cfg:
        raise Refused("-p goes only with --cfg, to print one section or value. A prompt is given as prompts.text=...")

    if line.overrides and not COMMANDS[line.command].reads_settings and not line.flags.cfg:
        warning = f"`pipeline {line.command}` reads no settings, so {line.overrides[0]} has no effect."
        Terminal(stderr=True).print(mask_typed_secrets(warning, line.overrides), "yellow")


def _handler_name(line: CommandLine) -> str:
    """Returns the function that runs this command line, as "module:function" in this package."""
    prints_config = line.flags.cfg or line.flags.info
    if line.command in SWEEPING_COMMANDS and _is_sweep(line):
        return "settings:print_sweep_config" if prints_config else "sweeps:sweep_command"
    return "settings:print_config" if prints_config else COMMANDS[line.command].handler


def _is_sweep(line: CommandLine) -> bool:
    """Returns whether the command is a sweep: through -m, a recipe's `sweep`, `hydra.mode` or a `select` override.

    `select` makes a sweep of even one run, so that its bounds apply.
    """
    from pipeline.config.sweeps import implies_sweep

    has_select = any(override.lstrip("+").startswith("select.") for override in line.overrides)
    return line.flags.multirun or has_select or implies_sweep(line.overrides, line.config_dirs)
