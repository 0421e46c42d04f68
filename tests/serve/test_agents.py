"""The requests that agents and vLLM's clients send, on the real endpoint and sampler with a scripted model."""

import asyncio
import json
import re

import agents
import openai
import pytest
import requests

from pipeline.spec.work import LOCAL_OWNER
from tests.serve import scripted

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {"completions": {"prompt": "Hello"}, "chat/completions": {"messages": HELLO}, "responses": {"input": "Hello"}}
THOUGHT = "I must not write Result: myself."
LOOKUP = {"type": "function", "name": "lookup", "description": "Finds one.", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    with scripted.serving(llama, tmp_path_factory.mktemp("agents")) as served:
        yield served


@pytest.fixture
def engine(served):
    served[0].scripts.clear()
    served[0].requests.clear()
    return served[0]


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=served[1], api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def post(served):
    def post(route="chat/completions", **body):
        return requests.post(f"{served[1]}/{route}", json=ROUTES[route] | body, timeout=60)

    return post


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def test_each_way_of_naming_a_client_gives_its_own_cache_owner_on_every_route(engine, post):
    named = [{name: "a"} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt")]
    named += [{"user": LOCAL_OWNER}, {"user": "ab"}, {"user": "a", "cache_salt": "b"}, {"user": "b", "cache_salt": "a"}]
    by_route = set()
    for route in ROUTES:
        engine.requests.clear()
        for fields in ({}, {"user": "", "cache_salt": None}, *named):
            assert post(route, **fields).ok
        by_route.add(tuple(request.cache_owner for request in engine.requests))
    ((nobody, empty, *owners),) = by_route
    assert (nobody, empty) == (None, None)
    assert len(set(owners) - {None, LOCAL_OWNER}) == len(named)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_in_the_reasoning_leaves_the_answer(engine, client, stream, keep):
    engine.scripts += [f"<think>{THOUGHT}</think>Four.\nResult: five"] * 2
    more = {"stop": ["Result:"], "include_stop_str_in_output": keep}
    asked = {"model": "m", "extra_body": more}
    if stream:
        with client.chat.completions.stream(messages=HELLO, **asked) as chunks:
            (choice,) = chunks.get_final_completion().choices
        with client.responses.stream(input="Hello", **asked) as events:
            response = events.get_final_response()
    else:
        (choice,) = client.chat.completions.create(messages=HELLO, **asked).choices
        response = client.responses.create(input="Hello", **asked)
    content = "Four.\nResult:" if keep else "Four.\n"
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, content)
    assert (choice.finish_reason, response.output_text) == ("stop", content)


def test_a_call_in_unclosed_reasoning_reaches_the_client(engine, post):
    engine.scripts.append("<think>Look it up.\n" + call("lookup", {"id": 7}))
    (choice,) = post(tools=[LOOKUP]).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "Look it up.")
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "lookup", "arguments": '{"id": 7}'}


