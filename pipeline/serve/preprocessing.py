"""Turns a client's prompt and parameters into a validated request for the engine. Both servers use it."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import PromptSettings
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.encoder import PromptContent
from pipeline.requests.limits import PromptBudget, TruncationBudget
from pipeline.requests.tools.assistant import Assistant
from pipeline.requests.tools.stops import special_token_stops
from pipeline.requests.validator import Validator
from pipeline.serve.errors import BadRequest, ErrorCode, translate_refusals
from pipeline.serve.options import STRUCTURED_OUTPUT_FIELDS, RequestOptions, split_options
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation, Prompt

# Rank 0 searches for stop strings at every step, which delays the whole batch.
_MAX_STOP_STRINGS = 32
_MAX_STOP_CHARS = 256
_NUM_SEEDS = 2**63

# The request fields, of OpenAI's API or of Triton, whose `generation` setting has another name.
_SETTING_FOR_FIELD = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "response_format": "json_schema",
    "text.format": "json_schema",
    **dict.fromkeys(STRUCTURED_OUTPUT_FIELDS, "json_schema"),
    "beam_width": "num_beams",
    "stop_words": "stop",
    "random_seed": "seed",
}

# The settings that beam search cannot be combined with, each with the value that turns it off.
_OFF_FOR_BEAM_SEARCH: dict[str, Any] = {
    "temperature": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": None,
}


class RequestPreprocessor:
    """Fills in a request from the server's defaults, tokenizes its prompt, and checks it against the engine."""

    def __init__(self, engine: EngineSpec, defaults: Generation, prompts: PromptSettings, tokenizer: Tokenizer) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self._defaults = defaults
        self._validator = Validator.for_engine(engine, tokenizer)
        # The other prompt settings do not apply: a server never truncates unasked, and its templates use today's date.
        self._prompt_settings = PromptSettings(system=prompts.system, template_args=prompts.template_args)
        self.assistant = Assistant(self._validator, prompts.template_args)

    def prepare(
        self,
        content: PromptContent,
        params: Mapping[str, Any],
        *,
        chat: bool,
        prompt_name: str = "The prompt",
        prompt_field: str = "prompt",
        logprobs: int | None = None,
        has_tools: bool = False,
    ) -> GenerateRequest:
        """Returns the engine's request for one prompt. Raises BadRequest if the request cannot be met.

        `params` are under the API's own field names. An error about the content calls it `prompt_name` in the message
        and `prompt_field` in `param`. If the client gives no `max_tokens`, the server's default is lowered to the room
        that the prompt leaves.
        """
        options, params = split_options(params)
        fields = _fields_by_setting(params)
        # A refusal that names no setting can only be about the schema.
        with self._translate_refusals(fields, fields.get("json_schema")):
            overrides = {setting: _to_setting_value(setting, field, params[field]) for setting, field in fields.items()}
            generation = self._resolve_generation(overrides, options, has_tools)
        if logprobs is not None:
            with self._translate_refusals(fields, "logprobs", code="unsupported_parameter"):
                self._validator.check_logprobs(generation)

        length_field = fields.get("max_new_tokens")
        budget = self._prompt_budget(generation, options, length_field)
        with self._translate_refusals(fields, prompt_field, prompt_name):
            prompt = self._encode_prompt(content, chat, options, budget)
        if length_field is None:
            length_field = "min_tokens" if options.min_tokens else prompt_field
        with self._translate_refusals({"max_new_tokens": length_field}, length_field, prompt_name):
            budget.check(len(prompt.token_ids))

        free_positions = self._validator.limits.seq_len - len(prompt.token_ids)
        max_new_tokens = min(max(generation.max_new_tokens, options.min_tokens), free_positions)
        return replace(
            prompt.request(replace(generation, max_new_tokens=max_new_tokens)),
            logprobs=logprobs,
            grammar=options.grammar.lark if options.grammar else None,
            cache_owner=options.cache_owner(),
            stop_rules=options.stop_rules(),
            priority=options.priority,
        )

    def check_token_ids(self, token_ids: Sequence[int]) -> None:
        """Raises BadRequest, about the field `tokens`, if an id is outside the vocabulary."""
        if not token_ids:
            return
        with self._translate_refusals({}, "tokens", "The list"):
            self._validator.encoder(PromptSettings()).check_ids(token_ids)

    def _translate_refusals(
        self, fields: Mapping[str, str], param: str | None, subject: str = "", code: ErrorCode = "invalid_value"
    ) -> AbstractContextManager[None]:
        """Returns a context that raises refusals as BadRequest. `fields` has the client's name for each setting."""
        field_names = {f"generation.{name}": fields.get(name, name) for name in Generation.__struct_fields__}
        field_names |= {name: name for name in (*RequestOptions.__struct_fields__, *STRUCTURED_OUTPUT_FIELDS)}
        return translate_refusals(field_names, self._validator.limits.seq_len, param, subject, code)

    def _resolve_generation(self, overrides: Mapping[str, Any], options: RequestOptions, has_tools: bool) -> Generation:
        """Returns the server's defaults with the client's overrides. Raises Refused if the result is not valid.

        With a grammar or a schema, only the stop strings that are special tokens are kept.
        """
        defaults = self._compatible_defaults(overrides, options, has_tools)
        has_schema = overrides.get("json_schema", defaults.json_schema) is not None
        if options.grammar or has_schema:
            stop = special_token_stops(overrides.get("stop", defaults.stop), self.tokenizer)
            overrides = {**overrides, "stop": stop}

        generation = self._validator.validate_generation(defaults, **overrides)
        problems = list(options.find_problems(generation, self._validator))
        if problems:
            raise Refused(*problems)
        return generation

    def _compatible_defaults(
        self, overrides: Mapping[str, Any], options: RequestOptions, has_tools: bool
    ) -> Generation:
        """Returns the server's defaults, with those turned off that would conflict with what the client asks for.

        A default seed of 0 becomes a random seed. A greedy default becomes temperature 1 if the request implies
        sampling.
        """
        defaults = replace(self._defaults, seed=self._defaults.seed or secrets.randbelow(_NUM_SEEDS))

        is_greedy_by_default = not defaults.temperature and "temperature" not in overrides
        if overrides.get("num_beams", 1) > 1:
            defaults = replace(defaults, **_OFF_FOR_BEAM_SEARCH)
        elif is_greedy_by_default and _implies_sampling(overrides, options):
            defaults = replace(defaults, temperature=1.0, num_beams=1)  # OpenAI's default temperature

        excludes_beams = any(overrides.get(name) for name in _OFF_FOR_BEAM_SEARCH)
        if excludes_beams or options.min_tokens or options.stop_token_ids:
            defaults = replace(defaults, num_beams=1)
        if has_tools or options.grammar or overrides.get("json_schema") is not None:
            defaults = replace(defaults, num_beams=1, stop=(), ignore_eos=False)
        return defaults

    def _prompt_budget(self, generation: Generation, options: RequestOptions, length_field: str | None) -> PromptBudget:
        """Returns how long the prompt may be. `length_field` is the field in which the client capped the answer.

        The prompt must leave room for the tokens that the client asks for. The server's own cap shrinks to fit. Raises
        BadRequest if `min_tokens` exceeds the client's cap.
        """
        if length_field is None:
            return PromptBudget(self._validator.limits, max(1, options.min_tokens))
        if options.min_tokens > generation.max_new_tokens:
            message = f"min_tokens={options.min_tokens} exceeds {length_field}={generation.max_new_tokens}. Lower it."
            raise BadRequest(message, param="min_tokens")
        return PromptBudget(self._validator.limits, generation.max_new_tokens)

    def _encode_prompt(
        self, content: PromptContent, chat: bool, options: RequestOptions, budget: PromptBudget
    ) -> Prompt:
        """Returns the tokenized prompt. `budget` only sizes a requested truncation, and is not checked."""
        encoder = self._validator.encoder(replace(self._prompt_settings, chat=chat))
        limits = self._validator.limits
        if options.truncate_prompt_tokens is None:
            return encoder.encode(content, limits.budget(1))

        prompt = encoder.encode(content, TruncationBudget(limits, 1))
        return replace(prompt, token_ids=options.truncate(prompt.token_ids, max(1, budget.tokens)))


