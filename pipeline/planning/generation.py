"""Fills in the generation settings that the user left open, from the model and from the workload."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config import Config
from pipeline.config.keys import validate_setting
from pipeline.errors import Problem
from pipeline.models.generation_config import PENALTIES, SAMPLING, UNSUPPORTED, UNSUPPORTED_SAMPLING
from pipeline.models.resolve import Model
from pipeline.requests.limits import FixedLimits
from pipeline.spec.plan import Findings
from pipeline.spec.work import Generation, Prompt
from pipeline.text import join_first

MAX_NEW_TOKENS_KEY = "generation.max_new_tokens"
_JSON_TOKENS = 1024
_REASONING_AND_JSON_TOKENS = 4096
_ORIGIN = "the model's generation_config.json"
_MIN_LOGIT_BIAS = -100.0  # the bias that bans a token


def follow_generation_config(config: Config, model: Model, findings: Findings, *, for_server: bool) -> Config:
    """Returns the config with defaults from the model's generation_config.json, for settings that the user left open.

    These are the penalties, suppressed tokens and stop strings, and for a server the sampling settings too. Adds a
    problem for each invalid value, and for fields that no setting supports. A record's config is unchanged.
    """
    if config.is_recorded or not config.settings.generation_config:  # a record has every setting as it was used
        return config
    published = model.generation_config
    generation = config.settings.generation
    chose_temperature = "generation.temperature" in config.chosen
    chose_greedy = chose_temperature and not generation.temperature
    with_sampling = for_server and generation.num_beams == 1 and not chose_greedy

    defaults: dict[str, Any] = {}
    for name, value in _as_generation_settings(published, generation, with_sampling=with_sampling).items():
        key = f"generation.{name}"
        if value is not None and key not in config.chosen:
            with findings.gather():
                defaults[key] = validate_setting(key, value, _ORIGIN)

    unsupported = list(UNSUPPORTED)
    if with_sampling and not chose_temperature:
        unsupported += UNSUPPORTED_SAMPLING
    unsupported_in_use = [name for name in unsupported if name in published]
    if unsupported_in_use:
        cause = f"The model's generation_config.json has {join_first(unsupported_in_use)}, which no setting supports"
        findings.add(Problem(cause, [{"generation_config": False, **defaults}]))
    return config.with_values(defaults, _ORIGIN)


def _as_generation_settings(
    published: Mapping[str, Any], generation: Generation, *, with_sampling: bool
) -> dict[str, Any]:
    """Returns the fields of generation_config.json by our `generation` names. One that is unset is None or absent."""
    values = {name: published.get(name) for name in PENALTIES}
    if with_sampling:
        values |= {name: published.get(name) for name in SAMPLING}
    suppressed = published.get("suppress_tokens")
    if isinstance(suppressed, list):
        values["logit_bias"] = {str(token): _MIN_LOGIT_BIAS for token in suppressed}
    if not generation.json_schema:  # a schema says itself where an answer ends
        values["stop"] = published.get("stop_strings")
    return values


def needs_whole_answers(config: Config) -> bool:
    """Returns whether answers follow a schema with no stated length. An answer that is cut off then fails the run."""
    return bool(config.settings.generation.json_schema) and not config.stated(MAX_NEW_TOKENS_KEY)


def schema_answer_tokens(*, may_reason: bool) -> int:
    """Returns the default length of an answer that follows a schema, where the limits leave that much."""
    return _REASONING_AND_JSON_TOKENS if may_reason else _JSON_TOKENS


def with_room_for_schema(config: Config, limits: FixedLimits, prompts: Sequence[Prompt], *, may_reason: bool) -> Config:
    """Returns the config with a default `max_new_tokens` that lets a JSON answer end, since half of one is useless.

    The config is unchanged without a JSON schema or prompts, or if the length was chosen or recorded.
    """
    has_own_length = MAX_NEW_TOKENS_KEY in config.chosen or config.is_recorded
    if has_own_length or not prompts or not needs_whole_answers(config):
        return config
    longest_prompt = max(len(prompt.token_ids) for prompt in prompts)
    wanted = schema_answer_tokens(may_reason=may_reason)
    return config.with_values({MAX_NEW_TOKENS_KEY: min(wanted, limits.seq_len - longest_prompt)})