@pytest.mark.parametrize("stop", [["</s>"], ["Observation:", "}"]])
def test_a_stop_string_never_cuts_structured_output(engine, post, stop):
    engine.scripts.append(json.dumps(wanted := {"code": "Observation: {}"}))
    (choice,) = post(response_format={"type": "json_object"}, stop=stop).json()["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (wanted, "stop")


def test_a_required_call_may_have_a_record_among_its_arguments(engine, post):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    engine.scripts.append(call("lookup", wanted := {"by": {"id": 7}}))
    tool = LOOKUP | {"parameters": {"type": "object", "properties": {"by": record}}}
    (made,) = post(tools=[tool], tool_choice="required").json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == wanted


def test_the_agents_sdk_calls_a_function_in_a_namespace(engine, served):
    def tools_of(namespace):
        def lookup(key: int) -> str:
            return f"{namespace} has {key}"

        return agents.tool_namespace(name=namespace, description="Our books.", tools=[agents.function_tool(lookup)])

    async def run():
        async with openai.AsyncOpenAI(base_url=served[1], api_key="none", max_retries=0) as client:
            model, tools = agents.OpenAIResponsesModel("m", client), [*tools_of("crm"), *tools_of("billing")]
            settings = agents.ModelSettings(extra_body={"client_metadata": {"turn": "1"}})
            return await agents.Runner.run(agents.Agent("A", model=model, tools=tools, model_settings=settings), "Hi")

    engine.scripts += [call("billing.lookup", {"key": 7}), "Found."]
    assert asyncio.run(run()).final_output == "Found."
    assert engine.prompt.endswith(call("billing.lookup", {"key": 7}) + "</s><tool>billing has 7</s><assistant>")
    assert engine.prompt.count("Our books.") == 2


GUIDES = [
    ("choice", ["yes 🦜", 'a "no"'], r'yes 🦜|a "no"'),
    ("regex", r"^[0-9]{2}/[a-c]$", r"[0-9]{2}/[a-c]"),
    ("grammar", 'root ::= "(" digit ")"\ndigit ::= [0-9]', r"\([0-9]\)"),
    ("grammar", 'start: "a" ("b" | "c")', "a[bc]"),
    ("json", {"type": "boolean"}, "true|false"),
    ("json", '{"enum": [1, 2]}', "1|2"),
]


@pytest.mark.parametrize(("kind", "guide", "pattern"), GUIDES)
def test_a_guide_holds_the_answer_in_both_of_its_spellings(engine, post, kind, guide, pattern):
    for fields in ({"structured_outputs": {kind: guide}}, {f"guided_{kind}": guide}):
        engine.scripts += ["Certainly!", f"<think>{THOUGHT}</think>Certainly!"]
        (plain,) = post("completions", response_format={"type": "text"}, **fields).json()["choices"]
        engine.scripts[0] = engine.scripts[0].removeprefix("<think>")
        (chat,) = post(reasoning_effort="low", stop="Result:", **fields).json()["choices"]
        assert re.fullmatch(pattern, plain["text"])
        assert re.fullmatch(pattern, chat["message"]["content"])
        assert (chat["message"]["reasoning_content"], chat["finish_reason"]) == (THOUGHT, "stop")


def test_min_tokens_passes_over_the_stop_strings_within_it(engine, post):
    script = "1,2,3,4,5"
    assert len(engine.words.encode(script, add_special_tokens=False)) == len(script)
    engine.scripts += [script] * 3
    texts = [post("completions", stop=",", min_tokens=least).json()["choices"][0]["text"] for least in (1, 2, 5)]
    assert texts == ["1", "1,2", "1,2,3"]


def test_a_priority_reaches_the_engine_on_every_route(engine, post):
    assert all(post(route, priority=-3).ok for route in ROUTES)
    assert [request.priority for request in engine.requests] == [-3] * 3


def test_a_continued_message_goes_on_with_its_reasoning(engine, post):
    engine.scripts.append("2 is 4.</think>Four.")
    begun = {"role": "assistant", "content": "<think>" + "Let me see. " * 9 + "2 and"}
    message = post(messages=[*HELLO, begun], continue_final_message=True).json()["choices"][0]["message"]
    assert engine.prompt.endswith(begun["content"])
    assert (message["reasoning_content"], message["content"]) == ("2 is 4.", "Four.")


def test_every_chunk_can_have_its_choices_usage(engine, post):
    engine.scripts += ["123", "12345"]
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = post("completions", n=2, stream=True, stream_options=options).text.split("\n\n")[:-2]
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    counts = [[c["usage"]["completion_tokens"] for c in chunks if c["choices"][0]["index"] == n] for n in (0, 1)]
    assert (counts, last["usage"]["completion_tokens"]) == ([[1, 2, 3, 4], [1, 2, 3, 4, 5, 6]], 10)
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {len(engine.requests[0].token_ids)}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"min_tokens": 10**6}, "min_tokens"),
        ({"min_tokens": 2, "guided_choice": ["a"]}, "min_tokens"),
        ({"min_tokens": 2, "response_format": {"type": "json_object"}}, "min_tokens"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "(?=a)b"}, "guided_regex"),
        ({"guided_grammar": "root = 1"}, "guided_grammar"),
        ({"guided_grammar": "start: <|absent|>"}, "guided_grammar"),
        ({"guided_json": "schema.json"}, "guided_json"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice"),
        ({"guided_choice": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(post, body, param):
    response = post(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text
