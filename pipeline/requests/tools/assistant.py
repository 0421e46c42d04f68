"""A chat model's side of a turn: what it is offered, what holds its answer, and what reads that."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.config.json_schema import schema_text
from pipeline.errors import Refused
from pipeline.requests.schemas import ANY_OBJECT, why_unenforceable
from pipeline.requests.tools.detection import Calling, Style
from pipeline.requests.tools.formats import MARKER, Expected
from pipeline.requests.tools.grammars import Grammar, Schema
from pipeline.requests.tools.offer import Tool, ToolOffer, read_choice, read_tools
from pipeline.requests.tools.parser import OutputParser
from pipeline.requests.tools.stops import special_token_stops, stopping_in_plain_text
from pipeline.requests.validator import Validator
from pipeline.spec.work import GenerateRequest, TemplateArgs


class AssistantTurn(NamedTuple):
    request: GenerateRequest
    expected: Expected
    tools: tuple[Tool, ...] = ()

    def new_parser(self) -> OutputParser:
        """One for each answer."""
        return OutputParser(self.expected)


class Assistant:
    def __init__(self, validator: Validator, template_args: TemplateArgs | None = None) -> None:
        assert validator.tokenizer, "a chat needs one"
        self._validator, self._tokenizer = validator, validator.tokenizer
        self._style = Style(self._tokenizer, template_args or {})
        self._special = self._tokenizer.special_ids()

    def offer(self, tools: Sequence[Mapping[str, Any]] = (), choice: object = None, parallel: bool = True) -> ToolOffer:
        """Of the protocol's `tools`, `tool_choice` and `parallel_tool_calls`."""
        read, calling = read_tools(tools), self._style.calling
        chosen = read_choice(choice, read)
        if not chosen.allowed:
            return ToolOffer(calling if isinstance(calling, Calling) else None)
        if isinstance(calling, str):
            raise Refused(f"tools cannot be used: {calling}. Drop them, or serve a model that calls tools.")
        parallel = parallel and calling.parallel and not chosen.is_named
        return ToolOffer(calling, read, chosen.allowed, chosen.must_call, parallel)

    def turn(self, request: GenerateRequest, offer: ToolOffer) -> AssistantTurn:
        """`request` is for the row that the offer gave. Its own grammar, if it has one, is for the content."""
        thinking, generation = self._style.thinking, request.generation
        if not (thinking or offer.tools):
            return AssistantTurn(request, Expected())
        expected = Expected(
            thinking,
            self._style.begins_mid_thought(request),
            offer.calling.format if offer.calling and offer.tools else None,
            [tool.name for tool in offer.tools],
            offer.parallel,
            json_content=bool(generation.json_schema or request.grammar),
        )
        if asker := _grammar_asker(offer, expected):
            request = self._with_grammar(request, offer, expected, asker)
        if generation.skip_special_tokens and self._special.keys() & set(expected.markers):
            request = replace(request, generation=replace(request.generation, skip_special_tokens=False))
            expected = expected._replace(hidden=tuple(filter(None, self._special)))
        return AssistantTurn(stopping_in_plain_text(request, expected), expected, offer.tools)

    def _with_grammar(
        self, request: GenerateRequest, offer: ToolOffer, expected: Expected, asker: str
    ) -> GenerateRequest:
        generation = request.generation
        if not expected.json_content:  # which has been checked
            problems = self._validator.grammar_problems(replace(generation, stop=()), asker, request.stop_rules)
            told = [each._replace(fixes=(), advice=each.advice or "Drop one of them") for each in problems]
            if told:
                raise Refused(*(each.sentence().removeprefix("generation.") for each in told))
        tools = {tool.name: _arguments(tool, offer.must_call) for tool in offer.allowed}
        schema_text(tools, "The JSON of the tools' parameters")  # they are compiled together
        # A model that reasons has a token for it. Its template turns that off by closing the reasoning in the prompt.
        may_think, prompt_end = False, self._style.prompt_end(request)
        if (thinking := expected.thinking) and not (prompt_end.endswith(thinking.closing) or request.continues_text):
            marker = MARKER.findall(thinking.opening)[0]
            may_think = marker in self._special or len(self._tokenizer.encode(marker, framed=False)) == 1
        content = json.loads(generation.json_schema) if generation.json_schema else request.grammar
        grammar = Grammar(expected, self._special, may_think=may_think)
        # The grammar needs its markers, so none of them may end the answer.
        stops = tuple(stop for stop in generation.stop if not expected.has_marker(stop))
        if offer.must_call:
            stops = special_token_stops(stops, self._tokenizer)
        written = grammar.written(tools, content, must_call=offer.must_call)
        return replace(request, generation=replace(generation, stop=stops), grammar=written)


def _grammar_asker(offer: ToolOffer, expected: Expected) -> str | None:
    """Returns what in the request needs a grammar, as a refusal would name it."""
    if expected.json_content:
        return "structured output"
    if offer.must_call:
        return "a required tool call"
    if len(offer.allowed) < len(offer.tools):
        return "allowed_tools"
    return "a strict tool" if any(tool.is_strict for tool in offer.tools) else None


def _arguments(tool: Tool, is_required: bool) -> Schema:
    """A call that is neither required nor strict was promised no schema, so any object will do for it."""
    subject = f"The schema of the tool {tool.name}"
    if not (cause := why_unenforceable(schema_text(tool.arguments, subject))):
        return tool.arguments
    if is_required or tool.is_strict:
        raise Refused(f"{subject} {cause}.")
    return ANY_OBJECT
