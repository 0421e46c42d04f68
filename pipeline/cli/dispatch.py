"""Reads the command line, calls the API, and turns the outcome into an exit code."""

import argparse
import atexit
import gc
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from itertools import pairwise
from typing import Any, NoReturn

from pipeline.cli import commands, mistakes
from pipeline.cli.terminal import Terminal, log_shown, print_error
from pipeline.errors import Failed, Refused
from pipeline.launch.outer import one_driver
from pipeline.redaction import mask_secrets

_SWEPT = ("plan", "convert", "build", "run", "evaluate")
_TAKE_FOLDERS = ("replay", "resume", "report", "inspect", "serve", "export", "verify")
_WITHOUT_SETTINGS = ("doctor", "inspect", "completion", "install-triton")
# Flags that only some commands take. Ignoring one, such as --dry-run, would do harm.
_TAKEN_BY = {
    "--multirun": _SWEPT,
    "--fail-fast": (*_SWEPT, "resume"),
    "--deep": ("doctor",),
    **dict.fromkeys(("--older-than", "--max-size", "--dry-run"), ("cache prune",)),
}
_OFFERED = (*_TAKEN_BY, "--json", "--cfg", "--resolve", "--info", "--help", "--version")
_OFFERED += ("--config-dir", "--config-name", "--config-path")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message[0].upper()}{message[1:]}. See `pipeline --help`.")


def _parser() -> _Parser:
    parser = _Parser(prog="pipeline", add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", choices=_INFO)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], dest="config_dirs")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--fail-fast", action="store_true")
    parser.add_argument("--older-than")
    parser.add_argument("--max-size")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--deep", action="store_true")
    parser.add_argument("--complete")  # what the shell's completion calls
    return parser


def dispatch(argv: Sequence[str]) -> int:
    gc.set_threshold(50_000)  # imports and composing make many objects and little garbage
    atexit.register(gc.freeze)  # nor is any worth collecting on the way out
    try:
        with one_driver(), log_shown("pipeline.tracking"), log_shown("pipeline.serve"):
            return _run(argv)
    except Refused as refusal:
        print_error(mask_secrets(str(refusal)))
        if "--json" in argv:
            problems = [problem._asdict() | {"sentence": problem.sentence()} for problem in refusal.details]
            print(json.dumps({"status": "refused", "problems": _masked_texts(problems)}, indent=2, default=str))
        return commands.EXIT_CODES["refused"]
    except (Failed, OSError) as failure:
        print_error(mask_secrets(f"Failed: {failure}").replace("\n", "\n  "))
        return commands.EXIT_CODES["failed"]


def _masked_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _masked_texts(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked_texts(each) for each in value]
    return mask_secrets(value) if isinstance(value, str) else value


def _run(argv: Sequence[str]) -> int:
    if list(argv[:1]) == ["import"] and list(argv[1:]) not in (["--help"], ["-h"]):  # its words are another program's
        from pipeline.cli.importing import import_commands

        return import_commands(argv[1:])
    # The topic is optional, so argparse would take an override or a command for it.
    words = [word + "=all" * (word in ("--info", "-i") and after not in _INFO) for word, after in pairwise([*argv, ""])]
    flags, unknown = _parser().parse_known_intermixed_args(words)
    if unknown:
        raise Refused(*mistakes.not_flags(unknown, argv, _OFFERED))
    name, operands, overrides = _sorted_words(flags.words)
    flags.config_dirs[:0] = filter(None, [flags.config_path])
    overrides += [f"hydra.job.config_name={flags.config_name}"] * bool(flags.config_name)
    call = commands.Call(name, operands, overrides, flags, ["pipeline", *argv])
    if flags.complete is not None:
        from pipeline.cli.completion import complete

        sys.stdout.writelines(f"{word}\n" for word in complete(flags.complete, _OFFERED))
        return 0
    if flags.version:
        print(version("llm-engine-pipeline"))
        return 0
    if flags.help:
        return commands.show_help(call)
    if name not in commands.COMMANDS:
        raise Refused(mistakes.not_a_command(name, list(commands.COMMANDS), flags.config_dirs))
    for flag, takers in _TAKEN_BY.items():
        if getattr(flags, flag[2:].replace("-", "_")) and not {name, " ".join([name, *operands])} & set(takers):
            single = ", and give each key one value" * (flag == "--multirun")
            raise Refused(f"{flag} goes only with {', '.join(takers)}. Drop it{single}.")
    if flags.package and not flags.cfg:
        raise Refused("-p goes only with --cfg, to print one section or value. A prompt is given as prompts.text=...")
    if name in _WITHOUT_SETTINGS and overrides and not flags.cfg:
        Terminal(stderr=True).lines(f"`pipeline {name}` reads no settings, so {overrides[0]} has no effect.", "yellow")
    if name in _SWEPT and _is_sweep(call):
        from pipeline.cli.sweeps import multirun

        return multirun(call)
    return commands.show_config(call) if flags.cfg or flags.info else commands.COMMANDS[name](call)


def _sorted_words(words: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """The command, its operands and the overrides. Hydra's users have folders with names like lr=0.1."""
    settings = [word for word in words if not re.match(r"https?://", word)]  # a query has an equals sign too
    overrides = [word for word in settings if "=" in word or re.fullmatch(r"~(hydra/.*|[^/]*)", word)]
    name, *operands = [word for word in words if word not in overrides] or ["evaluate"]
    for word in [word for word in overrides if name in _TAKE_FOLDERS and os.path.isdir(word)]:  # noqa: PTH112
        if name == "report" or len(operands) <= (name == "verify"):
            operands.append(overrides.pop(overrides.index(word)))
    return name, sorted(operands, key=words.index), overrides


def _is_sweep(call: commands.Call) -> bool:
    """A run with `select` settings is a sweep of one point, so its bounds are held to."""
    from pipeline.config.sweeps import holds_sweep

    selects = any(override.lstrip("+").startswith("select.") for override in call.overrides)
    return call.flags.multirun or selects or holds_sweep(call.overrides, call.flags.config_dirs)
