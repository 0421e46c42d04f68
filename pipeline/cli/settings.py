"""`--cfg` and `--info`, which print the settings in place of running a command."""

import sys
from dataclasses import replace

from pipeline.cli.command_line import CommandLine
from pipeline.cli.flags import SWEEPING_COMMANDS
from pipeline.cli.terminal import Terminal
from pipeline.config.compose import dump_yaml
from pipeline.config.display import config_tree, print_info, select_package
from pipeline.config.sweeps import expand_sweep
from pipeline.errors import Refused
from pipeline.store.files import to_json
from pipeline.text import escape_control_chars

_COMMANDS_WITH_RECORDS = ("replay", "resume", "serve", "export", "verify")


def print_config(line: CommandLine) -> int:
    """Prints what --cfg or --info asks for: the composed settings as YAML or JSON, or Hydra's tables.

    `--info all` and `--info config` print the tables and then the settings. Raises Refused if a record is named.
    """
    flags = line.flags
    if line.operands and line.command in _COMMANDS_WITH_RECORDS:
        raise Refused("--cfg and --info do not read a record. A run's settings are in its config.yaml.")
    if line.command in SWEEPING_COMMANDS:
        line.expect_operands()

    if flags.info:
        print_info(flags.info, line.overrides, line.config_dirs)
        if flags.info not in ("all", "config"):
            return 0
        print("\nConfig\n******", flush=True)

    part = flags.cfg or "job"
    tree, config = config_tree(line.overrides, line.config_dirs, part, resolve=flags.resolve, as_recipe=not flags.json)
    shown = select_package(tree, flags.package) if flags.package else tree
    for note in config.notes:
        Terminal(stderr=True).print(note, "yellow")
    sys.stdout.buffer.write(to_json(shown) if flags.json else dump_yaml(shown).encode())  # UTF-8, whatever the locale
    return 0


def print_sweep_config(line: CommandLine) -> int:
    """Prints the settings of each point of a sweep, as a stream of documents.

    For --info, `--cfg hydra`, `--cfg all` or a sweeper's search, prints only the first point's.
    """
    from pipeline.report.columns import format_overrides

    line.expect_operands()
    grid = expand_sweep(line.overrides, line.config_dirs, multirun=line.flags.multirun)
    # Hydra's own settings are the same for every point, and a search does not know its points yet.
    if line.flags.info or line.flags.cfg != "job" or grid.space:
        return print_config(replace(line, overrides=grid.overrides(grid.points[0])))

    for point in grid.points:
        if not line.flags.json:
            print(f"--- # {escape_control_chars(format_overrides(point))}", flush=True)
        print_config(replace(line, overrides=grid.overrides(point)))
    return 0
