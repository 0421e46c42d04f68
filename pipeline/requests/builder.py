"""Builds the request for a prompt of a run, and reads its answer, as a server does for a chat."""

from functools import cached_property

from msgspec.structs import replace

from pipeline.models import tokenizer
from pipeline.requests.tools.assistant import Assistant, AssistantTurn
from pipeline.requests.tools.detection import TemplateInspector
from pipeline.requests.tools.events import ParsedOutput, join_events
from pipeline.requests.tools.offer import ToolOffer
from pipeline.requests.validator import Validator
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import GenerateRequest, Generation, Prompt


class RequestBuilder:
    """Turns encoded prompts into requests for the engine, and tells the reasoning in their answers from the content."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        self._template = TemplateInspector(validator.tokenizer, {}) if validator.tokenizer else None

    @staticmethod
    def for_plan(plan: Plan) -> "RequestBuilder":
        """Returns the builder for the plan's own settings. It loads the tokenizer only if reasoning matters to them."""
        needs_tokenizer = plan.generation.stop or plan.generation.json_schema or plan.evaluation.scores
        loaded = tokenizer.from_files(plan.tokenizer_files) if needs_tokenizer and plan.tokenizer_files else None
        return RequestBuilder(Validator.for_engine(plan.engine, loaded))

    def request(self, prompt: Prompt, generation: Generation) -> GenerateRequest:
        """Returns the request for a prompt. Neither its stop strings nor its schema apply to a chat's reasoning."""
        request = prompt.request(generation)
        if not self._has_reasoning_format(prompt):
            return request
        if generation.json_schema and not self._validator.backend.runner.reasons_before_schema:
            return request
        request = self._turn(request).request
        # A server keeps special tokens for its parser. A row's text has them only if the user asked.
        generation = replace(request.generation, skip_special_tokens=generation.skip_special_tokens)
        return replace(request, generation=generation)

    def reasons_before_schema(self, prompt: Prompt, generation: Generation) -> bool:
        """Returns whether there is a JSON schema, and the model may reason before it applies."""
        if not (generation.json_schema and self._template and prompt.templated):
            return False
        if not self._validator.backend.runner.reasons_before_schema:
            return False
        request = prompt.request(generation)
        return self._template.starts_in_reasoning(request) or self._template.may_open_reasoning(request)

    def separate_json(self, prompt: Prompt, generation: Generation, row: Completion) -> Completion:
        """Returns the row with only the JSON as its text, and the reasoning apart. Without a schema it is unchanged."""
        if not (generation.json_schema and self._has_reasoning_format(prompt)):
            return row
        # An engine that applies the schema itself does so from the first token, unless it was given a reasoning parser.
        if not (self._validator.backend.runner.reasons_before_schema or self._has_marker(prompt, generation, row)):
            return row
        parsed = self._parse(prompt, generation, row)
        return replace(row, text=parsed.content, reasoning=parsed.reasoning or None)

    def content(self, prompt: Prompt, generation: Generation, row: Completion) -> str:
        """Returns a recorded row's text without its reasoning. That is empty if the answer ended while reasoning."""
        if generation.json_schema or not self._has_reasoning_format(prompt):
            return row.text
        return self._parse(prompt, generation, row).content

    def _has_reasoning_format(self, prompt: Prompt) -> bool:
        return bool(prompt.templated and self._template and self._template.reasoning)

    def _has_marker(self, prompt: Prompt, generation: Generation, row: Completion) -> bool:
        """Returns whether the answer has any of the markers of reasoning."""
        assert self._validator.tokenizer, "a chat needs a tokenizer"
        text = self._validator.tokenizer.decode(row.token_ids, skip_special=False)
        return self._turn(prompt.request(generation)).output_format.contains_marker(text)

    def _parse(self, prompt: Prompt, generation: Generation, row: Completion) -> ParsedOutput:
        """Returns the row's answer as a client of /v1/chat/completions would get it."""
        turn = self._turn(prompt.request(generation))
        text = row.text
        if turn.output_format.skipped_tokens:  # the markers are special tokens, which the row's text lacks
            checker = StopChecker(turn.request, self._validator.end_token_ids, self._validator.tokenizer)
            text = checker.text(row.token_ids)
        return join_events(turn.new_parser().read(text, row.finish_reason))

    def _turn(self, request: GenerateRequest) -> AssistantTurn:
        """Returns what a server makes of a chat request that has no tools."""
        return self._assistant.prepare_turn(request, ToolOffer(None))

    @cached_property
    def _assistant(self) -> Assistant:
        return Assistant(self._validator)
