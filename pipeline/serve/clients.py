"""A client's request in our terms, and a refusal in the client's."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.encoder import Content
from pipeline.requests.limits import PromptBudget
from pipeline.requests.tools import Assistant
from pipeline.requests.validator import Validator
from pipeline.serve.options import RequestOptions
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation

MAX_STOPS, MAX_STOP_CHARS = 32, 256  # rank 0 looks for them at every step, on everyone's time
_SEEDS = 2**63
# The names that the protocols have for our generation settings, where they differ.
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "response_format": "json_schema",
    "text.format": "json_schema",
    "beam_width": "num_beams",
    "stop_words": "stop",
    "random_seed": "seed",
}

_NOT_WITH_BEAMS: dict[str, Any] = {
    "temperature": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": None,
}
Code = Literal["invalid_value", "unsupported_parameter", "context_length_exceeded"]


class BadRequest(Refused):
    """With what a client's program goes by: the field at fault, and the kind of fault."""

    def __init__(self, *problems: str, param: str | None, code: Code = "invalid_value") -> None:
        super().__init__(*problems)
        self.param, self.code = param, code


def unsupported(param: str, message: str) -> BadRequest:
    return BadRequest(message, param=param, code="unsupported_parameter")


@contextmanager
def blaming(field: str, *others: str) -> Iterator[None]:
    """For refusals that are in the protocol's words already. One that begins with another field is about that one."""
    try:
        yield
    except Refused as refusal:
        raise BadRequest(*refusal.problems, param=next(filter(refusal.problems[0].startswith, others), field)) from None


def open_ended(plan: Plan, config: Config) -> Plan:
    """A run's default length suits a test. A client that gives no limit expects a whole answer."""
    if config.stated("generation.max_new_tokens"):
        return plan
    return replace(plan, generation=replace(plan.generation, max_new_tokens=plan.engine.limits.max_seq_len))


class ClientRequests:
    """Fills a request's missing settings from `generation` and `prompts`, and has it validated."""

    def __init__(self, engine: EngineSpec, defaults: Generation, prompts: PromptSettings, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer, self._defaults = engine, tokenizer, defaults
        self._validator = Validator.of(engine, tokenizer)
        # A server cuts no prompt, and its templates read the clock.
        self._prompts = PromptSettings(system=prompts.system, template_args=prompts.template_args)
        self.assistant = Assistant(self._validator, prompts.template_args)

    def request(
        self,
        content: Content,
        asked: Mapping[str, Any],
        *,
        chat: bool,
        name: str = "The prompt",
        field: str = "prompt",
        logprobs: int | None = None,
        tools: bool = False,
    ) -> GenerateRequest:
        """`asked` has the protocol's names for settings and options, and `field` is its name for the content."""
        options, asked = RequestOptions.split(asked)
        names = {_SETTINGS.get(theirs, theirs): theirs for theirs in asked}
        for theirs, value in asked.items():
            if (other := names[_SETTINGS.get(theirs, theirs)]) != theirs and value != asked[other]:
                raise BadRequest(f"{theirs} and {other} are one setting. Give one.", param=theirs)
        validator = self._validator
        with _in_clients_words(names, names.get("json_schema")):  # only a schema's refusals may name no setting
            changes = {ours: _bounded(ours, theirs, asked[theirs]) for ours, theirs in names.items()}
            generation = validator.generation(self._defaults_for(changes, tools), **changes)
        if logprobs is not None:
            with _in_clients_words(names, "logprobs", code="unsupported_parameter"):
                validator.check_logprobs(generation)
        with _in_clients_words(names, field, name):
            prompt = validator.encoder(replace(self._prompts, chat=chat)).encode(content, validator.limits.budget(1))
        if "max_new_tokens" in changes:
            with _in_clients_words(names, names["max_new_tokens"], name):
                PromptBudget(validator.limits, generation.max_new_tokens).check(len(prompt.token_ids))
        new_tokens = min(generation.max_new_tokens, validator.limits.seq_len - len(prompt.token_ids))
        request = prompt.request(replace(generation, max_new_tokens=new_tokens))
        return replace(request, logprobs=logprobs, cache_owner=options.cache_owner())

    def check_ids(self, ids: Sequence[int]) -> None:
        with _in_clients_words({}, "tokens", "The list"):
            if ids:
                self._validator.encoder(PromptSettings()).check_ids(ids)

    def _defaults_for(self, changes: Mapping[str, Any], tools: bool) -> Generation:
        """The server's way of decoding gives way to the client's."""
        defaults = replace(self._defaults, seed=self._defaults.seed or secrets.randbelow(_SEEDS))
        if changes.get("num_beams", 1) > 1:
            defaults = replace(defaults, **_NOT_WITH_BEAMS)
        if any(map(changes.get, _NOT_WITH_BEAMS)):
            defaults = replace(defaults, num_beams=1)
        if tools or changes.get("json_schema") is not None:
            defaults = replace(defaults, num_beams=1, stop=(), ignore_eos=False)
        return defaults


def sibling(generation: Generation, place: int) -> Generation:
    """For one of several answers to a prompt. The first keeps the seed, and so equals a run's."""
    return replace(generation, seed=(generation.seed + (place << 32)) % _SEEDS)


def _bounded(setting: str, name: str, value: Any) -> Any:
    if setting == "stop":
        value = [value] * bool(value) if isinstance(value, str) else value
        if len(value) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARS for stop in value):
            raise BadRequest(
                f"{name} takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARS} characters.", param=name
            )
    return value % _SEEDS if setting == "seed" else value


@contextmanager
def _in_clients_words(
    used: Mapping[str, str], field: str | None = None, subject: str = "", code: Code = "invalid_value"
) -> Iterator[None]:
    """With the client's names for settings, and only the fixes that a client can make."""
    names = {f"generation.{ours}": used.get(ours, ours) for ours in Generation.__struct_fields__}
    try:
        yield
    except BadRequest:
        raise
    except Refused as refusal:
        told = []
        for problem in (refusal.about(subject) if subject else refusal).details:
            fixes = [fix for fix in problem.fixes if fix.keys() <= names.keys()]
            advice = problem.advice or "Shorten it" * (bool(problem.fixes) and not fixes)
            told.append(problem._replace(fixes=fixes, advice=advice).sentence(names))
        first = refusal.details[0]
        code = "context_length_exceeded" if _is_overflow(first) else code
        raise BadRequest(*told, param=names.get(first.key or "", field), code=code) from None


def _is_overflow(problem: Problem) -> bool:
    """Of the problems that have a limit, only a prompt's length is no setting."""
    return problem.limit is not None and problem.key is None
