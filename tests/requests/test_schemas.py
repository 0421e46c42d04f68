"""`generation.json_schema`, from its file to the answers, the record and the servers."""

import json
from pathlib import Path

import jsonschema
import pytest

import pipeline
from pipeline.api.sweep_plan import plan_sweep
from pipeline.config import settings_of
from pipeline.models import tokenizer
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.tensors import prepare_requests
from tests import tiny
from tests.problems import only_problem
from tests.runtime.test_constraints import SCHEMA as PLAIN

SCHEMA = PLAIN | {"description": "Costs ${price}, or ???. " + "Longer than a file's name. " * 10}
FLAG = {"type": "boolean"}
ASKED = ["generation.json_schema=schema.json", "generation.max_new_tokens=120"]


@pytest.fixture(autouse=True)
def file():
    (path := Path("schema.json")).write_text(json.dumps(SCHEMA, indent=2))
    return path


def assert_valid(rows, schema=SCHEMA):
    assert {row["finish_reason"] for row in rows} == {"stop"}
    for row in rows:
        jsonschema.validate(json.loads(row["text"]), schema)


@pytest.mark.long
def test_a_split_run_is_evaluated_replayed_and_exported_without_its_file(cli, llama, file):
    sampled = ["generation.temperature=1", "generation.min_p=0.01", "generation.logit_bias.7=-100"]
    outcome = cli(
        llama.override,
        *ASKED,
        *sampled,
        "parallel=tp2",
        "evaluate.input_len=4",
        "evaluate.output_len=110",
        "evaluate.requests=2",
        "evaluate.repeats=1",
        "evaluate.warmup=0",
        "prompts.text=Hi",
    )
    assert_valid(rows := outcome.rows)
    metrics = outcome.result["metrics"]
    assert metrics["max_logit_error"] < 1e-3
    assert metrics["output_tokens"] == 110 * metrics["requests"]  # longer than the schema would allow
    assert "generation.json_schema" in outcome.out + outcome.err  # the note that it was timed without
    run = Path("outputs/latest").resolve()
    file.unlink()
    assert [
        row["token_ids"]
        for row in cli(
            "replay", run, "parallel=tp1", "speculate=ngram", "evaluate.speed=false", "evaluate.parity=false"
        ).rows
    ] == [row["token_ids"] for row in rows]
    cli("export", run, "serve.export_dir=export")
    exported = pipeline.plan(["recipe=export/serve.yaml", "engine=export/engine"]).generation
    assert (json.loads(exported.json_schema), exported.logit_bias) == (SCHEMA, {"7": -100})


@pytest.mark.long
def test_load_takes_a_schema_for_each_call(llama):
    Path("flag.json").write_text(json.dumps(FLAG))
    with pipeline.load([llama.override, *ASKED]) as engine:
        jsonschema.validate(json.loads(engine.generate("Hi")[0].text), SCHEMA)
        for given in (FLAG, json.dumps(FLAG), "flag.json", Path("flag.json")):
            assert engine.generate("Hi", json_schema=given)[0].text in ("true", "false")
        (free,) = engine.generate("Hi", json_schema=None, max_new_tokens=8)
        assert free.token_ids == llama.generate(free.prompt_token_ids, 8)


def test_a_recipes_biases_are_changed_one_by_one(llama):
    Path("mine.yaml").write_text("generation: {logit_bias: {5: 1, 6: 2, 7: 3}}")
    words = [llama.override, "recipe=mine.yaml", "generation.logit_bias.5=null", "generation.logit_bias.6=-4"]
    assert pipeline.plan(words).generation.logit_bias == {"6": -4, "7": 3}


