"""Which format a chat template has. One marker serves several formats, so a made-up call is rendered and parsed."""

import json
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.events import join_events
from pipeline.requests.tools.formats import CHANNELS, FORMATS, HARMONY, MISTRAL_THINK, THINK, CallFormat, Expected
from pipeline.requests.tools.parser import OutputParser
from pipeline.spec.work import GenerateRequest, Message, TemplateArgs
from pipeline.text import common_prefix_len

_PROMPT_END = 32  # tokens, which hold a marker and the space after it however they are spelt
_NAME, _ARGUMENTS = "feed_zebra", {"bales": 2}
_PARAMETERS = {"type": "object", "properties": {"bales": {"type": "integer", "description": "How many."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Feeds it.", "parameters": _PARAMETERS}}]


class Calling(NamedTuple):
    format: CallFormat
    parallel: bool  # whether a message may have several calls


class Style:
    def __init__(self, tokenizer: Tokenizer, args: TemplateArgs) -> None:
        self._tokenizer, self._args = tokenizer, {**args, "tools": _TOOLS}
        source = "".join(template.source for template in tokenizer.templates.values())
        named = {CHANNELS: "<|channel|>", THINK: THINK.closing, MISTRAL_THINK: MISTRAL_THINK.closing}
        self.thinking = next((each for each, mark in named.items() if mark in source or each.opening in source), None)

    @cached_property
    def calling(self) -> Calling | str:
        """Or why the model can be given no tools."""
        try:
            if _NAME not in (prompt := self._rendered()):
                return "the model's chat template leaves them out of the prompt"
            plain = self._rendered(Message("assistant", "Yes"))
            one = self._rendered(_calling(1))
        except Refused as refusal:
            return refusal.problems[0].partition(". Change the messages")[0].rstrip(".").replace("The", "the", 1)
        start = (
            len(prompt) if one.startswith(prompt) and not self.is_mid_thought(prompt) else common_prefix_len(plain, one)
        )
        for form in FORMATS:
            if (form == HARMONY) == (self.thinking == CHANNELS) and self._count_calls(form, one[start:]) == 1:
                with suppress(Refused):  # some raise at a second call, and some drop it
                    return Calling(form, self._count_calls(form, self._rendered(_calling(2))[start:]) == 2)
                return Calling(form, False)
        families = ", ".join(dict.fromkeys(form.family for form in FORMATS))
        return f"the model's chat template writes calls in none of the formats that can be parsed: {families}"

    def is_mid_thought(self, prompt: str) -> bool:
        return self.thinking is not None and prompt.rstrip().endswith(self.thinking.opening)

    def prompt_end(self, request: GenerateRequest) -> str:
        return self._tokenizer.decode(request.token_ids[-_PROMPT_END:], skip_special=False).rstrip()

    def begins_mid_thought(self, request: GenerateRequest) -> bool:
        """Whether the answer to a chat begins inside reasoning that the prompt has opened."""
        if not (self.thinking and request.continues_text):
            return self.is_mid_thought(self.prompt_end(request))
        # A message that the answer continues may have opened it long before its end.
        prompt = self._tokenizer.decode(request.token_ids, skip_special=False)
        return prompt.rfind(self.thinking.opening) > prompt.rfind(self.thinking.closing)

    def _rendered(self, *answer: Message) -> str:
        args = self._args | {"add_generation_prompt": not answer}
        return self._tokenizer.chat_text((Message("user", "Hello"), *answer), args)

    def _count_calls(self, form: CallFormat, text: str) -> int:
        parser = OutputParser(Expected(self.thinking, calls=form, names=[_NAME]))
        calls = join_events([*parser.feed(text), *parser.finish()]).calls
        with suppress(ValueError):
            return sum((call.name, json.loads(call.arguments)) == (_NAME, _ARGUMENTS) for call in calls)
        return 0


def _calling(count: int) -> Message:
    function = {"name": _NAME, "arguments": _ARGUMENTS}
    calls = tuple({"id": f"abcdefgh{n}", "type": "function", "function": function} for n in range(count))
    return Message("assistant", "", tool_calls=calls)
