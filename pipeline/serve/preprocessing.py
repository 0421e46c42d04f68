"""A client's request in our terms, and a refusal in the client's."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.encoder import PromptContent
from pipeline.requests.limits import PromptBudget, TruncationBudget
from pipeline.requests.tools.assistant import Assistant
from pipeline.requests.tools.stops import special_token_stops
from pipeline.requests.validator import Validator
from pipeline.serve.options import GUIDE_FIELDS, RequestOptions
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation, Prompt

MAX_STOPS, MAX_STOP_CHARS = 32, 256  # rank 0 looks for them at every step, on everyone's time
_SEEDS = 2**63
# The names that the protocols have for our generation settings, where they differ.
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "response_format": "json_schema",
    "text.format": "json_schema",
    **dict.fromkeys(GUIDE_FIELDS, "json_schema"),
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


class RequestPreprocessor:
    """Fills a request's missing settings from `generation` and `prompts`, and has it validated."""

    def __init__(self, engine: EngineSpec, defaults: Generation, prompts: PromptSettings, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer, self._defaults = engine, tokenizer, defaults
        self._validator = Validator.for_engine(engine, tokenizer)
        # A server cuts no prompt, and its templates read the clock.
        self._prompts = PromptSettings(system=prompts.system, template_args=prompts.template_args)
        self.assistant = Assistant(self._validator, prompts.template_args)

    def request(
        self,
        content: PromptContent,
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
        validator, words = self._validator, _Wording(names, self._validator.limits.seq_len)
        with words.refusing(names.get("json_schema")):  # only a schema's refusals may name no setting
            changes = {ours: _bounded(ours, theirs, asked[theirs]) for ours, theirs in names.items()}
            generation = self._generation(changes, options, tools)
        if logprobs is not None:
            with words.refusing("logprobs", code="unsupported_parameter"):
                validator.check_logprobs(generation)
        is_capped = "max_new_tokens" in changes
        if is_capped and options.min_tokens > generation.max_new_tokens:
            cap = f"{names['max_new_tokens']}={generation.max_new_tokens}"
            raise BadRequest(f"min_tokens={options.min_tokens} exceeds {cap}. Lower it.", param="min_tokens")
        # The prompt must leave room for what the client itself asks for. The server's own cap shrinks to fit.
        budget = PromptBudget(validator.limits, generation.max_new_tokens if is_capped else max(1, options.min_tokens))
        with words.refusing(field, name):
            prompt = self._prompt(content, chat, options, budget)
        length_field = names.get("max_new_tokens", "min_tokens" if options.min_tokens else field)
        with words._replace(used={"max_new_tokens": length_field}).refusing(length_field, name):
            budget.check(len(prompt.token_ids))
        new_tokens = min(max(generation.max_new_tokens, options.min_tokens), words.seq_len - len(prompt.token_ids))
        request = prompt.request(replace(generation, max_new_tokens=new_tokens))
        return replace(
            request,
            logprobs=logprobs,
            grammar=options.guide.lark if options.guide else None,
            cache_owner=options.cache_owner(),
            stop_rules=options.stop_rules(),
            priority=options.priority,
        )

    def check_ids(self, ids: Sequence[int]) -> None:
        with _Wording({}, self._validator.limits.seq_len).refusing("tokens", "The list"):
            if ids:
                self._validator.encoder(PromptSettings()).check_ids(ids)

    def _generation(self, changes: Mapping[str, Any], options: RequestOptions, tools: bool) -> Generation:
        defaults = self._defaults_for(changes, options, tools)
        if options.guide or changes.get("json_schema", defaults.json_schema) is not None:
            changes = {**changes, "stop": special_token_stops(changes.get("stop", defaults.stop), self.tokenizer)}
        generation = self._validator.generation(defaults, **changes)
        if problems := list(options.problems(generation, self._validator)):
            raise Refused(*problems)
        return generation

    def _defaults_for(self, changes: Mapping[str, Any], options: RequestOptions, tools: bool) -> Generation:
        """The server's way of decoding gives way to the client's."""
        defaults = replace(self._defaults, seed=self._defaults.seed or secrets.randbelow(_SEEDS))
        if changes.get("num_beams", 1) > 1:
            defaults = replace(defaults, **_NOT_WITH_BEAMS)
        elif not defaults.temperature and "temperature" not in changes and _asks_for_sampling(changes, options):
            defaults = replace(defaults, temperature=1.0, num_beams=1)  # OpenAI's default
        if any(map(changes.get, _NOT_WITH_BEAMS)) or options.min_tokens or options.stop_token_ids:
            defaults = replace(defaults, num_beams=1)
        if tools or options.guide or changes.get("json_schema") is not None:
            defaults = replace(defaults, num_beams=1, stop=(), ignore_eos=False)
        return defaults

    def _prompt(self, content: PromptContent, chat: bool, options: RequestOptions, budget: PromptBudget) -> Prompt:
        encoder, limits = self._validator.encoder(replace(self._prompts, chat=chat)), self._validator.limits
        if options.truncate_prompt_tokens is None:
            return encoder.encode(content, limits.budget(1))
        prompt = encoder.encode(content, TruncationBudget(limits, 1))
        return replace(prompt, token_ids=options.truncated(prompt.token_ids, max(1, budget.tokens)))


def _asks_for_sampling(changes: Mapping[str, Any], options: RequestOptions) -> bool:
    """Whether the request has a field that would do nothing under greedy decoding."""
    narrows = changes.get("top_p", 1) < 1 or changes.get("top_k", 0) > 1 or changes.get("min_p", 0) > 0
    return bool(narrows) or options.n > 1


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


class _Wording(NamedTuple):
    """Words a refusal with the client's names for settings, and only the fixes that a client can make."""

    used: Mapping[str, str]  # the client's name for each setting that it gave
    seq_len: int

    @contextmanager
    def refusing(self, field: str | None, subject: str = "", code: Code = "invalid_value") -> Iterator[None]:
        names = {f"generation.{ours}": self.used.get(ours, ours) for ours in Generation.__struct_fields__}
        names |= {name: name for name in (*RequestOptions.__struct_fields__, *GUIDE_FIELDS)}
        try:
            yield
        except BadRequest:
            raise
        except Refused as refusal:
            told = []
            for problem in (refusal.about(subject) if subject else refusal).details:
                fixes = [fix for fix in problem.fixes if fix.keys() <= names.keys()]
                advice = problem.advice
                if problem.fixes and not fixes:
                    advice = advice or "Shorten it"
                told.append(problem._replace(fixes=fixes, advice=advice).sentence(names))
            first = refusal.details[0]
            if _is_overflow(first):
                code = "context_length_exceeded"
                # OpenAI's and vLLM's words. LiteLLM and others know an overflow by them, and not by the code.
                told.insert(0, f"This model's maximum context length is {self.seq_len} tokens.")
            raise BadRequest(*told, param=names.get(first.key or "", field), code=code) from None


def _is_overflow(problem: Problem) -> bool:
    """Of the problems that have a limit, only a prompt's length is no setting."""
    return problem.limit is not None and problem.key is None
