"""Reasoning, text and calls in both routes' forms. No random model says such things, so the engine reads a script."""

import json

import openai
import pytest
import requests
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from pipeline.errors import Failed
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.work import GenerateOutput, PartialOutput
from tests import tiny
from tests.hosts import wait_for
from tests.serve import scripted

EVENT = TypeAdapter(ResponseStreamEvent)
HELLO = [{"role": "user", "content": "Hello"}]
FUNCTIONS = [{"name": name, "parameters": {"type": "object"}, "strict": False} for name in "fg"]
NESTED = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT = [{"type": "function", **function} for function in FUNCTIONS]
CALLS = [("f", '{"x": "}é</tool_call>"}'), ("g", '{"y":  [1.50]}')]
SCRIPT = "Two 🦜 then.\n</think>\n\nLet me see." + "".join(
    f'\n<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>' for name, arguments in CALLS
)


class Scripted:
    """An engine that says `script`, `step` tokens at a time."""

    def __init__(self, words):
        self.words, self.script, self.step, self.fails = words, SCRIPT, 1, False

    def submit(self, request, sink):
        self.prompt = self.words.decode(request.token_ids, skip_special=False)
        tokens = (*self.words.encode(self.script, add_special_tokens=False), tiny.EOS)
        for at in range(0, len(tokens) - self.step, self.step) if request.stream else ():
            sink(PartialOutput(tokens[at : at + self.step]))
        text = StopChecker(request, [tiny.EOS], self.words).text(tokens)
        answer = GenerateOutput(tokens, text, "stop", (), cached_tokens=5, num_draft_tokens=7, num_accepted_tokens=3)
        sink(Failed("A rank died.") if self.fails else answer)
        return 0

    def cancel(self, ticket):
        pass


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    with scripted.serving(llama, tmp_path_factory.mktemp("turns"), lambda _, words: Scripted(words)) as served:
        yield served


@pytest.fixture
def engine(served):
    served[0].__init__(served[0].words)
    return served[0]


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=served[1], api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("step", [None, 1, 7, 500])
def test_a_chat_has_reasoning_text_and_calls_however_it_is_cut(engine, client, step):
    asked = {"model": "m", "messages": HELLO, "tools": NESTED, "reasoning_effort": "low", "n": 2}
    if step:
        engine.step = step
        with client.chat.completions.stream(**asked) as stream:
            answer = stream.get_final_completion()
    else:
        answer = client.chat.completions.create(**asked)
    for choice in answer.choices:
        said = choice.message
        assert (said.reasoning_content, said.content, choice.finish_reason) == (
            "Two 🦜 then.",
            "Let me see.",
            "tool_calls",
        )
        assert [(call.function.name, call.function.arguments) for call in said.tool_calls] == CALLS
    ids = {call.id for choice in answer.choices for call in choice.message.tool_calls}
    assert [len(each) for each in ids] == [9] * 4


