"""The schema as dotted keys: what each key accepts, and what to say about a wrong key or value."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import msgspec
from msgspec import inspect as types

from pipeline.config import synonyms
from pipeline.config.schema import DTYPE_ALIASES, GROUPS, PATH_KEYS, TEXT_KEYS, Settings
from pipeline.errors import Problem, Refused, closest_match, expand_abbreviation


def _key_types(section: type[msgspec.Struct], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the type of each setting in a section."""
    for field in msgspec.structs.fields(section):
        if isinstance(field.default, msgspec.Struct):
            yield from _key_types(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _accepts(annotation: Any, container: type) -> bool:
    """Returns whether a type is this kind of container, or a union that includes it."""
    return any(get_origin(member) is container for member in (annotation, *get_args(annotation)))


KEYS: dict[str, Any] = dict(_key_types(Settings))
SECTIONS = frozenset(key.partition(".")[0] for key in KEYS if "." in key)
# Keys that hold a mapping, whose entries can also be set one by one: select.max.ttft_ms=200.
MAPPING_KEYS = frozenset(key for key, annotation in KEYS.items() if _accepts(annotation, dict))
# Mappings whose entries may be mappings too: backend.options.kv_cache_config.dtype=fp8.
NESTED_MAPPING_KEYS = frozenset(key for key in MAPPING_KEYS if dict[str, Any] in get_args(KEYS[key]))

_CASE_SENSITIVE_KEYS = {"select.objective"}  # the name of a task may have capitals
# Names too common to identify a setting when they are typed in another section: `limits.max` is not `select.max`.
_GENERIC_NAMES = {"min", "max", "text", "file", "format", "time", "timeout_s", "count", "method", "options", "name"}


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a tree's values by dotted key. A setting that holds a mapping stays one value."""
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
    """Returns settings that are given by dotted key as a tree of sections."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if section:
            tree.setdefault(section, {})[name] = value
        else:
            tree[name] = value
    return tree


def takes_list(key: str) -> bool:
    """Returns whether the setting's value may be a list."""
    return _accepts(KEYS[key], tuple)


def setting_of(key: str) -> str:
    """Returns the mapping that a key is an entry of (`select.max` for `select.max.kl`), or else the key itself."""
    return next((mapping for mapping in MAPPING_KEYS if key.startswith(f"{mapping}.")), key)


def is_pipeline_key(key: str) -> bool:
    """Returns whether the key is a setting, or at least lies in one of the schema's sections."""
    return setting_of(key) in KEYS or key.partition(".")[0] in SECTIONS


def canonical_key(word: str) -> str | None:
    """Returns the key or group that a word stands for, or None if it stands for none or for several.

    The word may be the key itself, the key's last part, or another tool's name for the key.
    """
    if word in KEYS or word in (*GROUPS, "recipe"):
        return word
    name = _last_part(word)
    if name in synonyms.KEY_BY_SYNONYM:
        return synonyms.KEY_BY_SYNONYM[name]
    same_name = [key for key in KEYS if _last_part(key) == name]
    return same_name[0] if len(same_name) == 1 else None


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def unknown_key_problem(key: str, origin: str | None) -> Problem:
    """Returns the problem with a key that is not a setting. Its advice says what to write instead."""
    if key in GROUPS:
        advice = f"Pick its preset in the defaults list, as in `override /{key}: NAME`"
        return Problem("is a group, not a setting", advice=advice, subject=key, origin=origin)
    if key in SECTIONS:
        members = ", ".join(member for member in KEYS if member.startswith(f"{key}."))
        return Problem("is a section, not a setting", advice=f"Set one of {members}", subject=key, origin=origin)
    return Problem("is not a setting", advice=_unknown_key_advice(key, origin), subject=key, origin=origin)


def _unknown_key_advice(key: str, origin: str | None) -> str:
    """Returns what to write in place of an unknown key."""
    if "hydra" in key.split(".")[1:]:
        return "For Hydra's own settings, make `# @package _global_` the first line of that file"
    if _last_part(key) in synonyms.ADVICE_BY_OPTION:
        return synonyms.ADVICE_BY_OPTION[_last_part(key)]

    suggestion = _suggest_key(key)
    if not suggestion or suggestion == key:
        return "`pipeline --cfg job` lists the settings. Values of your own go under `vars`"
    if origin and "." not in key:
        return f"Did you mean {suggestion}? Values of your own go under `vars`"
    return f"Did you mean {suggestion}?"


def _suggest_key(key: str) -> str | None:
    """Returns the setting, section or group that an unknown key was probably meant to be, or None if none is close."""
    section, _, name = key.rpartition(".")
    if section in SECTIONS and name in _GENERIC_NAMES:
        return closest_match(key, [known for known in KEYS if known.startswith(f"{section}.")])
    if name in GROUPS:  # as in model.dtype, unless the section is misspelt, as in speculative.model
        return closest_match(key, KEYS) or name
    if suggestion := canonical_key(key) or closest_match(key, [*KEYS, *sorted(SECTIONS), "recipe"]):
        return suggestion

    # The name may be both misspelt and outside its section.
    misspelt = closest_match(name, [*map(_last_part, KEYS), *synonyms.KEY_BY_SYNONYM])
    if misspelt and not (section in SECTIONS and misspelt in _GENERIC_NAMES):
        return canonical_key(misspelt)

    siblings = {_last_part(known): known for known in (*KEYS, *SECTIONS) if known.rpartition(".")[0] == section}
    full_name = expand_abbreviation(name, siblings)
    return siblings[full_name] if full_name else None


def validate_setting(key: str, value: Any, origin: str | None = None) -> Any:
    """Returns the value converted to its key's type. Raises Refused, saying what the key takes, if it is invalid."""
    if key not in KEYS:
        raise Refused(unknown_key_problem(key, origin))
    try:
        return msgspec.convert(_normalize(key, value), KEYS[key])
    except (msgspec.ValidationError, OverflowError):
        advice = f"It takes {describe_type(types.type_info(KEYS[key]))}"
        if key in MAPPING_KEYS and isinstance(value, str) and ":" in value:
            advice += ". Put the whole override in quotes, since a shell splits {a:1,b:2} at its commas"
        raise Refused(Problem("is not valid", advice=advice, key=key, value=value, origin=origin)) from None
    except UnicodeError:
        advice = "Retype it, or save it as UTF-8"
        raise Refused(Problem("holds bytes that are not UTF-8", advice=advice, subject=key, origin=origin)) from None


def _normalize(key: str, value: Any) -> Any:
    """Returns a value in the form that its key's type expects, undoing what YAML or a shell made of the value.

    Keywords are put in lower case, and `fp16` becomes `float16`. Raises UnicodeError for text that is not UTF-8.
    """
    if isinstance(value, str):
        value.encode()  # raises UnicodeError for bytes that the shell passed in another encoding
    if key == "speculate.name" and value is False:  # YAML reads `off` as false
        return "off"
    if key == "generation.stop":
        return _normalize_stop_strings(value)
    if key == "generation.logit_bias" and isinstance(value, Mapping):  # JSON's keys are text, and YAML's are numbers
        return {str(token): bias for token, bias in value.items()} or None
    if isinstance(value, str | int) and get_origin(KEYS[key]) is tuple:
        return [value]
    if key in TEXT_KEYS or key in PATH_KEYS:
        return str(value) if type(value) is int else value
    if key in _CASE_SENSITIVE_KEYS or not isinstance(value, str):
        return value

    # A number or a keyword means the same in quotes, as from an environment variable, and in any case.
    word = value.strip().lower()
    try:
        return msgspec.json.decode(word, type=int | float | bool)
    except msgspec.DecodeError:
        return DTYPE_ALIASES.get(word, word)


def _normalize_stop_strings(value: Any) -> Any:
    """Returns `generation.stop` as a sequence, if it is text or null. Text is a JSON list, or else one stop string."""
    if value is None:
        return ()
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value, type=list[str])
    except msgspec.DecodeError:
        return [value] if value else []


