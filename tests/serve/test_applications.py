"""Schemas and tools on a real engine with random weights, through the official client and the Agents SDK."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import openai
import pytest
import transformers

from tests import agent, servers
from tests.agent import Forecast
from tests.hosts import wait_for

pytestmark = [pytest.mark.long, servers.LEGACY_COMPLETIONS]

HELLO = [{"role": "user", "content": "Will it rain?"}]
SCHEMA = Forecast.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
TOOLS = [openai.pydantic_function_tool(Forecast, name=name) for name in ("report", "warn")]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return agent.tool_model(llama, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("applications"), servers.environment(tmp_path_factory)
    # A server's own stop strings must not reach into a client's JSON.
    with servers.serving(model.override, "generation.stop=city", folder=folder, env=env) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.where["url"], api_key="none", max_retries=0) as client:
        yield client


def test_a_schema_is_followed_on_every_route_streamed_or_not(client):
    parsed = (
        client.chat.completions.parse(model="m", messages=HELLO, response_format=Forecast).choices[0].message.parsed
    )
    assert isinstance(parsed, Forecast)
    with client.chat.completions.stream(model="m", messages=HELLO, response_format=Forecast) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert client.responses.parse(model="m", input=HELLO, text_format=Forecast).output_parsed == parsed
    with client.responses.stream(model="m", input=HELLO[0]["content"], text_format=Forecast) as stream:
        assert stream.get_final_response().output_parsed == parsed
    plain = client.completions.create(model="m", prompt="a", extra_body={"response_format": FORMAT})
    jsonschema.validate(json.loads(plain.choices[0].text), SCHEMA)


def test_sampled_answers_validate_in_a_batch_with_a_free_one(client, model):
    with ThreadPoolExecutor() as pool:
        free = {"max_tokens": 80, "stop": [], "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        neighbour = pool.submit(client.completions.create, model="m", prompt=[1, 9], **free)
        answer = client.chat.completions.create(
            model="m", messages=HELLO, response_format=FORMAT, n=6, temperature=5, seed=1
        )
    forecasts = {Forecast.model_validate_json(choice.message.content).model_dump_json() for choice in answer.choices}
    assert (len(forecasts) > 1, {choice.finish_reason for choice in answer.choices}) == (True, {"stop"})
    assert tuple(neighbour.result().choices[0].token_ids) == model.generate([1, 9], 80, eos_token_id=None)


def test_a_json_object_is_one(client, model):
    words = transformers.AutoTokenizer.from_pretrained(model.path)
    hasty = {words.convert_tokens_to_ids(mark): bias for mark, bias in (("}", 100), ('"', 50))}
    asked = {"response_format": {"type": "json_object"}, "logit_bias": hasty}
    (choice,) = client.chat.completions.create(model="m", messages=HELLO, **asked).choices
    assert (type(json.loads(choice.message.content)), choice.finish_reason) == (dict, "stop")


@pytest.mark.parametrize("name", ["report", "warn"])
def test_a_named_call_fits_its_schema_and_goes_back_into_the_template(client, model, name):
    asked = {"model": "m", "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}}
    asked["parallel_tool_calls"] = False
    (choice,) = client.chat.completions.parse(messages=HELLO, **asked).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, name)
    assert isinstance(call.function.parsed_arguments, Forecast)
    with client.chat.completions.stream(messages=HELLO, **asked) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    function = {"name": name, "arguments": json.loads(call.function.arguments)}
    meant = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}, result]
    words = transformers.AutoTokenizer.from_pretrained(model.path)
    expected = words.apply_chat_template(meant, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    for said in (choice.message, streamed.model_dump()):
        answer = client.chat.completions.create(
            model="m", messages=[*HELLO, said, result], tools=TOOLS, max_tokens=1, extra_body={"return_token_ids": True}
        )
        assert words.decode(answer.choices[0].prompt_token_ids) == expected


def test_a_call_that_is_cut_says_so(client):
    asked = {"model": "m", "tool_choice": "required"}
    (choice,) = client.chat.completions.create(messages=HELLO, tools=TOOLS, max_tokens=55, **asked).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    response = client.responses.create(input=HELLO, tools=flat, max_output_tokens=55, **asked)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", agent.ROUTES)
def test_an_agent_completes_a_tool_call(server, route, stream):
    agent.assert_an_agent_calls_its_tool(server.where["url"], route, stream=stream)


@pytest.mark.parametrize("layout", ["parallel=tp2 speculate=ngram", "parallel=pp2 speculate=self", "parallel.dp=2"])
def test_any_layout_and_speculation_give_the_same_answers_alone_and_in_a_mixed_batch(server, model, layout):
    repeating = {"type": "array", "items": SCHEMA, "minItems": 4, "maxItems": 4}  # so that guesses are right
    bodies = [
        {"response_format": {"type": "json_schema", "schema": repeating}},
        {"response_format": FORMAT, "temperature": 3, "seed": 1, "min_p": 0.05, "presence_penalty": 1},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "frequency_penalty": 0.5},
        {"max_tokens": 40, "stop": [], "logit_bias": {"9": 3}},
    ]

    def ask(where, body):
        answer = where.post("/v1/chat/completions", messages=HELLO, return_token_ids=True, **body).json()
        usages.append(answer["usage"])
        return answer["choices"][0]["token_ids"], answer["choices"][0]["finish_reason"]

    usages = []
    expected = [ask(server, body) for body in bodies]
    assert [reason for _, reason in expected[:3]] == ["stop", "stop", "tool_calls"]
    usages.clear()
    with servers.serving(model.override, *layout.split()) as other, ThreadPoolExecutor() as clients:
        assert [ask(other, body) for body in bodies] == expected
        assert list(clients.map(partial(ask, other), bodies * 2)) == expected * 2
        wait_for(lambda: len(other.access_log()) == len(usages))
        counters = other.metrics()
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert counters["pipeline_cached_tokens_total"] == cached > 0
    assert counters["pipeline_output_tokens_total"] == sum(usage["completion_tokens"] for usage in usages)
    guessed, accepted = (counters[f"pipeline_{name}_tokens_total"] for name in ("guessed", "accepted"))
    assert 0 < accepted <= guessed if "speculate" in layout else guessed == 0
