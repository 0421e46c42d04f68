"""Schemas as pydantic and zod write them are enforced, and their answers pass pydantic's own validation."""

import datetime
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from pipeline.requests.schemas import why_unenforceable
from pipeline.runtime.constraints import llguidance_tokenizer, schema_grammar
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny
from tests.runtime.test_constraints import answer, words


def allows(schema, value):
    tokens = llguidance_tokenizer(words("bytes"), tiny.VOCAB + 5)
    matcher = LLMatcher(tokens, schema_grammar(schema), log_level=0)
    return matcher.consume_tokens(tokens.tokenize_str(json.dumps(value))) and matcher.is_accepting()


def is_valid(kind, value):
    try:
        TypeAdapter(kind).validate_json(json.dumps(value))
    except ValidationError:
        return False
    return True


def random_answers(schema, count):
    assert why_unenforceable(json.dumps(schema)) is None
    settings = (Generation(400, seed=seed, json_schema=json.dumps(schema)) for seed in range(count))
    answers = [answer(GenerateRequest((1,), each), words("bytes")) for each in settings]
    assert {each.finish_reason for each in answers} == {"stop"}
    return [each.text for each in answers]


def test_a_date_is_allowed_exactly_where_the_calendar_has_it():
    years = (0, 1, 4, 100, 400, 1900, 1996, 2000, 2023, 2024, 2100, 9999)
    days = ("01-00", "01-31", "02-01", "02-19", "02-28", "02-29", "02-30", "04-31", "12-31", "13-01")
    for kind, time in ((datetime.date | None, ""), (datetime.datetime, "T23:59:59Z")):
        schema, texts = TypeAdapter(kind).json_schema(), [f"{year:04}-{day}{time}" for year in years for day in days]
        assert [text for text in texts if allows(schema, text)] == [text for text in texts if is_valid(kind, text)]


@pytest.mark.parametrize("kind", [datetime.datetime, datetime.time, datetime.timedelta])
def test_random_times_pass_pydantic(kind):
    adapter = TypeAdapter(kind)
    assert len({adapter.validate_json(text) for text in random_answers(adapter.json_schema(), 25)}) > 20


def test_a_format_keeps_what_stands_beside_it():
    schema = {"type": ["string", "null"], "format": "date", "pattern": "^20"}
    values = ("2024-02-29", None, "1996-02-29", "2023-02-29")
    assert [allows(schema, value) for value in values] == [True, True, False, False]


def test_data_that_looks_like_a_schema_is_left_alone():
    data = {"format": "date", "uniqueItems": False, "maximum": 1}
    assert allows({"const": data}, data)
    named = {"type": "object", "properties": {"propertyNames": {"type": "string"}}, "required": ["propertyNames"]}
    assert (allows(named, {"propertyNames": "a"}), allows(named, {"propertyNames": 1})) == (True, False)


def test_a_keyword_that_rules_nothing_out_is_accepted():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    schema = {"type": "array", "uniqueItems": False, "items": record}
    assert why_unenforceable(json.dumps(schema)) is None
    assert (allows(schema, [{"a": 1}, {"a": 1}]), allows(schema, [{"a": "b"}])) == (True, False)
    assert "propertyNames" in why_unenforceable(
        json.dumps(record | {"propertyNames": {"type": "string", "maxLength": 1}})
    )


class BlackCat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "hound"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Annotated[BlackCat | WhiteCat, Field(discriminator="colour")] | Dog, Field(discriminator="kind")]


def test_a_tagged_union_with_default_tags_is_enforced():
    adapter = TypeAdapter(Pet)
    answers = random_answers(schema := adapter.json_schema(), 25)
    assert {type(adapter.validate_json(text)) for text in answers} == {BlackCat, WhiteCat, Dog}
    for text in answers:
        jsonschema.validate(json.loads(text), schema)


def test_a_union_whose_tags_overlap_is_still_refused():
    cases = [{"type": "object", "properties": {"kind": {"enum": tags}}} for tags in (["a", "b"], ["b", "c"])]
    assert "overlap" in why_unenforceable(json.dumps({"oneOf": cases, "discriminator": {"propertyName": "kind"}}))
