"""What an engine is asked, and what it answers."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta

from pipeline.errors import Failed
from pipeline.spec.base import Array, Frozen, Positive

FinishReason = Literal["stop", "length"]


class Message(Frozen, frozen=True):
    role: str
    content: str


Chat = tuple[Message, ...]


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


class Prompt(Frozen, frozen=True):
    content: str | Chat
    token_ids: tuple[int, ...]
    dropped_tokens: int = 0


class GenerateRequest(Frozen, frozen=True):
    token_ids: tuple[int, ...]
    generation: Generation
    # Asks for Partial updates before the answer. Beam search, and some backends, send none.
    stream: bool = False
    # Asks for each new token's Likelihood, with this many alternatives. Not every backend can; beam search cannot.
    logprobs: int | None = None
    score_prompt: bool = False  # the likelihoods then begin at the prompt's second token


class ScoreRequest(Frozen, frozen=True):
    """Asks how likely each token from `start` on is, given those before it."""

    token_ids: tuple[int, ...]
    start: int = 1
    keep_logits: bool = False
    # Tokens from here on are fed one at a time, through the KV cache as in generation.
    decode_from: int | None = None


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


class Scored(Frozen, frozen=True):
    logprobs: tuple[float, ...]  # natural logarithms, one for each scored token
    greedy: bool  # whether greedy decoding gives exactly these tokens
    logits: Array | None = None  # [scored tokens, vocabulary]


Request = GenerateRequest | ScoreRequest
Answer = Generated | Scored
Update = Answer | Partial
Sink = Callable[[Update | Failed], None]
