"""What a template writes is parsed back however it is cut, and what a grammar allows parses to valid calls."""

import json
import re
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from pipeline.backends import get_backend
from pipeline.models import tokenizer
from pipeline.requests.builder import RequestBuilder
from pipeline.requests.messages import read_chat
from pipeline.requests.tools.assistant import Assistant
from pipeline.requests.tools.events import (
    ArgumentsDelta,
    ContentDelta,
    ParsedOutput,
    ToolCall,
    ToolCallStart,
    join_events,
)
from pipeline.requests.validator import Validator
from pipeline.runtime.constraints import GrammarMatcher, llguidance_tokenizer
from pipeline.spec.work import GenerateRequest, Generation, Message, Prompt, PromptRow
from tests import tiny
from tests.problems import only_problem, problems_of
from tests.runtime.test_constraints import SCHEMA, answer
from tests.serve import scripted
from tests.tool_templates import MARKERS, TEMPLATES, template, tokenizer_files

VOCAB = tiny.VOCAB + 5
SPELLINGS = ("plain", "added", "special")
ONE_AT_A_TIME, REASONING = ("llama", "harmony"), ("thinking", "mistral_args", "harmony")
SMALL = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
PARAMETERS = {"get": SMALL, "get_all": SCHEMA, "ping": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in PARAMETERS.items()]
STRICT = [{"type": "function", "name": name, "parameters": each, "strict": True} for name, each in PARAMETERS.items()]
HI = (Message("user", "Hi"),)
HOSTILE = {"x": '}]} </tool_call> [TOOL_CALLS] <|end|> </think> \\" \\ 问', "y": [{"z": []}]}


def validator_of(files, backend_name="onnxruntime"):
    return Validator(get_backend(backend_name), SimpleNamespace(), tokenizer.from_files(files), (tiny.EOS,))


def assistant_of(files, backend_name="onnxruntime"):
    validator = validator_of(files, backend_name)
    return validator.tokenizer, Assistant(validator)


@cache
def files_of(name, spelling):
    markers = MARKERS[name] * (spelling != "plain")
    return tokenizer_files(TEMPLATES[name], markers, special=spelling == "special")


@cache
def model(name, spelling="special"):
    return assistant_of(files_of(name, spelling))


def turn(name, spelling="special", tools=TOOLS, choice=None, parallel=True, prefill="", **settings):
    words, assistant = model(name, spelling)
    offer = assistant.offer(tools, choice, parallel)
    row = offer.add_to_prompt(PromptRow(HI, None, {"prefill": prefill}))
    ids = words.encode_chat(row.prompt, row.chat_template_kwargs)
    return assistant.prepare_turn(GenerateRequest(tuple(ids), Generation(400, **settings)), offer)


def parsed(turn, text):
    """The same at every single cut, and a character at a time."""
    results = set()
    for pieces in [*([text[:cut], text[cut:]] for cut in range(len(text))), text]:
        parser = turn.new_parser()
        events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
        assert all(isinstance(event, ToolCallStart) or event.text for event in events)
        results.add((join_events(events), parser.has_complete_call))
    (result,) = results
    return result


def written(name, **fields):
    """An assistant's message, as the template has the model write it."""
    words, _ = model(name)
    text = words.chat_text((*HI, *read_chat([{"role": "assistant", **fields}], "")), {"add_generation_prompt": False})
    return text.partition("<assistant>")[2].removesuffix("</s>")


