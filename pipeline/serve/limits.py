"""The limits of a server or an export: which it takes from a run, and what to say where the engine fixes them."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.backends import get_backend, has_fixed_limits, rebuild_advice
from pipeline.config import Config
from pipeline.config.overrides import without_secrets
from pipeline.errors import Refused, cite
from pipeline.planning.fit import largest_limits
from pipeline.planning.model import contradicted_settings
from pipeline.planning.server_length import LENGTH_STEP, SEQ_LEN_KEY
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunRequest

_INPUT_LEN_KEY = "limits.max_input_len"
LENGTH_KEYS = (_INPUT_LEN_KEY, SEQ_LEN_KEY)


def inherited_limits(request: RunRequest) -> dict[str, Any]:
    """Returns the run's limits by dotted key, with `auto` for each length that only followed from its prompts."""
    limits = {key: value for key, value in request.settings.items() if key.startswith("limits.")}
    for key in LENGTH_KEYS:
        if key in request.automatic or key not in request.stated:
            limits[key] = "auto"
    return limits


def replay_command(run: str, request: RunRequest, changes: Mapping[str, Any]) -> str:
    """Returns the command that evaluates a new engine, which is the run's but for these settings."""
    overrides = [cite(key, value) for key, value in changes.items()]
    if request.settings.get("engine"):
        overrides.append("engine=null")
    return shlex.join(["pipeline", "replay", run, *overrides])


def check_built_settings(config: Config, engine: EngineSpec, run: str, request: RunRequest) -> None:
    """Raises Refused if a stated setting contradicts the run's built engine. The advice is the command for another."""
    built_values = contradicted_settings(config, engine)
    command = replay_command(run, request, {key: config.values[key] for key in built_values})
    advice = f"Drop it, or build and evaluate another engine with `{command}`, and deploy that run"
    problems = [
        config.problem(key, f"contradicts the run's engine, which was built with {cite(key, value)}", advice=advice)
        for key, value in built_values.items()
    ]
    if problems:
        raise Refused(*problems)


def check_same_answers(config: Config, served: EngineSpec, evaluated: EngineSpec) -> None:
    """Raises Refused if the served `max_seq_len` would change the answers that the run was evaluated on."""
    evaluated_len = evaluated.limits.max_seq_len
    served_len = served.limits.max_seq_len
    for threshold in get_backend(served.backend).seq_len_thresholds(config, served):
        if (served_len > threshold) == (evaluated_len > threshold):
            continue
        cause = (
            f"would change the run's answers: backend={served.backend} computes this model differently once the "
            f"limit exceeds {threshold:,}, and the run had {evaluated_len:,}"
        )
        advice = "Evaluate that limit in a new run"
        raise Refused(config.problem(SEQ_LEN_KEY, cause, {SEQ_LEN_KEY: evaluated_len}, advice=advice, limit=threshold))


def fixed_length_notes(
    plan: Plan, config: Config, command: Sequence[str], run: str | None, request: RunRequest | None
) -> list[str]:
    """Returns a note with the command that raises a built-in length, unless that is the model's own already."""
    engine = plan.engine
    seq_len = engine.limits.max_seq_len
    positions = engine.model.max_positions
    if not has_fixed_limits(engine) or seq_len >= positions:
        return []

    longer = _longer_length(plan)
    if config.settings.engine and not plan.stages["build"].key:
        advice = f"Build it again with a larger --max_seq_len, such as {longer}"
    elif run and request:
        advice = f"For more, deploy the run of `{replay_command(run, request, {SEQ_LEN_KEY: longer})}`"
    elif config.settings.engine:
        changes = {SEQ_LEN_KEY: longer, _INPUT_LEN_KEY: longer - 1}
        advice = rebuild_advice(config, engine, config.settings.engine, changes)
    else:
        words = [word for word in without_secrets(command) if not word.startswith(f"{SEQ_LEN_KEY}=")]
        advice = f"For more, use `{shlex.join([*words, cite(SEQ_LEN_KEY, longer)])}`"
    return [
        f"A prompt and its answer are limited to {seq_len:,} tokens of the model's {positions:,}, "
        f"and backend={engine.backend} builds that into the engine. {advice}."
    ]


def _longer_length(plan: Plan) -> int:
    """Returns a length to suggest: the longest that fits with the engine's batch, but at least twice its own."""
    positions = plan.engine.model.max_positions
    _, fitting = largest_limits(plan.engine, plan.device)
    if fitting < positions:
        fitting -= fitting % LENGTH_STEP
    return min(positions, max(fitting, 2 * plan.engine.limits.max_seq_len))
