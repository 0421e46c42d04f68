"""The messages for a word that is neither a command, a flag nor an override.

They need the config's schema, which is imported only once a mistake has been found.
"""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.errors import closest_match, expand_abbreviation

_FLAGS_TYPED_AS_COMMANDS = ("help", "version")
_FLAG = re.compile(r"--?[A-Za-z]")


def explain_unknown_command(word: str, commands: Sequence[str], config_dirs: Sequence[str]) -> str:
    """Returns the message for an unknown command, with the override or command that may have been meant."""
    override = _guess_override(word, config_dirs)
    command = closest_match(word, commands) or expand_abbreviation(word, commands)
    if word in _FLAGS_TYPED_AS_COMMANDS:
        command = f"--{word}"
    if command and not override:
        return f"{word!r} is neither a command nor an override. Did you mean `pipeline {command}`?"
    return f"{word!r} is neither a command nor an override. {_override_advice(override)}"


def explain_stray_word(word: str, config_dirs: Sequence[str]) -> str:
    """Returns the message for an operand that the command does not take."""
    return f"{word!r} is not an override. {_override_advice(_guess_override(word, config_dirs))}"


def explain_unknown_flags(unknown: Sequence[str], argv: Sequence[str], known_flags: Sequence[str]) -> list[str]:
    """Returns a message for each unknown flag. `unknown` may also hold the values that followed those flags."""
    words = [word for word in unknown if _FLAG.match(word)] or unknown
    return [f"There is no flag {word.partition('=')[0]}. {_flag_advice(word, argv, known_flags)}" for word in words]


def _flag_advice(word: str, argv: Sequence[str], known_flags: Sequence[str]) -> str:
    """Returns what to type in place of an unknown flag. Most are settings, spelled as another tool takes them."""
    from pipeline.config.keys import canonical_key
    from pipeline.config.synonyms import ADVICE_BY_OPTION
    from pipeline.importing.flags import flag_name, is_switch, to_setting_value

    flag, equals, value = word.partition("=")
    name = flag_name(flag)
    key = canonical_key(name)
    if key:
        if not equals:
            value = "true" if is_switch(name) else _value_after(word, argv)
        override = f"{key}={to_setting_value(key, value)}"
        return f"Settings are written key=value: try {shlex.quote(override)}."
    if name in ADVICE_BY_OPTION:
        return ADVICE_BY_OPTION[name]
    similar = closest_match(flag, known_flags) or expand_abbreviation(flag, known_flags)
    if similar:
        return f"Did you mean {similar}?"
    return "Settings are written key=value. See `pipeline --help`."


def _value_after(flag: str, argv: Sequence[str]) -> str:
    """Returns the word after the flag, or "VALUE" if there is none or that word is a flag or an override."""
    if flag in argv[:-1]:
        next_word = argv[argv.index(flag) + 1]
        if not _FLAG.match(next_word) and "=" not in next_word:
            return next_word
    return "VALUE"


def _override_advice(guess: str | None) -> str:
    """Returns how overrides are written, and the override that may have been meant."""
    advice = "Write key=value, and quote a value that has spaces."
    return f"{advice} Did you mean {shlex.quote(guess)}?" if guess else advice


def _guess_override(word: str, config_dirs: Sequence[str]) -> str | None:
    """Returns the override meant by a bare word that names a preset, a recipe, a folder or a key, or else None."""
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
    with suppress(OSError):  # the word may be too long for a file's name
        if any(Path(word, name).is_file() for name in (MANIFEST, "rank0.engine")):
            return f"engine={word}"
        if Path(word, "config.json").is_file():
            return f"model.source={word}"
    return f"{word}=VALUE" if word in KEYS or word in GROUPS else None