def wire(*calls, ids="abcdefgh{}"):
    return [
        {"id": ids.format(n), "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]


def allows(turn, name, spelling, text):
    """Token by token through the mask, as the runtime goes."""
    words, _ = model(name, spelling)
    constraint = GrammarMatcher(turn.request.grammar, llguidance_tokenizer(words, VOCAB), [tiny.EOS])
    spelt = [words.decode([token], skip_special=False) for token in range(VOCAB)]
    while True:
        allowed = np.flatnonzero(np.unpackbits(constraint.allowed(), bitorder="little"))
        if not text:
            return tiny.EOS in allowed
        fitting = [token for token in allowed if spelt[token] and text.startswith(spelt[token])]
        if not fitting:
            return False
        token = max(fitting, key=lambda token: len(spelt[token]))
        constraint.accept_token(int(token))
        text = text.removeprefix(spelt[token])


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_template_writes_is_parsed_back_at_every_cut(name):
    calls = [ToolCall("get", json.dumps(HOSTILE, ensure_ascii=False)), ToolCall("ping", "{}")][
        : 2 - (name in ONE_AT_A_TIME)
    ]
    thought, said = "1 < 2 [so]" * (name in REASONING), "Let me look." * (name not in ONE_AT_A_TIME)
    text = written(name, content=said, reasoning_content=thought, tool_calls=wire(*calls))
    assert parsed(turn(name), text) == (ParsedOutput(said, thought, tuple(calls)), True)

    said = 'It is {"name": "get"} <b> [T] \n\n or <tool_ \n'
    text = written(name, content=said, reasoning_content=thought)
    assert parsed(turn(name), text) == parsed(turn(name, tools=()), text) == (ParsedOutput(said, thought), False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_is_not_whole_and_its_arguments_come_at_once(name):
    text = written(name, tool_calls=wire(("get", '{"x": "a long one"}')))
    cut = text[: text.index(" one")]
    assert turn(name).new_parser().feed(cut) == [ToolCallStart(0, "get"), ArgumentsDelta(0, '{"x": "a long')]
    assert parsed(turn(name), cut) == (ParsedOutput(calls=(ToolCall("get", '{"x": "a long'),)), False)


GET = (ToolCall("get", '{"x":1}'),)


@pytest.mark.parametrize(
    ("name", "text", "reply"),
    [
        ("hermes", '<tool_call>{"arguments":{"x":1},"name":"get"}</tool_call> Done', ParsedOutput("Done", "", GET)),
        ("hermes", '<tool_call>{"name":"get","arguments":"{\\"x\\":1}"}', ParsedOutput(calls=GET)),
        ("hermes", '<tool_call>{"name":"get","arguments":{"x":1}\n</tool_call>', ParsedOutput(calls=GET)),
        ("hermes", '<tool_call>{"name":"ping"}</tool_call>', ParsedOutput(calls=(ToolCall("ping", "{}"),))),
        ("hermes", "Write <tool_call> tags", ParsedOutput("Write <tool_call> tags")),
        ("thinking", "<think>Use <tool_call></think>No <think>", ParsedOutput("No <think>", "Use <tool_call>")),
        ("llama", ' {"type":"function","name":"get","arguments":{"x":1}}', ParsedOutput(calls=GET)),
        ("llama", '<|python_tag|>{"name":"get","parameters":{"x":1}}', ParsedOutput(calls=GET)),
        ("llama", '{"name": "other", "parameters": {}}', ParsedOutput('{"name": "other", "parameters": {}}')),
        ("llama", '{"name": "get", "age": 3}', ParsedOutput('{"name": "get", "age": 3}')),
        ("mistral_list", '[TOOL_CALLS] [ {"name":"get","arguments":{"x":1}} ]', ParsedOutput(calls=GET)),
        ("mistral_args", '[TOOL_CALLS]get[CALL_ID]abcdefgh1[ARGS]{"x":1}', ParsedOutput(calls=GET)),
        (
            "harmony",
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"x":1}',
            ParsedOutput(calls=GET),
        ),
        ("harmony", "No header", ParsedOutput("No header")),
    ],
)
def test_what_models_write_besides(name, text, reply):
    assert parsed(turn(name, "added"), text) == (reply, bool(reply.calls))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("name", "opening"), [("thinking", "<think>"), ("mistral_args", "[THINK]")])
def test_a_call_ends_reasoning_that_is_never_closed(name, opening, spelling):
    asked, call = turn(name, spelling), written(name, tool_calls=wire(("get", '{"x": 1}')))
    call = call[call.index(marker := asked.output_format.tool_calls.marker) :]
    calls = (ToolCall("get", '{"x": 1}'),)
    assert parsed(asked, f"{opening}Look it up.\n{call}") == (ParsedOutput("", "Look it up.", calls), True)
    reply, _ = parsed(asked, f"{opening}Use {marker} then.\n{call}")
    assert (reply.calls, reply.content, reply.reasoning.endswith("then.")) == (calls, "", True)

    draft = f"{opening}Perhaps {call} or not."
    assert parsed(asked, f"{draft}{asked.output_format.reasoning.closing}No.")[0][::2] == ("No.", ())
    cut = join_events(asked.new_parser().read(draft, "length"))
    assert (cut.calls, cut.content, cut.reasoning.endswith("or not.")) == ((), "", True)


def said(asked, name, spelling, script):
    """The reply, and the answer's finish reason, from the real sampler with logits that favour the script."""
    engine = SimpleNamespace(end_token_ids=(tiny.EOS,), model=SimpleNamespace(vocab_size=VOCAB))
    *_, got = scripted.updates(asked.request, engine, model(name, spelling)[0], script)
    return join_events(asked.new_parser().read(got.text, got.finish_reason)), got


@pytest.mark.parametrize("stop", ["Result:", "\n\n"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", REASONING)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(name, spelling, stop):
    thought = f"I must not write {stop} myself."
    script = written(name, reasoning_content=thought, content=f"Four.{stop} five")
    reply, got = said(turn(name, spelling, (), stop=(stop,)), name, spelling, script)
    assert (reply, got.finish_reason) == (ParsedOutput("Four.", thought), "stop")
    assert "five" not in model(name, spelling)[0].decode(got.token_ids)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", REASONING)
def test_a_run_stops_where_a_server_does(name, spelling):
    words, _ = model(name, spelling)
    script = written(name, reasoning_content="No Result: yet.", content="Four.Result: five")
    served = turn(name, spelling, (), stop=("Result:",))
    builder = RequestBuilder(validator_of(files_of(name, spelling)))
    request = builder.request(Prompt(HI, served.request.token_ids, templated=True), Generation(400, stop=("Result:",)))
    _, got = said(served._replace(request=request), name, spelling, script)
    assert got.token_ids == said(served, name, spelling, script)[1].token_ids
    assert got.text + "Result:" == words.decode(got.token_ids)
    assert got.text.endswith("Four.")


def test_a_stop_string_that_names_a_marker_ends_the_answer_there():
    script = written("thinking", reasoning_content="Hm", content="Four.")
    assert said(turn("thinking", "added", (), stop=("</think>",)), "thinking", "added", script)[0] == ParsedOutput(
        "", "Hm"
    )


@pytest.mark.parametrize("how", [{}, {"choice": "required"}, {"tools": [{"name": "ping", "strict": True}]}])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stop_string_never_cuts_a_call(name, how):
    asked = turn(name, stop=("ping", "}", "\n", "</s>"), **how)
    form = asked.output_format.tool_calls
    script = form.marker + form.opening + form.head.replace("NAME", "ping") + "{}" + form.tail + form.closing
    reply, got = said(asked, name, "special", script)
    assert (reply, got.finish_reason) == (ParsedOutput(calls=(ToolCall("ping", "{}"),)), "stop")


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_a_stop_string_ends_the_text_beside_tools(tools):
    asked = turn("hermes", tools=tools, stop=("Observation:",))
    assert said(asked, "hermes", "special", "So.Observation: rain")[0] == ParsedOutput("So.")


@pytest.mark.parametrize("stop", ["Observation:", "\nObservation:"])
def test_a_stop_string_ends_the_text_after_a_call(stop):
    script = written("hermes", tool_calls=wire(("get", '{"x": "Observation:"}'))) + "\nObservation: rain"
    reply, _ = said(turn("hermes", stop=(stop,)), "hermes", "special", script)
    assert reply == ParsedOutput(calls=(ToolCall("get", '{"x": "Observation:"}'),))


@pytest.mark.parametrize(("mode", "text_is_allowed"), [("auto", True), ("required", False)])
def test_only_the_allowed_tools_can_be_called(mode, text_is_allowed):
    nested = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "ping"}}]}}
    for fields in (nested, {"mode": mode, "tools": [{"type": "function", "name": "ping"}]}):
        asked = turn("hermes", choice={"type": "allowed_tools", **fields})
        calls = [written("hermes", tool_calls=wire(call)) for call in (("ping", "{}"), ("get", '{"x": 1}'))]
        assert [allows(asked, "hermes", "special", text) for text in (*calls, "Hi")] == [True, False, text_is_allowed]
        assert asked.request.token_ids == turn("hermes").request.token_ids


