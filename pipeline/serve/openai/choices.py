"""What /v1/completions and /v1/chat/completions share: the parameter `n`, and a response that lists choices."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.errors import unsupported_parameter
from pipeline.serve.openai.errors import ErrorInfo
from pipeline.serve.openai.formatting import OutputFormatter, TokenUsage, encode_event
from pipeline.serve.openai.protocol import GenerationBody, Json, StreamOptions, add_response_format
from pipeline.serve.options import STRUCTURED_OUTPUT_FIELDS
from pipeline.serve.preprocessing import with_seed_for_choice
from pipeline.spec.work import GenerateRequest

NumTopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_DONE_EVENT = b"data: [DONE]\n\n"


class ChoicesBody(GenerationBody, kw_only=True):
    """The fields that both completion routes have."""

    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: Json | None = None
    return_token_ids: bool = False

    def sampling_params(self) -> Json:
        params = super().sampling_params()
        params["n"] = self.n
        if self.response_format is not None:
            add_response_format(params, self.response_format, "response_format")
        return params

    def is_cheap_to_prepare(self) -> bool:
        has_grammar = self.response_format or any(getattr(self, name) is not None for name in STRUCTURED_OUTPUT_FIELDS)
        return self.n == 1 and not has_grammar

    def requests_for_choices(self, request: GenerateRequest) -> list[GenerateRequest]:
        """Returns `n` copies of one prompt's request, each with its own seed and with the body's `stream` flag.

        Raises BadRequest if `n` is above 1 with beam search.
        """
        if self.n > 1 and request.generation.num_beams > 1:
            message = f"n={self.n} is not supported with beam search, which gives only its best beam. Drop one of them."
            raise unsupported_parameter("n", message)
        return [
            replace(request, stream=self.stream, generation=with_seed_for_choice(request.generation, index))
            for index in range(self.n)
        ]


class ChoicesFormatter(OutputFormatter):
    """Formats outputs as a list of choices. A whole answer is a single output, so it takes the same path as a chunk."""

    def __init__(self, body: ChoicesBody, num_prompt_tokens: int, header: Json) -> None:
        """Takes in `header` the `id`, `object` and `model` fields that every chunk repeats."""
        super().__init__(num_prompt_tokens, body.n)
        self._body = body
        self._header = header | {"created": int(time.time())}
        self._num_output_tokens: dict[int, int] = {}  # the tokens so far, by the index of each choice that has begun

    def format_response(self, outputs: Sequence[SequenceOutput]) -> Json:
        choices = [self.format_choice(output) for output in outputs]
        return self._format_envelope(choices, self.usage)

    def format_stream_output(self, output: SequenceOutput) -> bytes:
        choice = self.format_choice(output)
        options = self._body.stream_options
        usage = None
        if options.include_usage and options.continuous_usage_stats:
            usage = self._usage_of_choice(output)
        return encode_event(self._format_envelope([choice], usage))

    def format_stream_end(self) -> bytes:
        if self._body.stream_options.include_usage:
            return encode_event(self._format_envelope([], self.usage)) + _DONE_EVENT
        return _DONE_EVENT

    def format_stream_error(self, error: ErrorInfo) -> bytes:
        return encode_event(error.to_json()) + _DONE_EVENT

    def format_choice(self, output: SequenceOutput) -> Json:
        """Returns the entry of `choices` for one output, and counts the output's tokens."""
        index = output.sequence_index
        is_first = index not in self._num_output_tokens
        self._num_output_tokens[index] = self._num_output_tokens.get(index, 0) + len(output.token_ids)
        self._add_to_usage(output)

        choice: Json = {"index": index, "finish_reason": output.finish_reason, "logprobs": None}
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
            if is_first:
                choice["prompt_token_ids"] = output.request.token_ids
        return choice | self._format_content(output, is_first)

    @abstractmethod
    def _format_content(self, output: SequenceOutput, is_first: bool) -> Json:
        """Returns the fields of a choice that differ between the routes. `is_first` marks a choice's first output."""

    def _usage_of_choice(self, output: SequenceOutput) -> TokenUsage:
        """Returns the usage so far of the output's own choice, which is what vLLM's `continuous_usage_stats` gives."""
        cached_tokens = output.final.cached_tokens if output.final else 0
        return TokenUsage(len(output.request.token_ids), self._num_output_tokens[output.sequence_index], cached_tokens)

    def _format_envelope(self, choices: Sequence[Json], usage: TokenUsage | None) -> Json:
        """Returns a whole response, or one chunk, around the given choices."""
        counts = None
        if usage:
            counts = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            }
        return self._header | {"choices": choices, "usage": counts}
