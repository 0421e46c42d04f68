"""The flags and the guard that make vLLM answer a plain client as the run was evaluated.

`pipeline serve` and an export both use them.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import guard
from pipeline.backends.exporter import copy_files, ignored_serve_keys
from pipeline.backends.published import uses_preset_shape
from pipeline.backends.vllm.arguments import MAX_STOP_STRINGS, Flags, engine_flags
from pipeline.backends.vllm.options import stated_flags, with_flags
from pipeline.backends.vllm.parsers import parser_flags
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.config.synonyms import VLLM_SERVER_OPTIONS
from pipeline.errors import Problem, ProblemCollector
from pipeline.guard.settings import SETTINGS_FILE, GuardSettings
from pipeline.models import tokenizer
from pipeline.redaction import MASK
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.store.files import to_json
from pipeline.text import MIB, join_first

GUARD_PACKAGE = "pipeline_guard"
# vLLM's Rust frontend loads no middleware, and a key of vLLM's own would be asked for in addition to ours.
_GUARD_ENV = {"VLLM_USE_RUST_FRONTEND": "0", "VLLM_API_KEY": ""}

_GUARD_CLASS = f"{GUARD_PACKAGE}.middleware.Guard"
# The `generation` settings that --override-generation-config takes, other than the length.
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
# The `generation` settings that only a request can carry, under the same names.
_REQUEST_DEFAULTS = ("stop", "seed", "logit_bias", "skip_special_tokens")
_FOLLOWED_SETTINGS = (
    *("host", "port", "allow_unauthenticated", "allowed_hosts"),
    *("model_name", "max_queue", "max_body_mib", "drain_timeout_s", "options"),
)


def check(plan: Plan, config: Config) -> list[str]:
    """Returns a note for each setting that vLLM's server treats differently. Raises Refused if it cannot be served."""
    settings = config.settings
    problems = ProblemCollector()
    if settings.serve.name == "triton":
        problems.add(Problem("backend=vllm is served by vLLM's own server, not by Triton", [{"serve": "openai"}]))
    if uses_preset_shape(settings) and not plan.tokenizer_files:
        problems.add("A preset's shape has no tokenizer, so it cannot take or return text. Give model.tokenizer.")
    problems.add(*_option_problems(config))
    problems.check()

    ignored_keys = ignored_serve_keys(config, *_FOLLOWED_SETTINGS)
    notes = [f"{config.cite(key)} has no effect: vLLM's server has no such setting." for key in ignored_keys]
    if config.stated("prompts.chat"):
        notes.append(f"{config.cite('prompts.chat')} has no effect: vLLM applies the template by route.")
    if _leaves_sampling_to_vllm(config):
        notes.append("vLLM itself reads the sampling that is not set here from a generation_config.json.")
    unplanned = [name for name, value in _server_options(settings).items() if value != ""]
    if unplanned:
        notes.append(f"No plan or run accounts for serve.options, which gives the server {join_first(unplanned)}.")
    return notes


def _option_problems(config: Config) -> Iterator[Problem]:
    """Yields a problem for each entry of `serve.options` that is not one of its flags, or that holds a secret."""
    for name, value in _server_options(config.settings).items():
        key = f"serve.options.{name}"
        if name not in VLLM_SERVER_OPTIONS:
            advice = f"Use its setting, or else backend.options. serve.options takes {', '.join(VLLM_SERVER_OPTIONS)}"
            yield Problem("is not a flag of the server alone", advice=advice, key=key, subject=key)
        elif MASK in str(value):  # composing masked it
            yield Problem("holds a secret, and a command line is public", advice="Drop it", key=key, subject=key)


def _server_options(settings: Settings) -> Flags:
    return stated_flags(settings.serve.options)


def deployed_engine_flags(plan: Plan) -> Flags:
    """Returns the engine's flags with `serve.options`."""
    return with_flags(engine_flags(plan), _server_options(settings_of(plan)))


def served_name(plan: Plan, config: Config) -> str:
    """Returns the name under which the server lists the model."""
    return config.settings.serve.model_name or plan.source.title


