"""From what a client asked to a request that the engine can take, or to a refusal in the client's own words."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.config.keys import checked
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.planning.backends import rules_of
from pipeline.requests.encoder import Encoder
from pipeline.requests.limits import Promises, Room
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Chat, Generation

MAX_STOPS, MAX_STOP_CHARS = 32, 256  # rank 0 looks for them at every step, on everyone's time
_SEEDS = 2**63
_CHARS_PER_TOKEN = 16  # far more than in any ordinary text

# The names that the protocols have for our generation settings, where they differ.
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "beam_width": "num_beams",
    "stop_words": "stop",
    "random_seed": "seed",
}


class _RequestRoom(Room):
    def explain(self, length: int) -> str:
        limit = "max_input_len" if self.tokens == self.promises.max_input_len else "max_seq_len"
        return f"has {length:,} tokens, which is too many for {self.promises.cite(limit)}. Shorten it."


class Intake:
    """What a client leaves unsaid is as `pipeline run` would have it."""

    def __init__(self, engine: EngineSpec, defaults: Generation, tokenizer: Tokenizer) -> None:
        self.engine, self.defaults, self.tokenizer = engine, defaults, tokenizer
        self._promises = Promises.built(engine.limits, engine.model)
        self._room = _RequestRoom(self._promises, 1)

    def prompt(self, content: str | Chat | list[int], *, chat: bool) -> tuple[int, ...]:
        encoder = Encoder(self.tokenizer, self.engine.model.vocab_size, chat, "error")
        try:
            if not isinstance(content, list):
                self._check_size(content)
                return encoder.encode(content, self._room).token_ids
            if not 0 < len(content) <= self._room.tokens:
                raise Refused(self._room.explain(len(content)) if content else "is empty. Give it some tokens.")
        except Refused as refusal:
            raise Refused(f"The prompt {refusal.problems[0]}") from None
        self.check_ids(content, "The prompt")
        return tuple(content)

    def check_ids(self, ids: Sequence[int], name: str) -> None:
        size = self.engine.model.vocab_size
        if outside := [token for token in ids if not 0 <= token < size]:
            raise Refused(f"{name} has the token id {outside[0]}, but the model's ids run from 0 to {size - 1}.")

    def check_logprobs(self, generation: Generation) -> None:
        if self.engine.backend.startswith("trtllm"):
            raise Refused(f"logprobs is not supported with backend={self.engine.backend}. Drop it.")
        if generation.num_beams > 1:
            raise Refused("logprobs is not supported with beam search. Try num_beams=1.")

    def generation(self, asked: Mapping[str, Any], prompt_length: int) -> Generation:
        """`asked` has the protocol's names."""
        names = {_SETTINGS.get(name, name): name for name in asked}
        if twice := [name for name in asked if name not in names.values()]:
            raise Refused(f"{twice[0]} and {names[_SETTINGS.get(twice[0], twice[0])]} are one setting. Give one.")
        changes = {setting: _checked(setting, name, asked[name]) for setting, name in names.items()}
        # The server's way of decoding gives way to the client's.
        if changes.get("num_beams", 1) > 1:
            changes.setdefault("temperature", 0.0)
        if changes.get("temperature"):
            changes.setdefault("num_beams", 1)
        changes.setdefault("seed", self.defaults.seed or secrets.randbelow(_SEEDS))
        left = self._promises.seq_len - prompt_length
        changes.setdefault("max_new_tokens", min(self.defaults.max_new_tokens, left))
        generation = replace(self.defaults, **changes)

        if generation.max_new_tokens > left:
            name = names["max_new_tokens"]
            raise Refused(
                f"The prompt has {prompt_length:,} tokens; with {name}={generation.max_new_tokens} that exceeds "
                f"{self._promises.cite('max_seq_len')}. Try {name}={left}."
            )
        beams = f"{names.get('num_beams', 'num_beams')}={generation.num_beams}"
        if generation.num_beams > self.engine.limits.max_beam_width:
            raise Refused(f"{beams} exceeds {self._promises.cite('max_beam_width')}. Ask for fewer.")
        if generation.num_beams > 1 and generation.temperature:
            raise Refused(f"{beams} searches, and temperature={generation.temperature} samples. Drop one of them.")
        rules_of(self.engine.backend).check_generation(generation, self.engine)
        return generation

    def _check_size(self, content: str | Chat) -> None:
        """Tokenizing megabytes would hold up every other client, and their beginning is enough to refuse them."""
        text = content if isinstance(content, str) else "\n".join(message.content for message in content)
        enough = 2 * _CHARS_PER_TOKEN * self._room.tokens
        if len(text) > enough and (least := len(self.tokenizer.encode(text[:enough]))) > 2 * self._room.tokens:
            raise Refused(self._room.explain(least).replace("has", "has over", 1))
        if not isinstance(content, str) and len(content) > self._room.tokens:
            raise Refused(self._room.explain(len(content)).replace("tokens", "messages", 1))


def sibling(generation: Generation, number: int) -> Generation:
    """For one of several answers to a prompt. The first keeps the seed, and so equals a run's."""
    return replace(generation, seed=(generation.seed + (number << 32)) % _SEEDS)


def _checked(setting: str, name: str, value: Any) -> Any:
    if setting == "seed":
        return value % _SEEDS
    if setting == "stop":
        value = [value] if isinstance(value, str) else value
        if len(value) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARS for stop in value):
            raise Refused(f"{name} takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARS} characters.")
    try:
        return checked(f"generation.{setting}", value)
    except Refused as refusal:
        raise Refused(refusal.problems[0].replace(f"generation.{setting}", name, 1)) from None
