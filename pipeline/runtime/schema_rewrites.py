"""Rewrites a JSON schema where llguidance would refuse it needlessly, or would allow an answer that breaks it.

Every answer to the rewritten schema is valid under the original.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_EXACT_INTEGER = 2**53  # the largest whole number up to which a double holds every one
# For each keyword that bounds a number, the direction in which the bound gets tighter.
_TIGHTENING_DIRECTIONS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_DATA_KEYWORDS = ("const", "enum", "default", "examples", "discriminator")  # their values are not schemas
# The values of these keywords map names to schemas.
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ANNOTATIONS = ("title", "description", "$comment")
# llguidance refuses these keywords whatever they say, though with these values they rule nothing out.
_NO_OP_VALUES: dict[str, list[Any]] = {
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}],
    "uniqueItems": [False],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
}

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"  # a two-digit multiple, other than 00
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DATE = f"(?:{_YEAR}-(?:(?:0[13-9]|1[0-2])-[0-9]{{2}}|02-(?:[01][0-9]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
# llguidance's own patterns allow the year 0, February 29 of any year, a 60th second in any minute, and durations
# that overflow their readers. These apply on top of them.
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}",
    "date-time": f"^{_DATE}[tT]{_TIME}",
    "duration": "^P(?:T?[0-9]{1,6}[YMWDHS])+$",
}


def rewrite_schema(schema: Schema) -> Schema:
    """Returns a rewritten copy of a schema, for llguidance to compile in its place."""
    root: Schema = json.loads(json.dumps(schema))
    for subschema in list(_subschemas(root)):
        _tighten_bounds(subschema)
        _tighten_format(subschema)
        _drop_no_op_keywords(subschema)
        _require_tag(subschema, root)
    return root


def _subschemas(value: Any) -> Iterator[Schema]:
    """Yields a schema and all those within it, even under unknown keywords, since a `$ref` may point there."""
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, inner in value.items():
            if keyword in _MAP_KEYWORDS and isinstance(inner, dict):
                yield from _subschemas(list(inner.values()))
            elif keyword not in _DATA_KEYWORDS:
                yield from _subschemas(inner)


def _tighten_bounds(schema: Schema) -> None:
    """Moves huge integer bounds inwards. llguidance holds doubles, and would round 2**63 - 1 outwards."""
    for name, direction in _TIGHTENING_DIRECTIONS.items():
        bound = schema.get(name)
        if type(bound) is int and abs(bound) > MAX_EXACT_INTEGER:
            schema[name] = bound + direction * (abs(bound) >> 50)


def _tighten_format(schema: Schema) -> None:
    """Adds a stricter pattern to a schema whose `format` llguidance checks too loosely."""
    pattern = _FORMAT_PATTERNS.get(str(schema.get("format")))
    others = schema.get("allOf", [])
    if pattern and isinstance(others, list):
        schema["allOf"] = [*others, {"pattern": pattern}]


def _drop_no_op_keywords(schema: Schema) -> None:
    """Removes the keywords that llguidance refuses, where their values rule nothing out."""
    for keyword in _NO_OP_VALUES.keys() & schema.keys():
        value = schema[keyword]
        if isinstance(value, dict) and keyword == "propertyNames":
            value = {name: inner for name, inner in value.items() if name not in _ANNOTATIONS}
        if value in _NO_OP_VALUES[keyword]:
            del schema[keyword]


def _require_tag(union: Schema, root: Schema) -> None:
    """Makes every case of a tagged union write its tag, which pydantic leaves optional where it has a default.

    Cases with different tags cannot overlap, so `oneOf` is then changed to the `anyOf` that llguidance supports.
    If the tags are not distinct, the only change is that `discriminator` is removed, as it is in either case.
    """
    discriminator = union.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    keyword = "oneOf" if "oneOf" in union else "anyOf"
    if not (isinstance(tag, str) and isinstance(union.get(keyword), list)):
        return
    del union["discriminator"]  # llguidance cannot follow a recursive union that has a keyword unknown to it
    cases = [_alternatives(case, root) for case in union[keyword]]
    if not _have_distinct_tags(cases, tag, root):
        return
    for case in cases:
        for alternative in case:
            required = alternative.setdefault("required", [])
            if isinstance(required, list) and tag not in required:
                required.append(tag)
    if "anyOf" not in union:
        union["anyOf"] = union.pop("oneOf")


def _have_distinct_tags(cases: list[list[Schema]], tag: str, root: Schema) -> bool:
    """Returns whether every case of a union lists its tag's values, and no two cases have a value in common."""
    seen_values: set[Any] = set()
    for case in cases:
        values_by_alternative = [_tag_values(alternative, tag, root) for alternative in case]
        if not (values_by_alternative and all(values_by_alternative)):
            return False
        case_values = set[Any]().union(*values_by_alternative)
        if case_values & seen_values:
            return False
        seen_values |= case_values
    return True


def _alternatives(case: Any, root: Schema) -> list[Schema]:
    """Returns the schemas that one case of a union stands for: several, if it is a union itself."""
    found = []
    pending = [case]
    seen = set()
    while pending:
        schema = _resolve_ref(pending.pop(), root)
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        inner = schema.get("oneOf", schema.get("anyOf"))
        if isinstance(inner, list):
            pending += inner
        else:
            found.append(schema)
    return found


def _tag_values(schema: Schema, tag: str, root: Schema) -> list[Any]:
    """Returns the values that an object's tag can have, or [] if the schema does not list them."""
    properties = schema.get("properties")
    if schema.get("type") != "object" or not isinstance(properties, dict):
        return []
    field = _resolve_ref(properties.get(tag), root)
    values: Any = [field["const"]] if "const" in field else field.get("enum")
    is_listed = isinstance(values, list) and not any(isinstance(value, list | dict) for value in values)
    return values if is_listed else []


def _resolve_ref(schema: Any, root: Schema) -> Schema:
    """Returns what a `$ref` within the document points to, or else the schema itself. A non-object gives {}."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if isinstance(reference, str) and reference.startswith("#/"):
        schema = root
        for name in unquote(reference).split("/")[1:]:
            key = name.replace("~1", "/").replace("~0", "~")  # JSON Pointer's escapes
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}