@pytest.mark.parametrize("step", [1, 7, 500])
def test_a_responses_events_are_valid_and_add_up_to_the_whole(engine, client, step):
    def said(response):
        reasoning, message, *calls = response.output
        return reasoning.content[0].text, message.content[0].text, [(call.name, call.arguments) for call in calls]

    engine.step, asked = step, {"model": "m", "input": "Hello", "tools": FLAT, "reasoning": {"effort": "low"}}
    whole = Response.model_validate(client.responses.with_raw_response.create(**asked).http_response.json())
    with client.responses.stream(**asked) as stream:
        assert said(stream.get_final_response()) == said(whole) == ("Two 🦜 then.", "Let me see.", CALLS)

    lines = requests.post(f"{client.base_url}responses", json=asked | {"stream": True}).content.splitlines()
    events = [EVENT.validate_json(line.removeprefix(b"data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event.type}".encode() for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(event.delta for event in deltas if event.output_index == place) for place in range(4)]
    assert texts == ["Two 🦜 then.", "Let me see.", *(arguments for _, arguments in CALLS)]
    assert (events[-1].type, events[-1].response.usage) == ("response.completed", whole.usage)
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens


def test_a_history_gives_one_prompt_on_both_routes(engine, client):
    first = client.responses.create(model="m", input=HELLO, tools=FLAT, reasoning={"effort": "low"})
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": c.name * 2} for c in first.output[2:]]
    client.responses.create(model="m", instructions="Be brief.", input=[*HELLO, *first.output, *results])
    from_items = engine.prompt

    (choice,) = client.chat.completions.create(model="m", messages=HELLO, tools=NESTED, reasoning_effort="low").choices
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": c.function.name * 2} for c in choice.message.tool_calls
    ]
    system = {"role": "system", "content": "Be brief."}
    client.chat.completions.create(model="m", messages=[system, *HELLO, choice.message, *results])
    assert engine.prompt == from_items
    assert (from_items.count("<assistant>"), from_items.count("<tool_call>")) == (2, 2)
    assert "<think>\nTwo 🦜 then.\n</think>" in from_items
    assert from_items.endswith("<tool>ff</s><tool>gg</s><assistant>")


def test_with_no_tool_to_call_a_call_is_text(engine, client):
    engine.script = SCRIPT[SCRIPT.index("<tool_call>") :]
    for asked in ({}, {"tools": NESTED, "tool_choice": "none"}):
        (choice,) = client.chat.completions.create(model="m", messages=HELLO, **asked).choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
            engine.script,
            None,
            "stop",
        )


def test_what_the_agents_sdk_sends_by_default_is_taken(engine, client):
    engine.script = ""
    unbidden = {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}, "tools": [], "include": []}
    response = client.responses.create(model="m", input="Hello", store=True, metadata={"a": "b"}, **unbidden)
    assert (engine.prompt, response.metadata) == ("<s><user>Hello</s><assistant>", {"a": "b"})
    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


def test_cached_and_guessed_tokens_are_reported(engine, client):
    def counters():
        lines = requests.get(str(client.base_url).replace("v1/", "metrics")).text.splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines)
        return [float(values[f"pipeline_{name}_tokens_total"]) for name in ("cached", "guessed", "accepted")]

    cached, guessed, accepted = counters()
    assert client.chat.completions.create(model="m", messages=HELLO, n=2).usage.prompt_tokens_details.cached_tokens == 5
    assert client.responses.create(model="m", input="Hello").usage.input_tokens_details.cached_tokens == 5
    wait_for(lambda: counters() == [cached + 2 * 5, guessed + 3 * 7, accepted + 3 * 3], seconds=20)


def test_a_response_that_fails_midway_says_so(engine, client):
    engine.fails = True
    *_, last = client.responses.create(model="m", input="Hello", stream=True)
    assert (last.type, last.response.status, last.response.error.code) == ("response.failed", "failed", "server_error")


UNIQUE = {"type": "array", "uniqueItems": True}
OBJECT = {"type": "json_object"}


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}}, "response_format", "uniqueI"),
        ({"response_format": {"type": "json_schema", "schema": {"type": 1}}}, "response_format", "JSON schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "xml"),
        ({"response_format": OBJECT, "ignore_eos": True}, "ignore_eos", "JSON schema"),
        ({"tools": [{"type": "custom"}]}, "tools", "function"),
        ({"tool_choice": "required"}, "tool_choice", "tools"),
        ({"tools": NESTED, "tool_choice": {"type": "function", "name": "h"}}, "tool_choice", "h"),
        ({"input": "a", "text": {"format": {"type": "json_schema", "schema": UNIQUE}}}, "text.format", "uniqueItems"),
        ({"input": "a", "previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "whole conversation"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id", "missing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": ""}, "input", "empty"),
        ({"input": "a", "truncation": "auto"}, "truncation", '"disabled"'),
        ({"input": "a", "include": ["message.output_text.logprobs"]}, "include", "chat"),
        ({"input": "a", "max_output_tokens": 10**6}, "max_output_tokens", "max_output_tokens="),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(served, body, param, said):
    route, usual = ("responses", {}) if "input" in body else ("chat/completions", {"messages": HELLO})
    response = requests.post(f"{served[1]}/{route}", json=usual | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], said in error["message"]) == (400, param, True), json.dumps(error)
