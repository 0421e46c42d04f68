"""`POST /v1/completions`: its body, its preparation and its formatter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from msgspec.structs import replace

from pipeline.models.tokenizer.decoding import Detokenizer, TextStream
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.errors import BadRequest
from pipeline.serve.openai.choices import ChoicesBody, ChoicesFormatter, NumTopLogprobs
from pipeline.serve.openai.formatting import PreparedRequest, ServedModel, random_id
from pipeline.serve.openai.protocol import Json
from pipeline.spec.work import Likelihood


class CompletionBody(ChoicesBody, kw_only=True):
    """The body of a completion request."""

    neutral_values: ClassVar[Json] = ChoicesBody.neutral_values | {"tools": []}

    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    tool_choice: Literal["none", "auto"] = "none"  # these mean the same, since there are no tools

    @property
    def is_prompt_only(self) -> bool:
        """Returns whether the client wants only the prompt back, which is how it scores a text."""
        return self.echo and self.max_tokens == 0

    def is_cheap_to_prepare(self) -> bool:
        has_one_prompt = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return super().is_cheap_to_prepare() and has_one_prompt

    def prompts(self) -> list[str | list[int]]:
        """Returns `prompt` as a list of prompts, each a text or a list of token ids.

        Raises BadRequest if `prompt` mixes bare token ids with whole prompts.
        """
        if isinstance(self.prompt, str):
            return [self.prompt]

        token_ids = [item for item in self.prompt if isinstance(item, int)]
        if len(token_ids) == len(self.prompt):
            return [token_ids]
        if token_ids:
            message = "prompt mixes token ids with whole prompts. Put each prompt's ids in a list of their own."
            raise BadRequest(message, param="prompt")
        return [item for item in self.prompt if not isinstance(item, int)]


def prepare_completion(model: ServedModel, body: CompletionBody) -> PreparedRequest:
    """Returns the engine's requests, `n` for each prompt in the order of the choices, and their formatter.

    Raises Refused if the request cannot be met, and ServerBusy if the server is full.
    """
    params = body.sampling_params()
    prompts = body.prompts()
    if body.is_prompt_only:
        params["max_tokens"] = 1  # the engine must generate a token, which the formatter drops
    model.engine.check_capacity(len(prompts) * body.n)

    requests = []
    num_prompt_tokens = 0
    for number, prompt in enumerate(prompts, 1):
        name = f"Prompt {number:,} of {len(prompts):,}" if len(prompts) > 1 else "The prompt"
        request = model.engine.preprocessor.prepare(
            prompt, params, chat=False, prompt_name=name, logprobs=body.logprobs
        )
        request = replace(request, score_prompt=body.echo and body.logprobs is not None)
        requests += body.requests_for_choices(request)
        num_prompt_tokens += len(request.token_ids)

    return PreparedRequest(requests, CompletionFormatter(body, model, num_prompt_tokens), body.stream)


@dataclass
class _PendingEcho:
    """A prompt that has yet to be sent back at the start of a choice's text."""

    text: str | None  # None if the text must be decoded from the prompt's token ids
    answer_ids: list[int] = field(default_factory=list)  # the tokens generated while the echo was held back


class CompletionFormatter(ChoicesFormatter):
    """Formats outputs as text choices, with the prompt before each if the client asks for `echo`."""

    def __init__(self, body: CompletionBody, model: ServedModel, num_prompt_tokens: int) -> None:
        header = {"id": random_id("cmpl-"), "object": "text_completion", "model": model.name}
        super().__init__(body, num_prompt_tokens, header)
        self._is_prompt_only = body.is_prompt_only
        self._tokenizer = model.engine.preprocessor.tokenizer
        self._renderer = model.token_renderer
        # Both are keyed by the index of the choice.
        self._pending_echoes = dict(enumerate(_echoes_for_choices(body)))
        self._offset_streams: dict[int, TextStream] = {}

    def format_choice(self, output: SequenceOutput) -> Json:
        """Returns the entry of `choices`. If only the prompt is wanted, the generated token is dropped."""
        if self._is_prompt_only:
            output = output._replace(token_ids=(), text="", likelihoods=output.likelihoods[:-1], finish_reason="length")
        return super().format_choice(output)

    def _format_content(self, output: SequenceOutput, is_first: bool) -> Json:
        """Returns the choice's `text`, after any echo of the prompt, with its `logprobs` if they were asked for."""
        content: Json = {"text": self._take_echo(output) + output.text}
        if output.request.logprobs is not None:
            content["logprobs"] = self._format_logprobs(output, is_first)
        return content

    def _take_echo(self, output: SequenceOutput) -> str:
        """Returns the prompt's text if it is due before this output, which happens once for a choice, or else "".

        A prompt of token ids may end inside a character, so its text is held back until the answer has some text.
        """
        echo = self._pending_echoes.get(output.sequence_index)
        if echo is None:
            return ""
        echo.answer_ids += output.token_ids
        if echo.text is None and not (output.text or output.finish_reason):
            return ""

        del self._pending_echoes[output.sequence_index]
        if echo.text is not None:
            return echo.text
        detokenizer = Detokenizer.of(output.request, self._tokenizer)
        prompt_text, _ = detokenizer.split_texts(output.request.token_ids, echo.answer_ids)
        return prompt_text

    def _format_logprobs(self, output: SequenceOutput, is_first: bool) -> Json:
        """Returns the `logprobs` of an output's tokens. With `echo`, the first output also has the prompt's."""
        request = output.request
        token_ids = list(output.token_ids)
        likelihoods: list[Likelihood | None] = list(output.likelihoods)
        if is_first:
            if request.score_prompt:
                token_ids = [*request.token_ids, *token_ids]
                likelihoods = [None, *likelihoods]  # nothing predicts the first token
                request = replace(request, continues_text=False)  # offsets count from the start of the prompt
            self._offset_streams[output.sequence_index] = TextStream(Detokenizer.of(request, self._tokenizer))

        text_stream = self._offset_streams[output.sequence_index]
        text_offsets = []
        for token_id in token_ids:
            text_offsets.append(text_stream.num_chars_sent)
            text_stream.add([token_id])

        return {
            "tokens": [self._renderer.display_text(token_id) for token_id in token_ids],
            "token_logprobs": [likelihood.logprob if likelihood else None for likelihood in likelihoods],
            "top_logprobs": [self._format_top_logprobs(*pair) for pair in zip(token_ids, likelihoods, strict=True)],
            "text_offset": text_offsets,
        }

    def _format_top_logprobs(self, token_id: int, likelihood: Likelihood | None) -> dict[str, float] | None:
        """Returns the log probabilities of a token and its alternatives, by text, or None for an unscored token.

        If two tokens have the same text, the likelier one is kept.
        """
        if likelihood is None:
            return None
        top: dict[str, float] = {}
        for candidate_id, logprob in (*likelihood.top, (token_id, likelihood.logprob)):
            top.setdefault(self._renderer.display_text(candidate_id), logprob)
        return top


def _echoes_for_choices(body: CompletionBody) -> Sequence[_PendingEcho]:
    """Returns the echo of each choice, or an empty list without `echo`.

    A truncated prompt is echoed as the model read it.
    """
    if not body.echo:
        return []
    echoes = []
    for prompt in body.prompts():
        text = prompt if isinstance(prompt, str) and body.truncate_prompt_tokens is None else None
        echoes += [_PendingEcho(text) for _ in range(body.n)]
    return echoes
