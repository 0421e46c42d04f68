"""The prompts of a run: where they come from, and their token ids."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.locations import SAMPLE_PROMPTS
from pipeline.errors import Refused
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.dates import recorded_date, today
from pipeline.requests.files import STANDARD_INPUT, read_prompts
from pipeline.requests.validator import Validator
from pipeline.spec.plan import Findings, Workload
from pipeline.spec.work import Chat, Message, Prompt
from pipeline.text import count

SAMPLES = "the samples"


def read_contents(config: Config) -> tuple[str, list[str | Chat]]:
    if config.prompts:
        return config.prompts
    settings = config.settings.prompts
    if settings.text is not None and settings.file:
        raise Refused(f"prompts.text and {config.cite('prompts.file')} are both set. Keep one.")
    if settings.text is not None:
        return "prompts.text", [settings.text]
    if settings.file:
        origin = "standard input" if settings.file == STANDARD_INPUT else settings.file
        return origin, read_prompts(settings.file, settings.format, settings.column)
    return SAMPLES, read_prompts(str(SAMPLE_PROMPTS), "lines", None)


def encode_workload(
    config: Config,
    origin: str,
    contents: list[str | Chat],
    model: Model,
    validator: Validator,
    findings: Findings,
    baseline: Path | None,
) -> tuple[Workload, tuple[Prompt, ...]]:
    settings, generation = config.settings.prompts, config.settings.generation
    chat, prompts = validator.encoder(settings).chat, list[Prompt]()
    date = _date(config, model.tokenizer if chat else None, baseline, findings)
    validator.limits.budget(generation.max_new_tokens)
    # Someone who only builds has promised nothing about our samples.
    with findings.obstructing("run") if origin == SAMPLES else nullcontext():
        noun = "Sample prompt" if origin == SAMPLES else "Prompt"
        prompts = validator.prompts(contents, generation.max_new_tokens, replace(settings, date=date), noun)
    if cut := [prompt.dropped_tokens for prompt in prompts if prompt.dropped_tokens]:
        how = config.cite("prompts.overflow")
        findings.notes.append(f"{how} cut {count(sum(cut), 'token')} from {count(len(cut), 'prompt')}.")
    if answered := sum(not isinstance(each, str) and each[-1].role == "assistant" for each in contents):
        findings.notes.append(
            f"The assistant has the last word in {count(answered, 'conversation')}, so the model goes on after that "
            "answer. To have it answer the question, remove the message."
        )
    findings.notes += filter(None, map(_stop_warning, generation.stop))
    if model.tokenizer and chat and model.end_token_ids:
        findings.notes += filter(None, [_turn_end_warning(model.tokenizer, model.end_token_ids, generation.stop)])
    longest = max((len(prompt.token_ids) for prompt in prompts), default=None) if model.tokenizer else None
    return Workload(origin, len(contents), longest, chat, date), tuple(prompts)


def _date(config: Config, tokenizer: Tokenizer | None, baseline: Path | None, findings: Findings) -> str | None:
    """A run that is held to a baseline must be asked the same, whichever day it is."""
    if not (tokenizer and tokenizer.prints_date):
        if config.stated("prompts.date"):
            findings.notes += config.idle("without a chat template that prints the date", "prompts.date")
        return None
    if not config.settings.prompts.date and baseline and (date := recorded_date(baseline)):
        findings.notes.append(f"The chat template prints the date, and is given the baseline's: {date}.")
        return date
    return config.settings.prompts.date or today(tokenizer)


def idle_notes(config: Config) -> Iterator[str]:
    settings = config.settings
    if settings.generation.temperature == 0:
        why = "with greedy decoding. Set generation.temperature above 0 to sample"
        yield from config.idle(why, "generation.top_k", "generation.top_p", "generation.seed")
    if settings.generation.num_beams == 1:
        yield from config.idle("without beams. Set generation.num_beams", "generation.length_penalty")
    if not settings.prompts.file:
        yield from config.idle("without prompts.file", "prompts.format", "prompts.column")


def _stop_warning(stop: str) -> str | None:
    """Text is taken as typed, which for these two is seldom what was meant."""
    if re.search(r"\\[nrt]", stop):
        example = """'generation.stop=["\\n"]'"""
        return f"The stop string {stop} has a backslash in it. For a line end, give a JSON list: {example}."
    if re.fullmatch(r"\[.*,.*\]", stop):
        return f"""{stop} is one stop string. For several, give a JSON list: 'generation.stop=["a", "b"]'."""
    return None


def _turn_end_warning(tokenizer: Tokenizer, end_token_ids: Sequence[int], stops: Sequence[str]) -> str | None:
    """A model whose turns end with a token that is not an end token will talk past its answer."""
    question, answer = Message("user", "a"), Message("assistant", "b")
    try:
        opening = tokenizer.encode_chat((question,))
        after = tokenizer.encode_chat((question, answer, question))[len(opening) :]
    except Refused:
        return None
    special = {token_id: name for name, token_id in tokenizer.special_ids().items()}
    closing = next((token for token in after if token in special or token in end_token_ids), None)
    if closing is None or closing in end_token_ids or special[closing] in stops:
        return None
    return (
        f"Warning: the chat template ends a turn with {special[closing]}, which is not one of the model's end "
        f"tokens, so answers may run on. Try 'generation.stop={special[closing]}'."
    )
