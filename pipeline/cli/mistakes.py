"""What to say of a word that is neither a command, a flag nor an override."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from pipeline.text import nearest

_FLAG_WORDS = ("help", "version")
_FLAG = re.compile(r"--?[A-Za-z]")


def not_a_command(word: str, commands: Sequence[str], config_dirs: Sequence[str]) -> str:
    override = _as_override(word, config_dirs)
    command = f"--{word}" if word in _FLAG_WORDS else nearest(word, commands)
    fix = f"Did you mean `pipeline {command}`?" if command and not override else _how_to_write(override)
    return f"{word!r} is neither a command nor an override. {fix}"


def not_an_override(word: str, config_dirs: Sequence[str]) -> str:
    return f"{word!r} is not an override. {_how_to_write(_as_override(word, config_dirs))}"


def not_flags(unknown: Sequence[str], argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """A problem for each unknown flag. Most are settings, written as trtllm-build or run.py would take them."""
    from pipeline.config.keys import meant_key
    from pipeline.config.synonyms import INSTEAD
    from pipeline.importing.flags import flag_name, is_switch, to_setting_value

    problems = []
    for word in [word for word in unknown if _FLAG.match(word)] or unknown:
        flag, equals, value = word.partition("=")
        following = argv[argv.index(word) + 1 :][:1] if word in argv else []
        name = flag_name(flag)
        if not equals:
            value = next((each for each in following if not _FLAG.match(each) and "=" not in each), "VALUE")
            value = "true" if is_switch(name) else value
        if key := meant_key(name):
            fix = f"Settings are written key=value: try {shlex.quote(f'{key}={to_setting_value(key, value)}')}."
        elif name in INSTEAD:
            fix = INSTEAD[name]
        elif guess := get_close_matches(flag, flags, n=1, cutoff=0.8):
            fix = f"Did you mean {guess[0]}?"
        else:
            fix = "Settings are written key=value. See `pipeline --help`."
        problems.append(f"There is no flag {flag}. {fix}")
    return problems


def _how_to_write(override: str | None) -> str:
    guess = f" Did you mean {shlex.quote(override)}?" if override else ""
    return f"Write key=value, and quote a value that has spaces.{guess}"


def _as_override(word: str, config_dirs: Sequence[str]) -> str | None:
    from pipeline.config.keys import KEYS
    from pipeline.config.locations import Locations
    from pipeline.config.schema import GROUPS
    from pipeline.store.cache import MANIFEST

    locations = Locations(config_dirs)
    groups = [group for group in (*GROUPS, "recipe") if word in locations.options(group)]
    if len(groups) == 1:
        return f"{groups[0]}={word}"
    if word.endswith((".yaml", ".yml")):
        return f"recipe={word}"
    with suppress(OSError):  # too long for a file's name
        if any(Path(word, name).is_file() for name in (MANIFEST, "rank0.engine")):
            return f"engine={word}"
        if Path(word, "config.json").is_file():
            return f"model.source={word}"
    return f"{word}=VALUE" if word in KEYS or word in GROUPS else None
