"""What an engine is asked, and what it answers."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from msgspec import Meta, field

from pipeline.errors import Failed
from pipeline.spec.base import Array, Frozen, Positive

FinishReason = Literal["stop", "length"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
LOCAL_OWNER = "local"  # of the prefixes of a run, or of an engine that a Python program has loaded


class Message(Frozen, frozen=True, omit_defaults=True):
    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[dict[str, Any], ...] = ()
    tool_call_id: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # any other field, since a template may read any

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    def as_dict(self) -> dict[str, Any]:
        """As a template is given it."""
        fields = {name: value for name in self.__struct_fields__ if (value := getattr(self, name)) not in (None, ())}
        extra: dict[str, Any] = fields.pop("extra")
        return fields | ({"tool_calls": list(self.tool_calls)} if self.tool_calls else {}) | extra

    def __hash__(self) -> int:
        return hash((self.role, self.content))


Chat = tuple[Message, ...]
TemplateArgs = Mapping[str, Any]


class PromptRow(Frozen, frozen=True, omit_defaults=True):
    """A prompt with settings of its own, which win over `prompts.system` and `prompts.template_args`."""

    prompt: str | Chat
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(given: "Asked") -> "PromptRow":
        return given if isinstance(given, PromptRow) else PromptRow(given)


Asked = str | Chat | PromptRow


def asked(prompt: str | Chat, system: str | None, template_args: dict[str, Any] | None) -> Asked:
    """A prompt that has no settings stays bare, so that it has one form and one digest."""
    return PromptRow(prompt, system, template_args or {}) if system or template_args else prompt


class GivenPrompts(NamedTuple):
    origin: str
    prompts: list[Asked]
    notes: tuple[str, ...] = ()  # on how their file was read


class Generation(Frozen, frozen=True):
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
        return hash((self.max_new_tokens, self.temperature, self.seed))  # a mapping has no hash


class Prompt(Frozen, frozen=True):
    content: str | Chat
    token_ids: tuple[int, ...]
    dropped_tokens: int = 0
    templated: bool = False
    # The row's own.
    system: str | None = None
    template_args: dict[str, Any] | None = None

    @property
    def asked(self) -> Asked:
        return asked(self.content, self.system, self.template_args)

    def request(self, generation: Generation) -> "GenerateRequest":
        continues = not self.templated or bool((self.template_args or {}).get("continue_final_message"))
        return GenerateRequest(self.token_ids, generation, continues_text=continues)


class StopFilter(Protocol):
    """Follows one answer, and knows its reasoning and tool calls from its plain text."""

    def allows(self, text: str, start: int, end: int) -> bool:
        """Whether the stop string at text[start:end] may end the answer. `end` never falls from call to call."""


class StopRules(Frozen, frozen=True):
    """What a server's request adds to `generation.stop` and the model's end tokens."""

    min_tokens: int = 0  # nothing ends the answer within this many tokens
    token_ids: tuple[int, ...] = ()  # more end tokens, which `ignore_eos` does not lift
    include_in_output: bool = False  # the text keeps the stop string or end token
    new_filter: Callable[[], StopFilter] | None = None  # without one, a stop string counts anywhere


class GenerateRequest(Frozen, frozen=True):
    token_ids: tuple[int, ...]
    generation: Generation
    # Asks for Partial updates before the answer. Beam search, and some backends, send none.
    stream: bool = False
    # Asks for each new token's Likelihood, with this many alternatives. Not every backend can; beam search cannot.
    logprobs: int | None = None
    score_prompt: bool = False  # the likelihoods then begin at the prompt's second token
    # The text is then what the answer adds to the prompt's. A chat's answer is a text of its own.
    continues_text: bool = False
    # An llguidance grammar that the answer follows, in place of the one for `generation.json_schema`.
    grammar: str | None = None
    reuse_prefix: bool = True  # whether keys and values that an earlier request left may stand for the prompt's start
    # Only requests with the same owner share prefixes. None is an anonymous client of a server.
    cache_owner: str | None = LOCAL_OWNER
    stop_rules: StopRules = StopRules()
    priority: int = 0  # of the requests that wait for a place in the batch, the lowest goes first


class ScoreRequest(Frozen, frozen=True):
    """Asks how likely each token from `start` on is, given those before it."""

    token_ids: tuple[int, ...]
    start: int = 1
    keep_logits: bool = False
    # Tokens from here on are fed one at a time, through the KV cache as in generation.
    decode_from: int | None = None
    reuse_prefix: bool = True
    priority: int = 0


class Likelihood(Frozen, frozen=True):
    """Natural logarithms of the model's own probabilities, before any temperature or penalty."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens in that place, best first


class Partial(Frozen, frozen=True):
    """What a streamed generation has gained since its last update. Its last token comes only in the answer."""

    token_ids: tuple[int, ...]
    likelihoods: tuple[Likelihood, ...] = ()


class Generated(Frozen, frozen=True):
    token_ids: tuple[int, ...]
    text: str
    finish_reason: FinishReason
    # Seconds from joining the batch to the end of each step.
    step_times: tuple[float, ...]
    likelihoods: tuple[Likelihood, ...] = ()
    cached_tokens: int = 0  # of the prompt, whose keys and values were reused
    guessed: int = 0  # tokens that were speculated
    accepted: int = 0  # those of them that the answer has
    preemptions: int = 0  # times that it gave up its place in a full KV cache, and was resumed


class Scored(Frozen, frozen=True):
    logprobs: tuple[float, ...]  # natural logarithms, one for each scored token
    greedy: bool  # whether greedy decoding gives exactly these tokens
    logits: Array | None = None  # [scored tokens, vocabulary]


Request = GenerateRequest | ScoreRequest
Answer = Generated | Scored
Update = Answer | Partial
Sink = Callable[[Update | Failed], None]
