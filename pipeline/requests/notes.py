"""What the plan says of prompts and generation settings that may not do what was meant."""

import re
from collections.abc import Iterator, Sequence

from pipeline.config import Config
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer, continues_final_message
from pipeline.requests.messages import unknown_roles
from pipeline.spec.work import Prompt, TemplateArgs
from pipeline.text import join_first, nearest, pluralize

_CHAT_OPTIONS = {"chat_template", "add_generation_prompt", "continue_final_message"}  # which every format follows


def setting_notes(config: Config, model: Model) -> Iterator[str]:
    """These hold for a server and for `load` too, which have no prompts yet."""
    settings, tokenizer = config.settings, model.tokenizer
    if settings.generation.temperature == 0:
        why = "with greedy decoding. Set generation.temperature above 0 to sample"
        yield from config.unused_setting_notes(
            why, "generation.top_k", "generation.top_p", "generation.min_p", "generation.seed"
        )
    if settings.generation.num_beams == 1:
        yield from config.unused_setting_notes("without beams. Set generation.num_beams", "generation.length_penalty")
    if not settings.prompts.file:
        yield from config.unused_setting_notes(
            "without prompts.file", "prompts.format", "prompts.column", "prompts.ignore_columns"
        )
    if tokenizer and tokenizer.has_chat and settings.prompts.chat is not False:
        args = settings.prompts.template_args or {}
        yield from _unread_arguments(tokenizer, args, "prompts.template_args.{}")
    elif tokenizer:
        for key in config.changed("prompts.template_args"):
            yield f"{key} has no effect on a prompt to which no chat template is applied."


def prompt_notes(config: Config, model: Model, prompts: Sequence[Prompt], chat: bool) -> Iterator[str]:
    if cut := [prompt.dropped_tokens for prompt in prompts if prompt.dropped_tokens]:
        yield f"{config.cite('prompts.overflow')} cut {pluralize(sum(cut), 'token')} from {pluralize(len(cut), 'prompt')}."
    if answered := sum(_is_answered(prompt, config.settings.prompts.template_args or {}) for prompt in prompts):
        yield (
            f"The assistant has the last word in {pluralize(answered, 'conversation')}, so the model goes on after that "
            "answer. To have it answer the question, remove the message."
        )
    yield from filter(None, map(_stop_warning, config.settings.generation.stop))
    if not (tokenizer := model.tokenizer):
        return
    of_rows = {name: value for prompt in prompts for name, value in (prompt.template_args or {}).items()}
    if chat:
        if roles := unknown_roles((p.content for p in prompts if not isinstance(p.content, str)), tokenizer):
            yield f"The chat template does not name the role {join_first([role[:40] for role in roles])}. Check its spelling."
        yield from _unread_arguments(tokenizer, of_rows, "{} in the prompt file")
    elif of_rows:
        yield f"The prompt file gives {join_first([*of_rows])} to the chat template, but none is applied."


def _is_answered(prompt: Prompt, args: TemplateArgs) -> bool:
    """Whether a chat ends with an answer that the model is not asked to continue."""
    if isinstance(prompt.content, str) or prompt.content[-1].role != "assistant":
        return False
    return not continues_final_message({**args, **(prompt.template_args or {})})


def _unread_arguments(tokenizer: Tokenizer, args: TemplateArgs, subject: str) -> Iterator[str]:
    """Jinja takes any name, so a misspelt one would change nothing and raise nothing."""
    if not args:
        return
    read = sorted(_CHAT_OPTIONS.union(*(template.variables for template in tokenizer.templates.values())))
    for name in [name for name in args if name not in read][:8]:
        guess = nearest(name[:64], read)
        told = f"{subject.format(name[:64])} has no effect: the chat template does not read it."
        yield told + f" Did you mean {guess}?" * bool(guess)


def _stop_warning(stop: str) -> str | None:
    """Text is taken as typed, which for these two is seldom what was meant."""
    if re.search(r"\\[nrt]", stop):
        example = """'generation.stop=["\\n"]'"""
        return f"The stop string {stop} has a backslash in it. For a line end, give a JSON list: {example}."
    if re.fullmatch(r"\[.*,.*\]", stop):
        return f"""{stop} is one stop string. For several, give a JSON list: 'generation.stop=["a", "b"]'."""
    return None
