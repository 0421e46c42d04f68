"""Checks that llguidance can enforce a JSON schema, and that no other generation setting would defeat the grammar."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from llguidance import LLMatcher

from pipeline.config.json_schema import KEY
from pipeline.errors import Problem
from pipeline.runtime.constraints import schema_grammar
from pipeline.runtime.schema_rewrites import MAX_EXACT_INTEGER
from pipeline.spec.work import Generation
from pipeline.text import shorten

ANY_OBJECT: dict[str, Any] = {"type": "object"}

_MAX_DEPTH = 100  # llguidance's JSON reader gives up a little deeper
_MAX_OPTIONAL_PROPERTIES = 400  # llguidance tracks each of an object's as a next step, and gives up at about 500
_MAX_ITEMS_BEFORE_LLGUIDANCE_1 = 10_000
_MAX_CAUSE_CHARS = 240

_WRAPPER_KEYS = ("schema", "json_schema", "parameters")  # the keys under which APIs nest a schema
_STRUCTURAL_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_KEYWORDS = _STRUCTURAL_KEYWORDS | set(
    "$schema $dynamicRef $recursiveRef additionalItems additionalProperties contains dependencies dependentRequired "  # noqa: SIM905
    "dependentSchemas exclusiveMaximum exclusiveMinimum format if maximum maxItems maxLength maxProperties minimum "
    "minItems minLength minProperties multipleOf not pattern patternProperties prefixItems propertyNames required "
    "unevaluatedItems unevaluatedProperties uniqueItems".split()
)
# Our causes for the llguidance errors that name no keyword, or that advise an option which would stop enforcing it.
_CAUSE_BY_ERROR_FRAGMENT = {
    "coerce_one_of": 'the cases of "oneOf" may overlap, which only "anyOf" allows',
    "look-around": '"pattern" looks ahead or behind',
    "regex parse error": '"pattern" is not a regular expression without back references',
    "does not fetch resources": '"$ref" or "$schema" names another document, and none is fetched',
}


def schema_problems(generation: Generation) -> Iterator[Problem]:
    """Yields a problem if `generation.json_schema` cannot be enforced."""
    cause = why_unenforceable(generation.json_schema) if generation.json_schema else None
    if cause:
        yield Problem(f"{cause}.", key=KEY, subject="The JSON schema")


def grammar_conflicts(generation: Generation, feature: str, special_tokens: Collection[str]) -> Iterator[Problem]:
    """Yields a problem for each setting that cannot be combined with a grammar. `feature` is what needs the grammar."""
    reasons = {
        "ignore_eos": "nothing may follow a whole answer",
        "num_beams": "beam search follows no grammar",
    }
    # A stop string that is a special token acts as an end token, which the grammar allows only after a whole answer.
    if any(stop not in special_tokens for stop in generation.stop):
        reasons["stop"] = "a stop string could end the answer inside the JSON"

    defaults = Generation()
    for name, reason in reasons.items():
        value = getattr(generation, name)
        default = getattr(defaults, name)
        if value != default:
            key = f"generation.{name}"
            yield Problem(f"cannot be combined with {feature}: {reason}", [{key: default}], key=key, value=value)


@lru_cache(maxsize=64)  # an application sends the same few schemas with every request
def why_unenforceable(schema_json: str) -> str | None:
    """Returns why no grammar can enforce the schema, in words that follow the schema's name, or None if one can."""
    schema = json.loads(schema_json)
    if _nesting_depth(schema) > _MAX_DEPTH:
        return f"is nested over {_MAX_DEPTH} levels deep. Flatten it with $defs"

    keys = schema.keys()
    wrappers = [key for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]
    if wrappers and not _STRUCTURAL_KEYWORDS & keys:
        return f'would allow any JSON, since "{wrappers[0]}" is no keyword. Give only what is under "{wrappers[0]}"'
    if keys - {"title", "description"} and not _KEYWORDS & keys:
        return 'has no keyword, such as "type" or "properties", and would allow any JSON. Give a schema, not an example'

    cause = _find_unenforced_keyword(schema) or _compile_error(schema)
    if cause:
        return f"cannot be enforced: {cause}. Remove or simplify that part"
    return None


def llguidance_cause(error: str) -> str:
    """Returns the cause in an llguidance error, without the position and the quoted grammar."""
    cause = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", error)
    return re.split(r"\n *\d+ \||\n *while processing", cause)[0]


def shorten_cause(cause: str) -> str:
    """Returns an llguidance cause on one line and without its full stop, to go inside a message."""
    return shorten(cause, _MAX_CAUSE_CHARS).rstrip(".")


def _compile_error(schema: dict[str, Any]) -> str | None:
    """Returns why llguidance cannot compile the schema, or None if it can."""
    error = LLMatcher.validate_grammar(schema_grammar(schema))
    if not error:
        return None
    cause = llguidance_cause(error)
    for fragment, our_cause in _CAUSE_BY_ERROR_FRAGMENT.items():
        if fragment in cause:
            return our_cause
    return shorten_cause(re.sub(r"Unimplemented keys: \[(.*?)\]", r"it uses \1", cause))


def _find_unenforced_keyword(schema: dict[str, Any]) -> str | None:
    """Returns a cause that names a keyword, at any depth, that llguidance accepts but cannot enforce, or else None."""
    for value in _walk(schema):
        cause = _unenforced_keyword_in(value) if isinstance(value, dict) else None
        if cause:
            return cause
    return None


def _unenforced_keyword_in(subschema: dict[str, Any]) -> str | None:
    """Returns a cause that names a keyword of this object that llguidance accepts but cannot enforce, or else None."""
    required = subschema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    properties = subschema.get("properties")
    property_names = list(properties) if isinstance(properties, dict) else []

    if len(property_names) - num_required > _MAX_OPTIONAL_PROPERTIES:
        return f'"properties" has over {_MAX_OPTIONAL_PROPERTIES} that are not "required"'
    if _is_number_above(subschema.get("minProperties"), max(1, num_required)):
        return '"minProperties" is above the number that are required, and a repeated key would count twice'
    for keyword in ("const", "enum"):
        if any(isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER for value in _walk(subschema.get(keyword))):
            return f'"{keyword}" has a whole number above 2^53, which would be rounded'
    if re.search(r"[\x00-\x1f\x7f]", "".join(property_names)):
        return 'a name in "properties" has a control character, which JSON can spell in several ways'
    for keyword in ("minItems", "maxItems", "maxProperties"):
        is_large = _is_number_above(subschema.get(keyword), _MAX_ITEMS_BEFORE_LLGUIDANCE_1)
        if is_large and version("llguidance").startswith("0."):
            limit = _MAX_ITEMS_BEFORE_LLGUIDANCE_1
            return f'"{keyword}" is above {limit:,}, for which this old llguidance would run out of memory'
    return None


def _is_number_above(value: Any, limit: int) -> bool:
    return isinstance(value, int | float) and value > limit


def _nesting_depth(value: Any) -> int:
    """Returns the number of levels in a JSON value. It does not recurse, since the value may be too deep for that."""
    depth = 0
    level = [value]
    while level:
        depth += 1
        level = [child for parent in level for child in _children(parent)]
    return depth


def _walk(value: Any) -> Iterator[Any]:
    """Yields a JSON value and every value inside it."""
    yield value
    for child in _children(value):
        yield from _walk(child)


def _children(value: Any) -> Iterable[Any]:
    """Returns the values of a JSON object or the items of a list. A scalar has none."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()