def test_special_tokens_are_left_out_unless_they_were_asked_for():
    assert parsed(turn("mistral_args"), "[THINK]a<s>b[/THINK]c<s>d")[0] == ParsedOutput("cd", "ab")
    assert parsed(turn("mistral_args", skip_special_tokens=False), "c<s>d")[0] == ParsedOutput("c<s>d")
    assert turn("hermes", "added").request.generation.skip_special_tokens
    assert not turn("hermes", "special").request.generation.skip_special_tokens
    assert turn("hermes", tools=()).new_parser().feed(" <tool_call> ") == [ContentDelta(" <tool_call> ")]


def test_a_prompt_may_open_the_reasoning():
    assert parsed(turn("thinking", tools=(), prefill="<think>\n"), "Hm\n</think>\n\nYes")[0] == ParsedOutput(
        "Yes", "Hm"
    )


def test_one_call_is_kept_where_one_is_allowed():
    text = written("hermes", tool_calls=wire(("ping", "{}"), ("get", "{}")))
    assert parsed(turn("hermes", parallel=False), text) == (ParsedOutput(calls=(ToolCall("ping", "{}"),)), True)


@pytest.mark.sample("thinking-added|harmony-special")
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_makes_valid_calls_or_follows_the_schema(name, spelling):
    words, seen = model(name, spelling)[0], set()
    named = {"type": "function", "function": {"name": "get"}}
    for seed, choice in enumerate(["required", "required", "required", named, "auto", "auto", "auto", "auto"]):
        schema = json.dumps(SCHEMA) if choice == "auto" else None
        asked = turn(name, spelling, choice=choice, parallel=seed == 0, seed=seed, json_schema=schema)
        closers = [words.encode(marker, add_special_tokens=False)[0] for marker in ("</think>", "[/THINK]", "<|end|>")]
        got = answer(asked.request, words, [tiny.EOS, *closers] * (spelling != "plain" or seed == 0), (tiny.EOS,))
        parser = asked.new_parser()
        reply = join_events([*parser.feed(got.text), *parser.finish()])
        assert got.finish_reason == "stop", got.text
        assert parser.has_complete_call == bool(reply.calls) == (not reply.content)
        assert len(reply.calls) == 1 or choice == "auto" or (seed == 0 and reply.calls)
        for call in reply.calls:
            jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name] or {"const": {}})
            assert call.name == "get" or choice != named
        if reply.content:
            jsonschema.validate(json.loads(reply.content), SCHEMA)
        seen |= {call.name for call in reply.calls}
    assert len(seen) > 1