def serving_flags(plan: Plan, config: Config) -> Flags:
    """Returns the flags of a server for other clients, except its model, its address and its middleware."""
    settings = config.settings
    flags: Flags = {
        "served-model-name": [served_name(plan, config)],
        "shutdown-timeout": math.ceil(settings.serve.drain_timeout_s),  # by default it aborts the running requests
    }
    sampling = _sampling_defaults(plan.generation, config)
    if sampling:
        flags["override-generation-config"] = sampling
    if settings.prompts.template_args:
        flags["default-chat-template-kwargs"] = settings.prompts.template_args
    if config.stated("serve.max_queue"):
        flags["max-num-queued-reqs"] = plan.concurrency + settings.serve.max_queue
    if plan.tokenizer_files:
        flags |= parser_flags(tokenizer.from_files(plan.tokenizer_files))
    # With a parser, vLLM applies a schema only once reasoning has ended, so never to an answer that has none. A run
    # has no parser either, unless `backend.options` gives both one.
    if plan.generation.json_schema:
        flags.pop("reasoning-parser", None)

    flags |= deployed_engine_flags(plan)  # last, since these end with the user's options
    flags.pop("middleware", None)
    if flags.get("reasoning-parser") == "":
        del flags["reasoning-parser"]
    return flags


def middleware_classes(plan: Plan) -> list[str]:
    """Returns the values of --middleware: the guard, and then the user's, each of which wraps those before it."""
    stated = deployed_engine_flags(plan).get("middleware") or []
    if isinstance(stated, str):
        stated = [stated]
    return [_GUARD_CLASS, *stated]


def uses_tls(flags: Flags) -> bool:
    """Returns whether a server with these flags speaks HTTPS."""
    return bool(flags.get("ssl-certfile"))


def guard_env(plan: Plan) -> dict[str, str]:
    """Returns the variables with which vLLM loads the guard, and takes the stop strings that it adds to a request."""
    num_stops = len(plan.generation.stop)
    if num_stops > MAX_STOP_STRINGS:
        return _GUARD_ENV | {"VLLM_MAX_STOP_STRINGS": str(num_stops)}
    return _GUARD_ENV


def write_guard(plan: Plan, config: Config, folder: Path) -> None:
    """Copies the guard's package and its settings into a folder, which must then be on vLLM's PYTHONPATH."""
    copy_files(Path(guard.__file__).parent.glob("*.py"), folder / GUARD_PACKAGE)
    (folder / SETTINGS_FILE).write_bytes(to_json(asdict(_guard_settings(plan, config))))


def _guard_settings(plan: Plan, config: Config) -> GuardSettings:
    """Returns what the guard checks, and what it adds to requests."""
    serve = config.settings.serve
    has_several_names = _server_options(config.settings).keys() & {"served-model-name", "enable-lora"}
    takes_any_name = not serve.model_name and not has_several_names
    schema = plan.generation.json_schema
    return GuardSettings(
        host=serve.host,
        allow_unauthenticated=serve.allow_unauthenticated,
        allowed_hosts=serve.allowed_hosts,
        max_body_bytes=int(serve.max_body_mib * MIB) if config.stated("serve.max_body_mib") else None,
        model=served_name(plan, config) if takes_any_name else None,
        system=config.settings.prompts.system,
        template_args=config.settings.prompts.template_args,
        end_token_ids=plan.engine.end_token_ids,
        defaults=_request_defaults(plan.generation, config),
        json_schema=json.loads(schema) if schema else None,
    )


def _leaves_sampling_to_vllm(config: Config) -> bool:
    """Returns whether vLLM reads generation_config.json itself, as an imported command does, and no run fixed it."""
    source = _server_options(config.settings).get("generation-config", "vllm")
    return source != "vllm" and not config.is_recorded


def _settings_to_state(names: tuple[str, ...], config: Config) -> list[str]:
    """Returns those of the `generation` settings whose values the server is given."""
    if _leaves_sampling_to_vllm(config):
        return [name for name in names if f"generation.{name}" in config.chosen]
    return list(names)


def _sampling_defaults(generation: Generation, config: Config) -> dict[str, Any]:
    """Returns the value of --override-generation-config."""
    defaults = {name: getattr(generation, name) for name in _settings_to_state(_SAMPLING_DEFAULTS, config)}
    if config.stated("generation.max_new_tokens"):
        defaults["max_new_tokens"] = generation.max_new_tokens
    return defaults


def _request_defaults(generation: Generation, config: Config) -> dict[str, Any]:
    """Returns the request fields for the `generation` settings that vLLM has no flag for, unless they are neutral."""
    neutral = Generation()
    names = _settings_to_state(_REQUEST_DEFAULTS, config)
    fields = {name: getattr(generation, name) for name in names if getattr(generation, name) != getattr(neutral, name)}
    if generation.num_beams > 1:
        fields |= {"use_beam_search": True, "n": generation.num_beams, "length_penalty": generation.length_penalty}
    return fields
