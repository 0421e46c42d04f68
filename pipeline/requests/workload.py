"""The prompts of a run: where they come from, and their token ids."""

from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.locations import SAMPLE_PROMPTS
from pipeline.errors import Refused
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.dates import prints_date, recorded_date, today
from pipeline.requests.files import read_prompts
from pipeline.requests.notes import prompt_notes
from pipeline.requests.validator import Validator
from pipeline.spec.plan import Findings, Workload
from pipeline.spec.work import GivenPrompts, Prompt

SAMPLES = "the samples"


def read_given_prompts(config: Config) -> GivenPrompts:
    if config.prompts:
        return config.prompts
    settings = config.settings.prompts
    if settings.text is not None and settings.file:
        raise Refused(config.problem("prompts.file", "cannot be combined with prompts.text", advice="Keep one"))
    if settings.text is not None:
        return GivenPrompts("prompts.text", [settings.text])
    if settings.file:
        return read_prompts(settings.file, settings.format, settings.column, settings.ignore_columns)
    return read_prompts(str(SAMPLE_PROMPTS), "lines", None)._replace(origin=SAMPLES)


def encode_workload(
    config: Config,
    given: GivenPrompts,
    model: Model,
    validator: Validator,
    findings: Findings,
    baseline: Path | None,
) -> tuple[Workload, tuple[Prompt, ...]]:
    settings, generation = config.settings.prompts, config.settings.generation
    origin, contents = given.origin, given.prompts
    chat, prompts = validator.encoder(settings).chat, list[Prompt]()
    date = _date(config, model.tokenizer if chat else None, baseline, findings)
    validator.limits.budget(generation.max_new_tokens)
    # Someone who only builds has promised nothing about our samples.
    with findings.gather_obstacles("run") if origin == SAMPLES else nullcontext():
        noun = "Sample prompt" if origin == SAMPLES else "Prompt"
        prompts = validator.prompts(contents, generation.max_new_tokens, replace(settings, date=date), noun)
    findings.notes += [*given.notes, *prompt_notes(config, model, prompts, chat)]
    longest = max((len(prompt.token_ids) for prompt in prompts), default=None) if model.tokenizer else None
    return Workload(origin, len(contents), longest, chat, date), tuple(prompts)


def _date(config: Config, tokenizer: Tokenizer | None, baseline: Path | None, findings: Findings) -> str | None:
    """A run that is held to a baseline must be asked the same, whichever day it is."""
    if not (tokenizer and prints_date(tokenizer)):
        if config.stated("prompts.date"):
            findings.notes += config.unused_setting_notes(
                "without a chat template that prints the date", "prompts.date"
            )
        return None
    if not config.settings.prompts.date and baseline and (date := recorded_date(baseline)):
        findings.notes.append(f"The chat template prints the date, and is given the baseline's: {date}.")
        return date
    return config.settings.prompts.date or today(tokenizer, config.now)
