"""Writes the plan's notes on prompts and generation settings that may not do what the user meant."""

import re
from collections.abc import Iterator, Sequence

from pipeline.config import Config
from pipeline.errors import did_you_mean
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer, continues_final_message
from pipeline.requests.messages import unknown_roles
from pipeline.spec.work import Prompt, TemplateArgs
from pipeline.text import join_first, pluralize

# These template arguments take effect with every chat format, whether or not its template reads them.
_CHAT_OPTIONS = {"chat_template", "add_generation_prompt", "continue_final_message"}
_MAX_ARGUMENT_NOTES = 8
_MAX_NAME_CHARS = 64


def setting_notes(config: Config, model: Model) -> Iterator[str]:
    """Yields a note for each generation or prompt setting that has no effect.

    These notes need no prompts, so they apply to a server and to `load` too.
    """
    settings = config.settings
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

    tokenizer = model.tokenizer
    if not tokenizer:
        return
    if tokenizer.has_chat and settings.prompts.chat is not False:
        template_args = settings.prompts.template_args or {}
        yield from _unread_argument_notes(tokenizer, template_args, "prompts.template_args.{}")
    else:
        for key in config.changed("prompts.template_args"):
            yield f"{key} has no effect on a prompt to which no chat template is applied."


def prompt_notes(config: Config, model: Model, prompts: Sequence[Prompt], uses_chat: bool) -> Iterator[str]:
    """Yields notes on truncated prompts, chats that end with an answer, odd stop strings and unread arguments."""
    dropped_tokens = [prompt.dropped_tokens for prompt in prompts if prompt.dropped_tokens]
    if dropped_tokens:
        tokens = pluralize(sum(dropped_tokens), "token")
        yield f"{config.cite('prompts.overflow')} cut {tokens} from {pluralize(len(dropped_tokens), 'prompt')}."

    template_args = config.settings.prompts.template_args or {}
    num_answered = sum(_ends_with_answer(prompt, template_args) for prompt in prompts)
    if num_answered:
        yield (
            f"The last message is the assistant's in {pluralize(num_answered, 'conversation')}, so the model "
            "generates after that answer. To have it answer the question, remove that message."
        )

    for stop in config.settings.generation.stop:
        yield from _stop_string_notes(stop)
    if model.tokenizer:
        yield from _template_notes(model.tokenizer, prompts, uses_chat)


def _template_notes(tokenizer: Tokenizer, prompts: Sequence[Prompt], uses_chat: bool) -> Iterator[str]:
    """Yields notes on the roles and template arguments in a prompt file that no chat template reads."""
    row_args: dict[str, object] = {}
    for prompt in prompts:
        row_args.update(prompt.template_args or {})
    if not uses_chat:
        if row_args:
            yield f"The prompt file gives {join_first([*row_args])} to the chat template, but none is applied."
        return

    chats = (prompt.content for prompt in prompts if not isinstance(prompt.content, str))
    roles = [role[:40] for role in unknown_roles(chats, tokenizer)]
    if roles:
        yield f"The chat template does not name the role {join_first(roles)}. Check its spelling."
    yield from _unread_argument_notes(tokenizer, row_args, "{} in the prompt file")


def _ends_with_answer(prompt: Prompt, template_args: TemplateArgs) -> bool:
    """Returns whether a chat ends with an assistant's message that the model is not asked to continue."""
    if isinstance(prompt.content, str) or prompt.content[-1].role != "assistant":
        return False
    return not continues_final_message({**template_args, **(prompt.template_args or {})})


def _unread_argument_notes(tokenizer: Tokenizer, template_args: TemplateArgs, subject_format: str) -> Iterator[str]:
    """Yields a note for each argument that no template reads. Jinja would ignore a misspelt name in silence.

    The argument's name replaces the {} in `subject_format`. Only the first few arguments get a note.
    """
    if not template_args:
        return
    variables = _CHAT_OPTIONS.union(*(template.variables for template in tokenizer.templates.values()))
    unread = [name[:_MAX_NAME_CHARS] for name in template_args if name not in variables]
    for name in unread[:_MAX_ARGUMENT_NOTES]:
        suggestion = did_you_mean(name, sorted(variables))
        yield f"{subject_format.format(name)} has no effect: the chat template does not read it.{suggestion}"


def _stop_string_notes(stop: str) -> Iterator[str]:
    """Yields a note if a stop string looks like an escape or a list, since it is taken as literal text."""
    if re.search(r"\\[nrt]", stop):
        example = """'generation.stop=["\\n"]'"""
        yield f"The stop string {stop} has a backslash in it. For a line end, give a JSON list: {example}."
    elif re.fullmatch(r"\[.*,.*\]", stop):
        yield f"""{stop} is one stop string. For several, give a JSON list: 'generation.stop=["a", "b"]'."""
