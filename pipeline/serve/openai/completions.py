"""`POST /v1/completions`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from msgspec.structs import replace

from pipeline.models.tokenizer.decoding import Detokenizer, TextStream
from pipeline.requests.encoder import PromptContent
from pipeline.serve.async_engine import AsyncEngine, SequenceOutput
from pipeline.serve.openai.choices import Alternatives, ChoicesBody, ChoicesReply
from pipeline.serve.openai.formatting import new_id
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.token_text import Vocabulary
from pipeline.serve.preprocessing import BadRequest
from pipeline.spec.work import GenerateRequest, Likelihood


class CompletionBody(ChoicesBody, kw_only=True):
    neutral: ClassVar[Json] = ChoicesBody.neutral | {"tools": []}

    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None
    tool_choice: Literal["none", "auto"] = "none"  # alike, since there are no tools

    def is_plain(self) -> bool:
        is_one_prompt = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return super().is_plain() and is_one_prompt


@dataclass(frozen=True)
class Choice:
    """One of the answers that a body asks for."""

    request: GenerateRequest
    echoed: PromptContent | None = None  # the prompt, if the answer is to begin with it
    prompt_only: bool = False  # max_tokens=0: the one token that the engine makes is dropped


def completion_choices(body: CompletionBody, service: AsyncEngine) -> list[Choice]:
    """`n` for each prompt, in the order of their indices."""
    asked, prompts, made = body.settings(), _prompts(body), []
    if prompt_only := body.echo and body.max_tokens == 0:
        asked["max_tokens"] = 1
    service.check_room(len(prompts) * body.n)
    for place, prompt in enumerate(prompts, 1):
        name = f"Prompt {place:,} of {len(prompts):,}" if len(prompts) > 1 else "The prompt"
        request = service.clients.request(prompt, asked, chat=False, name=name, logprobs=body.logprobs)
        request = replace(request, score_prompt=body.echo and body.logprobs is not None)
        read = prompt if body.truncate_prompt_tokens is None else list(request.token_ids)
        made += [Choice(each, read if body.echo else None, prompt_only) for each in body.siblings(request)]
    return made


def _prompts(body: CompletionBody) -> list[PromptContent]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    ids = [item for item in body.prompt if isinstance(item, int)]
    if len(ids) == len(body.prompt):
        return [ids]
    if ids:
        fix = "Put each prompt's ids in a list of their own"
        raise BadRequest(f"prompt mixes token ids with whole prompts. {fix}.", param="prompt")
    return [item for item in body.prompt if not isinstance(item, int)]


class CompletionReply(ChoicesReply):
    def __init__(self, body: CompletionBody, choices: Sequence[Choice], model: str, vocabulary: Vocabulary) -> None:
        head = {"id": new_id("cmpl-"), "object": "text_completion", "model": model}
        super().__init__(body, [choice.request for choice in choices], head)
        self._choices, self._vocabulary = choices, vocabulary
        self._offsets: dict[int, TextStream] = {}
        self._unechoed = {n: list[int]() for n, choice in enumerate(choices) if choice.echoed is not None}

    def choice(self, piece: SequenceOutput) -> Json:
        if self._choices[piece.number].prompt_only:
            piece = piece._replace(token_ids=(), text="", likelihoods=piece.likelihoods[:-1], finish_reason="length")
        return super().choice(piece)

    def _said(self, piece: SequenceOutput, first: bool) -> Json:
        asked = self._choices[piece.number]
        request, said = asked.request, {"text": self._echo(asked, piece) + piece.text}
        if request.logprobs is None:
            return said
        if first:
            counted = replace(request, continues_text=False) if request.score_prompt else request
            self._offsets[piece.number] = TextStream(Detokenizer.of(counted, self._vocabulary.tokenizer))
        return said | {"logprobs": self._logprobs(piece, request.token_ids if first and request.score_prompt else ())}

    def _echo(self, asked: Choice, piece: SequenceOutput) -> str:
        """Token ids may end inside a character, so their text waits for the answer's first."""
        if (tokens := self._unechoed.get(piece.number)) is None:
            return ""
        tokens += piece.token_ids
        if isinstance(asked.echoed, list) and not (piece.text or piece.finish_reason):
            return ""
        del self._unechoed[piece.number]
        if isinstance(asked.echoed, str):
            return asked.echoed
        return Detokenizer.of(asked.request, self._vocabulary.tokenizer).split_texts(asked.request.token_ids, tokens)[0]

    def _logprobs(self, piece: SequenceOutput, prompt: Sequence[int]) -> Json:
        tokens = [*prompt, *piece.token_ids]
        likelihoods: list[Likelihood | None] = [*([None] if prompt else []), *piece.likelihoods]
        text, offsets = self._offsets[piece.number], []
        for token in tokens:
            offsets.append(text.num_chars_sent)
            text.add([token])
        return {
            "tokens": list(map(self._vocabulary.name, tokens)),
            "token_logprobs": [known.logprob if known else None for known in likelihoods],
            "top_logprobs": [self._top(*pair) for pair in zip(tokens, likelihoods, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, known: Likelihood | None) -> dict[str, float] | None:
        """The alternatives and the token itself. Of two that are spelt alike, the likelier stays."""
        if known is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in (*known.top, (token, known.logprob)):
            top.setdefault(self._vocabulary.name(other), logprob)
        return top
