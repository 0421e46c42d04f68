"""Prepares an assistant's turn in a chat: the tools on offer, the grammar for the output and the output's parser."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.config.json_schema import schema_text
from pipeline.errors import Problem, Refused
from pipeline.requests.schemas import ANY_OBJECT, why_unenforceable
from pipeline.requests.tools.detection import TemplateInspector, ToolSupport
from pipeline.requests.tools.formats import OutputFormat
from pipeline.requests.tools.grammars import GrammarBuilder, Schema
from pipeline.requests.tools.offer import Tool, ToolOffer, read_tool_choice, read_tools
from pipeline.requests.tools.parser import OutputParser
from pipeline.requests.tools.stops import special_token_stops, with_stop_filter
from pipeline.requests.validator import Validator
from pipeline.spec.work import GenerateRequest, TemplateArgs


class AssistantTurn(NamedTuple):
    """The engine's request for one turn, with what is needed to parse its output."""

    request: GenerateRequest
    output_format: OutputFormat
    tools: tuple[Tool, ...] = ()

    def new_parser(self) -> OutputParser:
        """Returns a parser for one output of this turn."""
        return OutputParser(self.output_format)


def _parsed_turn(
    request: GenerateRequest, output_format: OutputFormat, special_ids: Mapping[str, int]
) -> AssistantTurn:
    """Returns the turn whose request gives a text that can be parsed: with its markers, and not cut while reasoning."""
    # The parser must see markers that are special tokens, so it skips the special tokens in the engine's place.
    if request.generation.skip_special_tokens and special_ids.keys() & set(output_format.markers):
        request = replace(request, generation=replace(request.generation, skip_special_tokens=False))
        output_format = output_format._replace(skipped_tokens=tuple(token for token in special_ids if token))
    return AssistantTurn(with_stop_filter(request, output_format), output_format)


class Assistant:
    """Prepares the turns of one chat model. Call `offer` before the prompt is encoded, and `prepare_turn` after."""

    def __init__(self, validator: Validator, template_args: TemplateArgs | None = None) -> None:
        assert validator.tokenizer, "a chat needs a tokenizer"
        self._validator = validator
        self._tokenizer = validator.tokenizer
        self._template = TemplateInspector(self._tokenizer, template_args or {})
        self._special_ids = self._tokenizer.special_ids()

    def offer(
        self, tools: Sequence[Mapping[str, Any]] = (), tool_choice: object = None, parallel_tool_calls: bool = True
    ) -> ToolOffer:
        """Returns the tools that these fields of a request offer to the model.

        Raises Refused if the fields are malformed, or if they allow a call and the model cannot call tools.
        """
        offered = read_tools(tools)
        support = self._template.tool_support
        choice = read_tool_choice(tool_choice, offered)
        if not choice.allowed:
            return ToolOffer(support if isinstance(support, ToolSupport) else None)
        if isinstance(support, Problem):
            advice = "Drop the tools, or serve a model that calls tools"
            raise Refused(Problem(f"tools cannot be used. {support.cause.removesuffix('.')}", advice=advice))

        allows_parallel_calls = parallel_tool_calls and support.allows_parallel_calls and not choice.is_named
        return ToolOffer(
            support,
            tools=offered,
            allowed=choice.allowed,
            must_call=choice.must_call,
            allows_parallel_calls=allows_parallel_calls,
        )

    def prepare_turn(self, request: GenerateRequest, offer: ToolOffer) -> AssistantTurn:
        """Returns the turn for a request whose prompt came from `offer.add_to_prompt`.

        The request gains the grammar and the stop filter that tools and reasoning need. A grammar or a schema that
        it already has applies only to the content. Raises Refused if a grammar is needed and cannot be applied.
        """
        reasoning = self._template.reasoning
        if not (reasoning or offer.tools):
            return AssistantTurn(request, OutputFormat())

        output_format = OutputFormat(
            reasoning,
            starts_in_reasoning=self._template.starts_in_reasoning(request),
            tool_calls=offer.support.format if offer.support and offer.tools else None,
            tool_names=[tool.name for tool in offer.tools],
            allows_parallel_calls=offer.allows_parallel_calls,
            has_structured_content=bool(request.generation.json_schema or request.grammar),
        )
        if output_format.has_structured_content:  # the validator has already checked that a grammar can apply
            request = self._with_grammar(request, offer, output_format)
        elif feature := _feature_needing_grammar(offer):
            self._check_grammar_applies(request, feature)
            request = self._with_grammar(request, offer, output_format)

        return _parsed_turn(request, output_format, self._special_ids)._replace(tools=offer.tools)

    def _check_grammar_applies(self, request: GenerateRequest, feature: str) -> None:
        """Raises Refused, in the terms of a client's request, if no grammar can be applied for `feature`."""
        generation = replace(request.generation, stop=())  # the stop filter keeps stop strings out of the calls
        problems = []
        for problem in self._validator.grammar_problems(generation, feature, request.stop_rules):
            # A client names a setting without its section, and cannot apply an override.
            field = problem.key and problem.key.removeprefix("generation.")
            problems.append(problem._replace(key=field, fixes=(), advice=problem.advice or "Drop one of them"))
        if problems:
            raise Refused(*problems)

    def _with_grammar(self, request: GenerateRequest, offer: ToolOffer, output_format: OutputFormat) -> GenerateRequest:
        """Returns the request with one grammar for its reasoning, its tool calls and its content.

        Stop strings that hold a marker are dropped. If a call is required, so are all that are not special tokens.
        Raises Refused if the tools' schemas are too large, or if one must be enforced and cannot be.
        """
        generation = request.generation
        tool_schemas = {tool.name: _enforceable_schema(tool, offer.must_call) for tool in offer.allowed}
        schema_text(tool_schemas, "The JSON of the tools' parameters")  # checks their size, as they compile together

        content = json.loads(generation.json_schema) if generation.json_schema else request.grammar
        builder = GrammarBuilder(
            output_format, self._special_ids, may_reason=self._template.may_open_reasoning(request)
        )
        grammar = builder.build(tool_schemas, content, must_call=offer.must_call)

        # The grammar needs its markers, so none of them may end the answer.
        stops = tuple(stop for stop in generation.stop if not output_format.contains_marker(stop))
        if offer.must_call:
            stops = special_token_stops(stops, self._tokenizer)
        return replace(request, generation=replace(generation, stop=stops), grammar=grammar)


def _feature_needing_grammar(offer: ToolOffer) -> str | None:
    """Returns the part of the offer that needs a grammar, as a message names it, or None if no part does."""
    if offer.must_call:
        return "a required tool call"
    if len(offer.allowed) < len(offer.tools):
        return "allowed_tools"
    if any(tool.is_strict for tool in offer.tools):
        return "a strict tool"
    return None


def _enforceable_schema(tool: Tool, must_call: bool) -> Schema:
    """Returns the schema that the grammar enforces on the tool's arguments.

    If the tool's own schema cannot be enforced, a required or strict call raises Refused. Any other call was promised
    no schema, and may have any object.
    """
    subject = f"The schema of the tool {tool.name}"
    cause = why_unenforceable(schema_text(tool.arguments_schema, subject))
    if not cause:
        return tool.arguments_schema
    if must_call or tool.is_strict:
        raise Refused(Problem(f"{cause}.", subject=subject))
    return ANY_OBJECT
