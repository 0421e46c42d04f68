"""The schema seen as dotted keys: what each accepts, and what to say when it is given something else."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import msgspec
from msgspec import inspect as types

from pipeline.config import synonyms
from pipeline.config.schema import DTYPE_ALIASES, GROUPS, PATH_KEYS, TEXT_KEYS, Settings
from pipeline.errors import Problem, Refused, set_in
from pipeline.text import nearest


def _leaves(section: type[msgspec.Struct], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in msgspec.structs.fields(section):
        if isinstance(field.default, msgspec.Struct):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


KEYS: dict[str, Any] = dict(_leaves(Settings))
SECTIONS = frozenset(key.partition(".")[0] for key in KEYS if "." in key)
# Keys that hold a mapping, whose entries can also be set one by one: select.max.ttft_ms=200.
MAPPINGS = frozenset(key for key, kind in KEYS.items() if any(get_origin(k) is dict for k in (kind, *get_args(kind))))
# Those whose entries may be mappings too: backend.options.kv_cache_config.dtype=fp8.
NESTED = frozenset(key for key in MAPPINGS if dict[str, Any] in get_args(KEYS[key]))

_CASED = {"select.objective"}  # the name of a task may have capitals


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in KEYS:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


DEFAULTS = flatten(msgspec.to_builtins(Settings()))


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def takes_list(key: str) -> bool:
    return any(get_origin(kind) is tuple for kind in (KEYS[key], *get_args(KEYS[key])))


def setting_of(key: str) -> str:
    """The key itself, or the mapping that it is an entry of."""
    return next((mapping for mapping in MAPPINGS if key.startswith(f"{mapping}.")), key)


def is_ours(key: str) -> bool:
    """Whether it is a setting, or claims to be one by its section."""
    return setting_of(key) in KEYS or key.partition(".")[0] in SECTIONS


def meant_key(word: str) -> str | None:
    """The key that a word surely stands for: it is that key, its last part, or another tool's word for it."""
    name = word.rpartition(".")[2]
    if word in KEYS or word in (*GROUPS, "recipe"):
        return word
    same_name = [known for known in KEYS if known.rpartition(".")[2] == name]
    return synonyms.SETTINGS.get(name) or (same_name[0] if len(same_name) == 1 else None)


def unknown_key(key: str, where: str) -> str:
    problem = f"There is no setting {key}{where}."
    if "hydra" in key.split(".")[1:]:
        return f"{problem} For Hydra's own settings, make `# @package _global_` the first line of that file."
    if key in GROUPS:
        return f"{key}{where} is a group. Pick its preset in the defaults list, as in `override /{key}: NAME`."
    if key in SECTIONS:
        members = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        return f"{key}{where} is a section, not a setting. Set one of {members}."
    if instead := synonyms.INSTEAD.get(key.rpartition(".")[2]):
        return f"{problem} {instead}"
    guess = meant_key(key) or nearest(key, [*KEYS, *SECTIONS, "recipe"])
    if guess and guess != key:
        return f"{problem} Did you mean {guess}?" + " Values of your own go under `vars`." * bool(
            where and "." not in key
        )
    return f"{problem} `pipeline --cfg job` lists them. Values of your own go under `vars`."


def checked(key: str, value: Any, origin: str | None = None) -> Any:
    """`value` as the type of its key, or a refusal that says what the key takes."""
    if key not in KEYS:
        raise Refused(unknown_key(key, set_in(origin)))
    try:
        return msgspec.convert(_normalised(key, value), KEYS[key])
    except (msgspec.ValidationError, OverflowError):
        takes = f"It takes {describe(types.type_info(KEYS[key]))}"
        raise Refused(Problem("is not valid", (), takes, key, value, origin=origin)) from None
    except UnicodeError:
        raise Refused(
            f"{key}{set_in(origin)} holds bytes that are not UTF-8. Retype it, or save it as UTF-8."
        ) from None


def _normalised(key: str, value: Any) -> Any:
    if isinstance(value, str):
        value.encode()  # raises on bytes that the shell passed in another encoding
    if key == "speculate.name" and value is False:  # as YAML reads `off`
        return "off"
    if key == "generation.stop":
        return _stop_strings(value)
    if key == "generation.logit_bias" and isinstance(value, Mapping):  # JSON's keys are text, and YAML's are numbers
        return {str(token): bias for token, bias in value.items()} or None
    if isinstance(value, str | int) and get_origin(KEYS[key]) is tuple:
        return [value]
    if key in TEXT_KEYS | PATH_KEYS and type(value) is int:
        return str(value)
    if key in TEXT_KEYS | PATH_KEYS | _CASED or not isinstance(value, str):
        return value
    # A number or a keyword means the same in quotes, as from an environment variable, and in any case.
    word = value.strip().lower()
    try:
        return msgspec.json.decode(word, type=int | float | bool)
    except msgspec.DecodeError:
        return DTYPE_ALIASES.get(word, word)


def _stop_strings(value: Any) -> Any:
    if not isinstance(value, str):
        return () if value is None else value
    try:
        return msgspec.json.decode(value, type=list[str])
    except msgspec.DecodeError:
        return [value] if value else []


def describe(kind: types.Type) -> str:
    match kind:
        case types.UnionType(types=(types.StrType(), types.VarTupleType(), *_)):  # a list's words cover one string
            return describe(types.UnionType(kind.types[1:]))
        case types.UnionType():
            return " or ".join(describe(member) for member in kind.types)
        case types.LiteralType():
            return " or ".join(map(str, kind.values))
        case types.IntType() | types.FloatType():
            noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
            if kind.ge is None and kind.gt is None:
                return noun
            low = f"from {kind.ge}" if kind.ge is not None else f"above {kind.gt}"
            return f"{noun} {low} up to {int(kind.le):,}" if kind.le is not None else f"{noun} {low} up"
        case types.BoolType():
            return "true or false"
        case types.NoneType():
            return "null"
        case types.DictType(value_type=types.FloatType() as item):
            return f"a mapping of names, each to {describe(item)}"
        case types.DictType(value_type=types.StrType()):
            return "a mapping of names, each to text (a number goes in quotes)"
        case types.DictType():
            return "a mapping"
        case types.VarTupleType(item_type=types.IntType() as item):
            return f"a list such as [0,1], each {describe(item)}"
        case types.VarTupleType():
            return "one string, or a JSON list of strings that are not empty"
    return "text"
