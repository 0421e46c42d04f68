"""The workload step: settles the generation settings, then tokenizes the prompts and checks them against the limits."""

from dataclasses import dataclass

from pipeline.backends import Backend, all_backends, has_fixed_limits
from pipeline.config import Config
from pipeline.config.schema import BackendSettings
from pipeline.errors import Problem
from pipeline.evaluation.checks import required_seq_len
from pipeline.evaluation.checks.baseline.baseline_run import find_baseline
from pipeline.planning.generation import follow_generation_config, with_room_for_schema
from pipeline.planning.hardware import ResolvedHardware
from pipeline.planning.model import ResolvedModel
from pipeline.redaction import MASK
from pipeline.requests.builder import RequestBuilder
from pipeline.requests.limits import FixedLimits
from pipeline.requests.notes import setting_notes
from pipeline.requests.template_checks import check_chat_settings
from pipeline.requests.validator import Validator
from pipeline.requests.workload import encode_workload
from pipeline.spec.plan import Findings, Workload
from pipeline.spec.work import GivenPrompts, Prompt


@dataclass(frozen=True)
class ResolvedWorkload:
    """The result of the workload step."""

    config: Config  # the config, with the generation settings that the user left open filled in
    summary: Workload
    prompts: tuple[Prompt, ...]  # empty if they could not be tokenized
    fixed_limits: FixedLimits
    min_seq_len: int  # the shortest max_seq_len that holds the prompts, their answers and the checks
    reasons_before_schema: bool


def plan_workload(
    stated_config: Config,
    resolved_model: ResolvedModel,
    hardware: ResolvedHardware,
    given_prompts: GivenPrompts,
    findings: Findings,
    *,
    for_server: bool,
) -> ResolvedWorkload:
    """Returns the work that the engine must do: the tokenized prompts, and the settings that they are answered with.

    Problems with the limits, the settings or the prompts are added to `findings`, and are not raised.
    """
    model = resolved_model.model
    config = follow_generation_config(stated_config, model, findings, for_server=for_server)
    limits = _fixed_limits(config, resolved_model)
    findings.add(*limits.problems())

    validator = Validator(hardware.backend, limits, model.tokenizer, model.end_token_ids, sm=hardware.device.sm)
    with findings.gather():
        validator.validate_generation(config.settings.generation)
    with findings.gather():
        validator.check_template_args(config.settings.prompts)
    with findings.gather():
        check_chat_settings(config, model.tokenizer)

    summary = Workload(given_prompts.origin, len(given_prompts.prompts), longest=None, chat=False)
    prompts: tuple[Prompt, ...] = ()
    if given_prompts.prompts:
        with findings.gather():
            baseline = find_baseline(config.settings)
            summary, prompts = encode_workload(config, given_prompts, model, validator, findings, baseline)
    builder = RequestBuilder(validator)
    may_reason = any(builder.reasons_before_schema(prompt, config.settings.generation) for prompt in prompts)
    if not for_server:
        config = with_room_for_schema(config, limits, prompts, may_reason=may_reason)

    findings.notes += setting_notes(config, model)
    findings.notes += _unused_setting_notes(config, hardware.backend)
    options_hold_secret = MASK in str(config.settings.backend.options)  # composing masked it
    if "options" in hardware.backend.setting_names and options_hold_secret:
        findings.add(secret_problem(config, "backend.options"))

    longest_prompt = max((len(prompt.token_ids) for prompt in prompts), default=1)
    min_seq_len = max(longest_prompt + config.settings.generation.max_new_tokens, required_seq_len(config.settings))
    return ResolvedWorkload(config, summary, prompts, limits, min_seq_len, reasons_before_schema=may_reason)


def secret_problem(config: Config, key: str) -> Problem:
    """Returns the problem of a setting whose secret would be stored in the record. It has advice, but no fix."""
    advice = "Remove it, and export the secret in the environment, which the ranks inherit"
    return config.problem(key, "holds a secret, which would be stored in the record", advice=advice)


def _fixed_limits(config: Config, model: ResolvedModel) -> FixedLimits:
    """Returns the limits of the given engine if it fixes them, or else those that the user stated."""
    if model.given and has_fixed_limits(model.given.spec):
        return FixedLimits.from_engine(model.given.spec, foreign=not model.given.key)
    return FixedLimits.from_config(config, model.model.spec)


def _unused_setting_notes(config: Config, backend: Backend) -> list[str]:
    """Returns a note for each setting that only another backend, or only a tracker that is off, would read."""
    notes = []
    for name in BackendSettings.__struct_fields__:
        key = f"backend.{name}"
        if name not in ("name", *backend.setting_names) and config.changed(key):
            readers = " or ".join(other.name for other in all_backends() if name in other.setting_names)
            notes += config.unused_setting_notes(f"without backend={readers}", key)
    if config.settings.track.name == "none":
        notes += config.unused_setting_notes("without track=mlflow", "track.uri", "track.experiment", "track.answers")
    return notes