def describe_type(kind: types.Type) -> str:
    """Returns the values that a type allows, in words: "a whole number from 1 up or auto"."""
    match kind:
        case types.UnionType(types=(types.StrType(), types.VarTupleType(), *_)):  # a list's words cover one string
            return describe_type(types.UnionType(kind.types[1:]))
        case types.UnionType():
            return " or ".join(describe_type(member) for member in kind.types)
        case types.LiteralType():
            return " or ".join(map(str, kind.values))
        case types.IntType() | types.FloatType():
            return _describe_number(kind)
        case types.BoolType():
            return "true or false"
        case types.NoneType():
            return "null"
        case types.DictType():
            return _describe_mapping(kind)
        case types.VarTupleType(item_type=types.IntType() as item):
            return f"a list such as [0,1], each {describe_type(item)}"
        case types.VarTupleType():
            return "one string, or a JSON list of strings that are not empty"
    return "text"


def _describe_number(kind: types.IntType | types.FloatType) -> str:
    """Returns a number type and its range, in words."""
    noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
    if kind.ge is None and kind.gt is None:
        return noun
    low = f"from {kind.ge}" if kind.ge is not None else f"above {kind.gt}"
    if kind.le is None:
        return f"{noun} {low} up"
    return f"{noun} {low} up to {int(kind.le):,}"


def _describe_mapping(kind: types.DictType) -> str:
    """Returns a mapping type and what its values may be, in words."""
    if isinstance(kind.value_type, types.FloatType):
        return f"a mapping of names, each to {describe_type(kind.value_type)}"
    if isinstance(kind.value_type, types.StrType):
        return "a mapping of names, each to text (a number goes in quotes)"
    return "a mapping"
