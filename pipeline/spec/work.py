"""Prompts, generation settings, the requests that an engine takes, and the outputs that it gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from msgspec import Meta, field
from msgspec.structs import asdict

from pipeline.errors import Failed
from pipeline.spec.base import Array, Frozen, Positive

FinishReason = Literal["stop", "length"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
LOCAL_OWNER = "local"  # the cache owner of a run's requests, and of those to an engine that Python has loaded


class Message(Frozen, frozen=True, omit_defaults=True):
    """One message of a chat, with the fields of OpenAI's API."""

    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[dict[str, Any], ...] = ()
    tool_call_id: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # any other field, since a template may read any

    @property
    def is_system(self) -> bool:
        """Returns whether this is a system message, which newer OpenAI clients call "developer"."""
        return self.role in ("system", "developer")

    def as_dict(self) -> dict[str, Any]:
        """Returns the message as a chat template takes it: without unset fields, and with the `extra` ones."""
        fields = {name: value for name, value in asdict(self).items() if value not in (None, ())}
        del fields["extra"]
        if self.tool_calls:
            fields["tool_calls"] = list(self.tool_calls)
        return fields | self.extra

    def __hash__(self) -> int:
        return hash((self.role, self.content))


Chat = tuple[Message, ...]
TemplateArgs = Mapping[str, Any]


class PromptRow(Frozen, frozen=True, omit_defaults=True):
    """A prompt with settings of its own, which override `prompts.system` and `prompts.template_args`."""

    prompt: str | Chat
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(prompt: "PromptInput") -> "PromptRow":
        """Returns a prompt in any form as a row."""
        return prompt if isinstance(prompt, PromptRow) else PromptRow(prompt)


PromptInput = str | Chat | PromptRow  # a prompt as the user gave it


def make_prompt_input(prompt: str | Chat, system: str | None, template_args: dict[str, Any] | None) -> PromptInput:
    """Returns a row if the prompt has settings, or else the bare prompt, so that it has one form and one digest."""
    if system or template_args:
        return PromptRow(prompt, system, template_args or {})
    return prompt


class Label(Frozen, frozen=True, omit_defaults=True):
    """What a row of a prompt file has beside its prompt. No label reaches the model, or enters a prompt's digest."""

    id: Any = None
    expected: Any = None  # the right answer, or a list of right answers; None if the row has none
    columns: dict[str, Any] = field(default_factory=dict)  # a labelled row's other columns, for the user's scorers


NO_LABEL = Label()


class GivenPrompts(NamedTuple):
    """The user's prompts before they are tokenized, and where they came from."""

    origin: str
    prompts: list[PromptInput]
    notes: tuple[str, ...] = ()  # notes on how their file was read
    labels: Sequence[Label] = ()  # one for each prompt, or none if no row has an id or a right answer
    likely_label_column: str | None = None  # a column that is not scored, though its name suggests right answers


class Generation(Frozen, frozen=True):
    """The `generation` settings. Each field's comment is its description in the reference."""

    max_new_tokens: Positive = 64  # The most tokens in an answer.
    num_beams: Positive = 1  # Above 1 is beam search, which cannot be combined with sampling.
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0  # For beams: higher favours longer answers.
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0  # 0 is greedy; above it, tokens are sampled.
    top_k: Annotated[int, Meta(ge=0)] = 0  # Samples among this many of the likeliest tokens; 0 keeps all.
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0  # The probability mass that sampling keeps.
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0  # Above 1 discourages repeated tokens.
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # Makes sampling repeatable.
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()  # Strings that end an answer, and are cut from it.
    ignore_eos: bool = False  # Goes on past the model's end tokens.
    skip_special_tokens: bool = True  # `false` keeps special tokens in the text, except the one that ends it.
    frequency_penalty: Penalty = 0.0  # Taken from a token's logit for each time that the answer has it.
    presence_penalty: Penalty = 0.0  # Taken from a token's logit once the answer has it.
    logit_bias: dict[str, Bias] | None = None  # Added to logits by token id, as `generation.logit_bias.198=-100`.
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0  # Sampling drops tokens below this share of the best's probability.
    json_schema: Annotated[str, Meta(min_length=1)] | None = None  # A JSON Schema file that every answer follows.

    def __hash__(self) -> int:
        return hash((self.max_new_tokens, self.temperature, self.seed))  # not every field: logit_bias has no hash


class Prompt(Frozen, frozen=True):
    """A tokenized prompt, with the text or chat that it was made from."""

    content: str | Chat
    token_ids: tuple[int, ...]
    dropped_tokens: int = 0  # the tokens that truncation cut
    templated: bool = False  # a chat template was applied
    continues_message: bool = False  # the template left the last message open, for the answer to continue
    # The settings of the prompt's own row, if it had any.
    system: str | None = None
    template_args: dict[str, Any] | None = None
    label: Label = NO_LABEL

    @property
    def prompt_input(self) -> PromptInput:
        """Returns the prompt as the user gave it."""
        return make_prompt_input(self.content, self.system, self.template_args)

    @property
    def continues_text(self) -> bool:
        """Returns whether the answer continues the prompt's text, rather than starting a new message."""
        return not self.templated or self.continues_message

    def request(self, generation: Generation) -> "GenerateRequest":
        """Returns the request that generates an answer to this prompt."""
        return GenerateRequest(self.token_ids, generation, continues_text=self.continues_text)


