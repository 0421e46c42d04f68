"""Command-line overrides: Hydra's grammar for values and sweeps, but text and paths as typed."""

from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from pipeline.config.keys import KEYS, setting_of, unknown_key
from pipeline.config.schema import GROUPS, PATH_KEYS, TAGS, TEXT_KEYS
from pipeline.errors import Refused

RESET = object()  # the value of `~key`
CHOICES = frozenset({*GROUPS, "recipe"})  # keys whose value names a file


@dataclass(frozen=True)
class Override:
    key: str
    value: Any


def split(argument: str, where: str = "") -> tuple[str, str | None]:
    """The key without Hydra's prefixes, and what follows the first `=`."""
    head, equals, typed = argument.partition("=")
    key = head.lstrip("+~")
    if not equals and not head.startswith("~"):
        raise Refused(f"{argument!r} is not an override. Write key=value, and quote a value that has spaces.")
    if setting_of(key) not in KEYS and key not in CHOICES:
        raise Refused(unknown_key(key, where))
    return key, None if head.startswith("~") else typed


def parse(argument: str) -> Override:
    key, typed = split(argument)
    if typed is None:
        return Override(key, RESET)
    if key in TEXT_KEYS or key in CHOICES or key.startswith(TAGS):
        return Override(key, typed)
    if key in PATH_KEYS:
        return Override(key, None if typed == "null" else typed)
    if key == "evaluate.tasks" and not typed.startswith("["):  # names and paths between commas, as lm-eval takes them
        return Override(key, [name.strip() for name in typed.split(",") if name.strip() not in ("", "null")])
    parsed = hydra_parse(key, typed)
    if parsed.is_sweep_override():
        raise Refused(f"{argument} gives several values. Add -m to run each of them.")
    return Override(key, parsed.value())


def hydra_parse(key: str, typed: str) -> HydraOverride:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={typed}"])[0]
    except (HydraException, RecursionError):
        raise Refused(f"The value in {key}={typed} cannot be read. Give a number or a single word.") from None
