"""The prompts of a run: where they come from, and their token ids."""

import re

from pipeline.config.compose import Config
from pipeline.config.locations import SAMPLE_PROMPTS
from pipeline.errors import Refused
from pipeline.models.resolve import Model
from pipeline.requests.encoder import Encoder, turn_end_warning
from pipeline.requests.files import STANDARD_INPUT, read_prompts
from pipeline.requests.limits import Room
from pipeline.spec.findings import Findings
from pipeline.spec.plan import Workload
from pipeline.spec.work import Chat, Prompt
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
    config: Config, origin: str, contents: list[str | Chat], model: Model, room: Room, findings: Findings
) -> tuple[Workload, tuple[Prompt, ...]]:
    encoder = Encoder.of(config.settings.prompts, model.tokenizer, model.spec.vocab_size)
    prompts: tuple[Prompt, ...] = ()
    try:
        prompts = encoder.encode_all(contents, room)
    except Refused as refusal:
        if origin != SAMPLES:
            raise
        # Someone who only builds has promised nothing about our samples.
        findings.obstruct("run", *(problem.replace("Prompt", "Sample prompt", 1) for problem in refusal.problems))

    if cut := [prompt.dropped_tokens for prompt in prompts if prompt.dropped_tokens]:
        how = config.cite("prompts.overflow")
        findings.notes.append(f"{how} cut {count(sum(cut), 'token')} from {count(len(cut), 'prompt')}.")
    if answered := sum(not isinstance(chat, str) and chat[-1].role == "assistant" for chat in contents):
        findings.notes.append(
            f"The assistant has the last word in {count(answered, 'conversation')}, so the model goes on after that "
            "answer. To have it answer the question, remove the message."
        )
    findings.notes += filter(None, map(_stop_warning, config.settings.generation.stop))
    if model.tokenizer and encoder.chat and model.end_token_ids:
        warning = turn_end_warning(model.tokenizer, model.end_token_ids, config.settings.generation.stop)
        findings.notes += filter(None, [warning])
    longest = max((len(prompt.token_ids) for prompt in prompts), default=None) if model.tokenizer else None
    return Workload(origin, len(contents), longest, encoder.chat), prompts


def _stop_warning(stop: str) -> str | None:
    """Text is taken as typed, which for these two is seldom what was meant."""
    if re.search(r"\\[nrt]", stop):
        example = """'generation.stop=["\\n"]'"""
        return f"The stop string {stop} has a backslash in it. For a line end, give a JSON list: {example}."
    if re.fullmatch(r"\[.*,.*\]", stop):
        return f"""{stop} is one stop string. For several, give a JSON list: 'generation.stop=["a", "b"]'."""
    return None