@pytest.mark.sample("thinking-added|harmony-special")
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_grammar_allows_what_was_asked_and_no_more(name, spelling):
    def text(*calls, content="", thought=""):
        said = written(name, content=content, reasoning_content=thought, tool_calls=wire(*calls))
        return (
            said.replace(', "id": "abcdefgh0"', "")
            .replace(', "id": "abcdefgh1"', "")
            .replace(  # as they generate
                " to=functions.get<|channel|>commentary json",
                "<|channel|>commentary to=functions.get <|constrain|>json",
            )
        )

    good, bad, fitting = ("get", '{"x": 1}'), ("get", '{"x": 3}'), '{"name": "get", "x": 2}'
    schema = json.dumps({"type": "object", "properties": {"name": {"type": "string"}, "x": {"const": 2}}})
    texts = {"call": text(good), "bad": text(bad), "json": text(content=fitting), "prose": text(content="a < b")}
    if name not in ONE_AT_A_TIME:
        texts |= {"two": text(good, good), "said": text(good, content="So")}
    if name in REASONING and spelling != "plain":
        texts |= {
            "thought": text(good, thought="A <tool_call> [TOOL or {"),
            "mused": text(content=fitting, thought="a"),
        }
    for how, wanted in [
        ({"choice": "required"}, "call two thought"),
        ({"choice": "required", "parallel": False}, "call thought"),
        ({"json_schema": schema}, "call two thought json mused" + " bad" * (name == "llama")),
        ({"tools": STRICT}, "call two thought json mused prose said"),
    ]:
        asked = turn(name, spelling, **how)
        assert {key for key, each in texts.items() if allows(asked, name, spelling, each)} == {*wanted.split()} & {
            *texts
        }