class StopFilter(Protocol):
    """Decides which stop strings in one answer count, by telling its reasoning and tool calls from its plain text."""

    def allows(self, text: str, start: int, end: int) -> bool:
        """Returns whether the stop string at text[start:end] may end the answer. `end` only grows across calls."""


class StopRules(Frozen, frozen=True):
    """The stop conditions that a server's request adds to `generation.stop` and the model's end tokens."""

    min_tokens: int = 0  # nothing ends the answer within this many tokens
    token_ids: tuple[int, ...] = ()  # more end tokens, which `ignore_eos` does not lift
    include_in_output: bool = False  # the text keeps the stop string or end token
    new_filter: Callable[[], StopFilter] | None = None  # makes a StopFilter; if None, a stop string counts anywhere


class GenerateRequest(Frozen, frozen=True):
    """Asks an engine to generate an answer to a tokenized prompt."""

    token_ids: tuple[int, ...]
    generation: Generation
    # Asks for PartialOutputs before the answer. Beam search, and some backends, send none.
    stream: bool = False
    # Asks for each new token's Likelihood, with this many alternatives. Not every backend can; beam search cannot.
    logprobs: int | None = None
    score_prompt: bool = False  # the likelihoods then begin at the prompt's second token
    # Decodes the answer as a continuation of the prompt's text. A chat's answer is decoded as a text of its own.
    continues_text: bool = False
    # An llguidance grammar that the answer follows, in place of the one for `generation.json_schema`.
    grammar: str | None = None
    reuse_prefix: bool = True  # whether the request may use the prefix cache
    # Only requests with the same owner share prefixes. None is an anonymous client of a server.
    cache_owner: str | None = LOCAL_OWNER
    stop_rules: StopRules = StopRules()
    priority: int = 0  # among waiting requests, the one with the lowest value goes first


class ScoreRequest(Frozen, frozen=True):
    """Asks an engine for the log probability of each token from `start` on, given the tokens before it."""

    token_ids: tuple[int, ...]
    start: int = 1
    keep_logits: bool = False
    top_logprobs: int = 0  # asks for this many alternatives at each position, of a backend that gives no logits
    # Tokens from here on are fed one at a time, through the KV cache as in generation.
    decode_from: int | None = None
    reuse_prefix: bool = True
    priority: int = 0


class Likelihood(Frozen, frozen=True):
    """A token's log probability and its top alternatives, in natural logarithms, before any temperature or penalty."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest token ids at that position with their logprobs, best first


class PartialOutput(Frozen, frozen=True):
    """The tokens that a streamed request gained since its last update. Only the final output has the very last one."""

    token_ids: tuple[int, ...]
    likelihoods: tuple[Likelihood, ...] = ()


class GenerateOutput(Frozen, frozen=True):
    """The final output of a `GenerateRequest`."""

    token_ids: tuple[int, ...]
    text: str
    finish_reason: FinishReason
    # Seconds from joining the batch to the end of each step.
    step_times: tuple[float, ...]
    likelihoods: tuple[Likelihood, ...] = ()
    cached_tokens: int = 0  # prompt tokens whose keys and values came from the prefix cache
    num_draft_tokens: int = 0  # draft tokens that speculation proposed
    num_accepted_tokens: int = 0  # draft tokens that were accepted
    preemptions: int = 0  # times that the request was evicted from a full KV cache, and later recomputed
    queue_time_s: float = 0.0  # from reaching its replica to the start of its first prefill


class ScoreOutput(Frozen, frozen=True):
    """The final output of a `ScoreRequest`."""

    logprobs: tuple[float, ...]  # natural logarithms, one for each scored token
    greedy: bool  # whether greedy decoding gives exactly these tokens
    logits: Array | None = None  # [scored tokens, vocabulary]; None unless the request has `keep_logits`
    likelihoods: tuple[Likelihood, ...] = ()  # one for each scored token, if the request has `top_logprobs`


Request = GenerateRequest | ScoreRequest
FinalOutput = GenerateOutput | ScoreOutput
RequestUpdate = FinalOutput | PartialOutput
UpdateCallback = Callable[[RequestUpdate | Failed], None]


def cache_owner_of(request: Request) -> str | None:
    """Returns the owner whose cached prefixes a request may share. None is an anonymous client of a server."""
    return request.cache_owner if isinstance(request, GenerateRequest) else LOCAL_OWNER