def with_server_length(plan: Plan, config: Config) -> Plan:
    """Returns the plan with `max_new_tokens` raised to `max_seq_len`, unless the user set `max_new_tokens`.

    A run's default is too short for a server, where a client that gives no limit expects a whole answer.
    """
    if config.stated("generation.max_new_tokens"):
        return plan
    return replace(plan, generation=replace(plan.generation, max_new_tokens=plan.engine.limits.max_seq_len))


def with_seed_for_choice(generation: Generation, choice_index: int) -> Generation:
    """Returns the settings for one of a prompt's `n` choices. Choice 0 keeps the seed, so it matches a run's answer."""
    return replace(generation, seed=(generation.seed + (choice_index << 32)) % _NUM_SEEDS)


def _fields_by_setting(params: Mapping[str, Any]) -> dict[str, str]:
    """Returns the client's field for each setting that it gave. Raises BadRequest if two synonyms disagree."""
    fields = {_SETTING_FOR_FIELD.get(field, field): field for field in params}
    for field, value in params.items():
        synonym = fields[_SETTING_FOR_FIELD.get(field, field)]
        if synonym != field and params[synonym] != value:
            raise BadRequest(f"{field} and {synonym} are the same setting. Give only one.", param=field)
    return fields


def _to_setting_value(setting: str, field: str, value: Any) -> Any:
    """Returns a field's value in the form that its setting takes. Raises BadRequest if `stop` is too large."""
    if setting == "seed":
        return value % _NUM_SEEDS
    if setting != "stop":
        return value

    if isinstance(value, str):
        value = [value] if value else []
    if len(value) > _MAX_STOP_STRINGS or any(len(stop) > _MAX_STOP_CHARS for stop in value):
        message = f"{field} takes up to {_MAX_STOP_STRINGS} strings of up to {_MAX_STOP_CHARS} characters."
        raise BadRequest(message, param=field)
    return value


def _implies_sampling(overrides: Mapping[str, Any], options: RequestOptions) -> bool:
    """Returns whether the request sets `top_p`, `top_k`, `min_p` or `n` to a value that matters only when sampling."""
    has_filter = overrides.get("top_p", 1) < 1 or overrides.get("top_k", 0) > 1 or overrides.get("min_p", 0) > 0
    return bool(has_filter) or options.n > 1