def test_reasoning_that_the_prompt_opened_or_closed_is_so_in_the_grammar():
    schema = json.dumps(SMALL)
    opened = turn("thinking", "added", (), prefill="<think>\n", json_schema=schema)
    closed = turn("thinking", "added", (), prefill="<think>\n\n</think>\n\n", json_schema=schema)
    assert allows(opened, "thinking", "added", 'Hm</think>\n\n{"x": 1}')
    assert not allows(opened, "thinking", "added", '{"x": 1}')
    assert allows(closed, "thinking", "added", '{"x": 1}')
    assert not allows(closed, "thinking", "added", '<think>Hm</think>{"x": 1}')


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_from_another_model_reaches_the_template_whole(name):
    calls = wire(("get", '{"x": 1}'), ("get", '{"x": 2}'), ids="call_from_elsewhere_{}")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["id"][-1] + " found"} for call in calls]
    chat = read_chat([{"role": "assistant", "content": None, "tool_calls": calls}, *results[::-1]], "")
    words, assistant = model(name)
    row = assistant.offer(TOOLS).add_to_prompt((*HI, *chat))
    text = words.chat_text(row.prompt, row.chat_template_kwargs)
    places = [text.index(part) for part in ('{"x": 1}', "0 found", '{"x": 2}', "1 found")]
    assert name not in ONE_AT_A_TIME or places == sorted(places)
    ids = {call["id"] for message in row.prompt for call in message.tool_calls}
    assert ids == {message.tool_call_id for message in row.prompt if message.role == "tool"}


XML = template("{% for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}></tool_call>{% endfor %}")


@pytest.mark.parametrize(("source", "said"), [(tiny.TEMPLATE, "^tools .* prompt"), (XML, "^tools .*Llama 3, Mistral")])
def test_tools_are_refused_where_they_would_not_work(source, said):
    _, assistant = assistant_of(tokenizer_files(source))
    assert re.search(said, only_problem(problems_of(assistant.offer, TOOLS)).sentence())
    assert assistant.offer(TOOLS, "none").add_to_prompt(HI) == PromptRow(HI)


UNIQUE = [{"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"tools": UNIQUE, "choice": "required"}, 'tool f .*"uniqueItems"'),
        ({"choice": "required", "ignore_eos": True}, "^ignore_eos=true .*required tool call"),
        ({"choice": {"type": "allowed_tools", "mode": "auto", "tools": []}}, "^tool_choice .*mode"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
            r"^tools\[0\].tools\[0\] .*custom",
        ),
        ({"choice": {"type": "function", "name": "got"}}, "^tool_choice .*got.*get, get_all, ping"),
        ({"choice": "always"}, '^tool_choice .*"none"'),
        ({"tools": (), "choice": "required"}, "^tool_choice .*no tools"),
        ({"tools": [{"type": "web_search"}]}, r"^tools\[0\] .*web_search"),
        ({"tools": [{"name": 'a"b'}]}, r"^tools\[0\] .*128"),
        ({"tools": TOOLS[:1] * 2}, r"^tools .*\bget\b"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "tool f .*object"),
    ],
)
def test_refusals(how, said):
    problem = only_problem(problems_of(turn, "hermes", **how))
    assert re.search(said, problem.sentence())
    assert (problem.key == "tool_choice") == said.startswith("^tool_choice")
