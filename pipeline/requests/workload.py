"""Reads and encodes the prompts of a run."""

import shlex
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.locations import SAMPLE_PROMPTS
from pipeline.errors import Refused
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.dates import current_date, prints_date
from pipeline.requests.files import read_prompts
from pipeline.requests.notes import prompt_notes
from pipeline.requests.validator import Validator
from pipeline.spec.plan import Findings, Workload
from pipeline.spec.work import GivenPrompts, Prompt
from pipeline.store.runs import StoredRun

SAMPLES = "the samples"  # the origin of the prompts that are used when the user gives none


def read_given_prompts(config: Config) -> GivenPrompts:
    """Returns the prompts that the config carries, or those of `prompts.text` or `prompts.file`, or the samples.

    Raises Refused if both settings are given, or if the file cannot be read as prompts.
    """
    if config.prompts:
        return config.prompts

    settings = config.settings.prompts
    if settings.text is not None and settings.file:
        raise Refused(config.problem("prompts.file", "cannot be combined with prompts.text", advice="Keep one"))
    if settings.text is not None:
        return GivenPrompts("prompts.text", [settings.text])
    if settings.file:
        label_column = config.settings.evaluate.expected
        return read_prompts(settings.file, settings.format, settings.column, settings.ignore_columns, label_column)
    return read_prompts(str(SAMPLE_PROMPTS), "lines", None)._replace(origin=SAMPLES)


def encode_workload(
    config: Config,
    given: GivenPrompts,
    model: Model,
    validator: Validator,
    findings: Findings,
    baseline: Path | None,
) -> tuple[Workload, tuple[Prompt, ...]]:
    """Returns the plan's summary of the prompts, and the encoded prompts. Adds the notes on them to `findings`.

    Raises Refused if a prompt from the user is invalid or does not fit the limits. Sample prompts that do not fit
    become an obstacle to the run stage instead, and no prompts are returned.
    """
    settings = config.settings.prompts
    max_new_tokens = config.settings.generation.max_new_tokens
    uses_chat = validator.encoder(settings).uses_chat
    renders_template = uses_chat or config.settings.evaluate.task_chat is True
    date = _resolve_date(config, model.tokenizer if renders_template else None, baseline, findings)
    validator.limits.budget(max_new_tokens)  # this refusal applies to the samples too

    # Samples that do not fit refuse only a command that runs them, and not one that just builds.
    are_samples = given.origin == SAMPLES
    noun = "Sample prompt" if are_samples else "Prompt"
    prompts: list[Prompt] = []
    with findings.gather_obstacles("run") if are_samples else nullcontext():
        prompts = validator.encode_prompts(given.prompts, max_new_tokens, replace(settings, date=date), noun)
    if prompts and given.labels:
        prompts = [replace(prompt, label=label) for prompt, label in zip(prompts, given.labels, strict=True)]
    findings.notes += [*given.notes, *prompt_notes(config, model, prompts, uses_chat)]
    if given.likely_label_column and config.settings.evaluate.scorers:
        override = shlex.quote(f"evaluate.expected={given.likely_label_column}")
        findings.notes.append(f"The answers are not scored. To score them against the prompt file's, try {override}.")

    longest = None
    if model.tokenizer and prompts:
        longest = max(len(prompt.token_ids) for prompt in prompts)
    return Workload(given.origin, len(given.prompts), longest, uses_chat, date), tuple(prompts)


def _resolve_date(config: Config, tokenizer: Tokenizer | None, baseline: Path | None, findings: Findings) -> str | None:
    """Returns the date for the chat template to print, or None if it prints none.

    That is `prompts.date`, or else the baseline's date, so that both runs have the same prompts, or else today's.
    Adds a note to `findings` if the baseline's date is used, or if `prompts.date` has no effect.
    """
    if not (tokenizer and prints_date(tokenizer)):
        if config.stated("prompts.date"):
            findings.notes += config.unused_setting_notes(
                "without a chat template that prints the date", "prompts.date"
            )
        return None
    if config.settings.prompts.date:
        return config.settings.prompts.date

    baseline_date = StoredRun(baseline).read_date() if baseline else None
    if baseline_date:
        findings.notes.append(f"The chat template prints the date, and is given the baseline's: {baseline_date}.")
        return baseline_date
    return current_date(tokenizer, config.now)
