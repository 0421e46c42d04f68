"""The generation settings that the user left open, filled in from the model and from the work."""

from collections.abc import Sequence
from typing import Any

from pipeline.config import Config
from pipeline.config.keys import validate_setting
from pipeline.errors import Problem
from pipeline.models.generation_config import PENALTIES, SAMPLING, UNSUPPORTED, UNSUPPORTED_SAMPLING
from pipeline.models.resolve import Model
from pipeline.requests.limits import FixedLimits
from pipeline.spec.plan import Findings
from pipeline.spec.work import Prompt
from pipeline.text import join_first

SWITCH = "generation_config"
MAX_NEW_TOKENS_KEY = "generation.max_new_tokens"
SCHEMA_ANSWER_TOKENS = 1024
_FILE = "the model's generation_config.json"
_BANNED = -100.0  # the lowest logit bias


def follow_generation_config(config: Config, model: Model, findings: Findings, *, for_server: bool) -> Config:
    """Returns the config with the model's penalties and stop strings, and for a server its sampling too."""
    if config.is_recorded or not config.settings.generation_config:  # a record has every setting as it was used
        return config
    published, generation = model.generation_config, config.settings.generation
    chose_temperature = "generation.temperature" in config.chosen
    chose_greedy = chose_temperature and not generation.temperature
    samples = for_server and generation.num_beams == 1 and not chose_greedy

    values = {name: published.get(name) for name in PENALTIES}
    if samples:
        values |= {name: published.get(name) for name in SAMPLING}
    if isinstance(suppressed := published.get("suppress_tokens"), list):
        values["logit_bias"] = {str(token): _BANNED for token in suppressed}
    if not generation.json_schema:  # there the schema says where an answer ends
        values["stop"] = published.get("stop_strings")

    followed: dict[str, Any] = {}
    for name, value in values.items():
        key = f"generation.{name}"
        if value is not None and key not in config.chosen:
            with findings.gather():
                followed[key] = validate_setting(key, value, _FILE)

    unsupported = list(UNSUPPORTED)
    if samples and not chose_temperature:
        unsupported += UNSUPPORTED_SAMPLING
    if names := [name for name in unsupported if name in published]:
        cause = f"The model's generation_config.json has {join_first(names)}, which no setting follows"
        findings.add(Problem(cause, [{SWITCH: False, **followed}]))
    return config.with_values(followed, _FILE)


def needs_whole_answers(config: Config) -> bool:
    """Returns whether answers follow a schema with no stated length. One that is cut then fails the run."""
    return bool(config.settings.generation.json_schema) and not config.stated(MAX_NEW_TOKENS_KEY)


def with_room_for_schema(config: Config, limits: FixedLimits, prompts: Sequence[Prompt]) -> Config:
    """Returns the config with a default length that lets a JSON answer end. Half of one is of no use."""
    if not (prompts and needs_whole_answers(config)) or MAX_NEW_TOKENS_KEY in config.chosen or config.is_recorded:
        return config
    longest = max(len(prompt.token_ids) for prompt in prompts)
    return config.with_values({MAX_NEW_TOKENS_KEY: min(SCHEMA_ANSWER_TOKENS, limits.seq_len - longest)})