def test_a_sweep_has_each_files_content(llama):
    Path("flag.json").write_text(json.dumps(FLAG))
    points = plan_sweep([llama.override, "generation.json_schema=schema.json,flag.json"]).points
    assert [json.loads(point.plan.generation.json_schema) for point in points] == [SCHEMA, FLAG]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_plan(llama, file, encoding):
    clean = pipeline.plan({"model": str(llama.path), "generation": {"json_schema": SCHEMA}}).generation
    file.write_text(json.dumps(SCHEMA, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    assert pipeline.plan([llama.override, ASKED[0]]).generation == clean


@pytest.mark.parametrize(
    ("schema", "facts"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, ['"uniqueItems"']),
        ({"oneOf": [{"type": "number"}, {"minimum": 1}], "x-guidance": {"coerce_one_of": True}}, ['"oneOf"']),
        ({"type": "string", "pattern": "(?=a)"}, ['"pattern"']),
        ({"type": "object", "minProperties": 2}, ['"minProperties"']),
        ({"properties": dict.fromkeys(map(str, range(401)), FLAG)}, ['"properties"', "400"]),
        ({"enum": [[2**53 + 1]]}, ['"enum"', "2^53"]),
        ({"properties": {"a\n": FLAG}}, ['"properties"', "control character"]),
        ({"name": "answer", "schema": FLAG}, ['"schema"']),
        ({"name": "string", "age": "integer"}, ['"type"', '"properties"']),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(refused, llama, file, schema, facts):
    file.write_text(json.dumps(schema))
    problem = only_problem(refused(llama.override, *ASKED), key="generation.json_schema")
    assert all(fact in problem.cause for fact in facts)


@pytest.mark.parametrize(
    ("name", "text", "fact"),
    [
        ("schema.json", '{\n"type": "object",\n}', "line 3"),
        ("schema.json", json.dumps([FLAG]), "JSON object"),
        ("absent.json", "", "No such file"),
    ],
)
def test_a_file_that_holds_no_schema_is_refused(refused, llama, file, name, text, fact):
    file.write_text(text)
    sentence = only_problem(refused(llama.override, f"generation.json_schema={name}")).sentence()
    assert name in sentence
    assert fact in sentence


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("generation.stop=}", {"key": "generation.stop", "fixes": [{"generation.stop": ()}]}),
        ("generation.ignore_eos=true", {"key": "generation.ignore_eos", "fixes": [{"generation.ignore_eos": False}]}),
        ("generation.num_beams=2", {"key": "generation.num_beams", "fixes": [{"generation.num_beams": 1}]}),
        (f"generation.logit_bias.{tiny.VOCAB}=1", {"key": "generation.logit_bias", "limit": tiny.VOCAB - 1}),
        ("generation.logit_bias={the:1}", {"key": "generation.logit_bias", "limit": tiny.VOCAB - 1}),
    ],
)
def test_settings_that_are_refused_beside_a_schema(refused, llama, override, expected):
    only_problem(refused(llama.override, *ASKED, override), **expected)


def test_a_stop_string_that_is_the_end_token_stands_beside_a_schema(llama):
    assert pipeline.plan([llama.override, *ASKED, "generation.stop=</s>"]).generation.stop == ("</s>",)


def test_tritons_clients_get_the_default_or_their_own_but_never_a_file(llama):
    plan = pipeline.plan([llama.override, *ASKED])
    words = tokenizer.from_files(plan.tokenizer_files)
    clients = RequestPreprocessor(plan.engine, plan.generation, settings_of(plan).prompts, words)

    def asked(**inputs):
        rows = {name: [[value]] for name, value in {"text_input": "Hi", **inputs}.items()}
        return prepare_requests(rows, clients, chat=False)[0].generation

    assert json.loads(asked().json_schema) == SCHEMA
    assert json.loads(asked(guided_decoding_guide_type="json").json_schema) == {"type": "object"}
    own = asked(guided_decoding_guide_type="json_schema", guided_decoding_guide=json.dumps(FLAG), presence_penalty=0.5)
    assert (json.loads(own.json_schema), own.presence_penalty) == (FLAG, 0.5)
    with pytest.raises(pipeline.Refused, match="line 1, column 1"):
        asked(guided_decoding_guide_type="json_schema", guided_decoding_guide="schema.json")
    with pytest.raises(pipeline.Refused, match="guided_decoding_guide_type"):
        asked(guided_decoding_guide_type="regex", guided_decoding_guide="a+")
