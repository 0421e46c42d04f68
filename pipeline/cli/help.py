"""The text of `pipeline --help`, and of each command's own --help."""

import textwrap
from collections.abc import Sequence

from pipeline.cli.commands import COMMAND_GROUPS, COMMANDS
from pipeline.cli.flags import FLAGS, SWEEPING_COMMANDS, CliFlag

_WIDTH = 100

_OVERVIEW = """\
Usage: pipeline [COMMAND] [OVERRIDE...] [FLAG...]

Converts, builds, runs, evaluates and serves a language model from one config.
An override picks a preset (parallel=tp2) or sets a key (generation.num_beams=2).

{commands}

Start with `pipeline plan`. `pipeline COMMAND --help` has a command's flags and examples,
`pipeline plan --help` lists the presets, and `pipeline --version` prints the version.

Exit codes: 0 done, 1 a stage failed, 2 refused, 3 below a threshold or not verified, 130 interrupted."""

_COMMON_KEYS = (
    ("model=org/name, model=./folder", "any supported model, from the hub or from disk"),
    ("prompts.text=, prompts.file=", "the prompts to answer"),
    ("evaluate.scorers=contains", "how answers are scored against the prompt file's `expected` column"),
    ("name=, tags.KEY=", "what `pipeline runs` finds the run by"),
    ("select.max.ttft_p90_ms=200", "a bound on a sweep's best; also select.min, select.objective"),
)


def overview_help() -> str:
    """Returns the text of `pipeline --help`: every command, with a line for each."""
    name_width = max(map(len, COMMANDS))
    groups = []
    for title, commands in COMMAND_GROUPS.items():
        rows = [(name.ljust(name_width), command.summary) for name, command in commands.items()]
        groups.append(_format_list(title, rows))
    return _OVERVIEW.format(commands="\n\n".join(groups))


def command_help(name: str, config_dirs: Sequence[str]) -> str:
    """Returns the text of `pipeline NAME --help`. The presets that it lists include those in `config_dirs`."""
    command = COMMANDS[name]
    examples = [f"  # {example.purpose}\n  {example.command}" for example in command.examples]
    paragraphs = [
        f"Usage: pipeline {name} {command.arguments}".rstrip(),
        textwrap.fill(command.description, _WIDTH, break_on_hyphens=False),
        "\n".join(["Examples:", *examples]),
    ]
    flags = flags_of(name)
    if flags:
        paragraphs.append(_format_list("Flags", [(_flag_usage(flag), flag.help) for flag in flags]))
    if name in SWEEPING_COMMANDS:
        paragraphs.append(_format_list("Presets", _preset_rows(config_dirs)))
        paragraphs.append(_format_list("Common keys (`pipeline --cfg job` prints all of them)", _COMMON_KEYS))
    return "\n\n".join(paragraphs)


def flags_of(name: str) -> list[CliFlag]:
    """Returns the flags that the command's help lists."""
    flags = []
    for flag in FLAGS.values():
        commands = [usage.split()[0] for usage in flag.only_with]  # "cache prune" belongs to `cache`
        if name in commands or flag.name in COMMANDS[name].flags:
            flags.append(flag)
    return flags


def _flag_usage(flag: CliFlag) -> str:
    """Returns the flag as the help spells it, such as "-p, --package KEY"."""
    usage = f"{flag.short}, {flag.name}" if flag.short else flag.name
    return f"{usage} {flag.metavar}" if flag.metavar else usage


def _preset_rows(config_dirs: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each config group, with the names of its presets."""
    from pipeline.config.locations import Locations
    from pipeline.config.schema import GROUPS

    locations = Locations(config_dirs)
    groups = (*GROUPS, "recipe", *locations.user_groups())
    return [(f"{group}=", ", ".join(locations.options(group))) for group in groups]


def _format_list(title: str, rows: Sequence[tuple[str, str]]) -> str:
    """Returns a titled list of terms and their meanings, in two columns. The second column wraps."""
    term_width = max(len(term) for term, _ in rows)
    lines = [f"{title}:"]
    for term, meaning in rows:
        start = f"  {term.ljust(term_width)}  "
        wrapped = textwrap.wrap(meaning, _WIDTH - len(start), break_long_words=False, break_on_hyphens=False)
        lines.append(start + f"\n{' ' * len(start)}".join(wrapped))
    return "\n".join(lines)
