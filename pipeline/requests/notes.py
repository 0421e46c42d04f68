"""What the plan says of prompts and generation settings that may not do what was meant."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pipeline.config import Config
from pipeline.errors import Refused, cite
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.messages import unknown_roles
from pipeline.spec.work import Generation, Message, Prompt, TemplateArgs
from pipeline.text import count, nearest, shared_start, some

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# What else changes transformers' answers, with the value at which each does nothing.
_NO_SETTING: dict[str, object] = {"no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0, "typical_p": 1}
_NO_SETTING |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"))
_CHAT_OPTIONS = {"chat_template", "add_generation_prompt", "continue_final_message"}  # which every format follows
_QUESTION = Message("user", "a")


def setting_notes(config: Config, model: Model) -> Iterator[str]:
    """These hold for a server and for `load` too, which have no prompts yet."""
    settings, tokenizer = config.settings, model.tokenizer
    if settings.generation.temperature == 0:
        why = "with greedy decoding. Set generation.temperature above 0 to sample"
        yield from config.idle(why, "generation.top_k", "generation.top_p", "generation.min_p", "generation.seed")
    if settings.generation.num_beams == 1:
        yield from config.idle("without beams. Set generation.num_beams", "generation.length_penalty")
    if not settings.prompts.file:
        yield from config.idle("without prompts.file", "prompts.format", "prompts.column")
    yield from _publishers_sampling(config, model.generation_config)
    if tokenizer and tokenizer.has_chat and settings.prompts.chat is not False:
        args = settings.prompts.template_args or {}
        yield from _unread_arguments(tokenizer, args, "prompts.template_args.{}")
    elif tokenizer:
        for key in config.changed("prompts.template_args"):
            yield f"{key} has no effect on a prompt to which no chat template is applied."


def prompt_notes(config: Config, model: Model, prompts: Sequence[Prompt], chat: bool) -> Iterator[str]:
    settings, stops = config.settings.prompts, config.settings.generation.stop
    if cut := [prompt.dropped_tokens for prompt in prompts if prompt.dropped_tokens]:
        yield f"{config.cite('prompts.overflow')} cut {count(sum(cut), 'token')} from {count(len(cut), 'prompt')}."
    if answered := sum(not isinstance(p.content, str) and p.content[-1].role == "assistant" for p in prompts):
        yield (
            f"The assistant has the last word in {count(answered, 'conversation')}, so the model goes on after that "
            "answer. To have it answer the question, remove the message."
        )
    yield from filter(None, map(_stop_warning, stops))
    if not (tokenizer := model.tokenizer):
        return
    args = settings.template_args or {}
    of_rows = {name: value for prompt in prompts for name, value in (prompt.template_args or {}).items()}
    if chat:
        if roles := unknown_roles((p.content for p in prompts if not isinstance(p.content, str)), tokenizer):
            yield f"The chat template does not name the role {some([role[:40] for role in roles])}. Check its spelling."
        yield from _unread_arguments(tokenizer, of_rows, "{} in the prompt file")
        if model.end_token_ids:
            yield from filter(None, [turn_end_warning(tokenizer, model.end_token_ids, stops, args)])
    elif of_rows:
        yield f"The prompt file gives {some([*of_rows])} to the chat template, but none is applied."


def _publishers_sampling(config: Config, published: dict[str, Any]) -> Iterator[str]:
    """transformers and most servers follow generation_config.json, so their answers differ from ours."""
    sampled = bool(published.get("do_sample"))
    if others := [name for name, idle in _NO_SETTING.items() if published.get(name) not in (None, [], idle)]:
        yield f"The model's generation_config.json has {some(others)}, which no setting follows."
    searched = not sampled and published.get("num_beams") not in (None, 1)
    wanted = ["repetition_penalty", "num_beams"] if searched else [*_SAMPLING * sampled, *_PENALTIES]
    values = {name: published[name] for name in wanted if isinstance(published.get(name), int | float)}
    values = {"temperature": 1.0} | values if sampled else values
    if stops := published.get("stop_strings"):
        values["stop"] = stops if isinstance(stops, list) else [stops]
    generation = config.settings.generation
    if generation.num_beams > 1 or (config.stated("generation.temperature") and not generation.temperature):
        return  # the user has chosen not to sample
    changes = {f"generation.{name}": value for name, value in values.items() if value != getattr(Generation(), name)}
    if overrides := [cite(key, value) for key, value in changes.items() if not config.stated(key)]:
        yield f"The model's generation_config.json is not applied. To follow it, add: {shlex.join(overrides)}"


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


def turn_end_warning(
    tokenizer: Tokenizer, end_token_ids: Sequence[int], stops: Sequence[str], args: TemplateArgs
) -> str | None:
    """A model whose turns end with a token that is not an end token will talk past its answer."""
    special = {token_id: name for name, token_id in tokenizer.special_ids().items()}

    def closing(*later: Message) -> int | None:
        """The first special token after an answer's own text, which is where two answers' ids last differ."""
        how = {**args, "add_generation_prompt": bool(later)}
        with suppress(Refused):
            ours, other = (tokenizer.encode_chat((_QUESTION, Message("assistant", a), *later), how) for a in ("b", "c"))
            after = ours[len(ours) - shared_start(ours[::-1], other[::-1]) :] if ours != other else []
            return next((token for token in after if token in special or token in end_token_ids), None)
        return None

    # Some templates close only the last answer with the end token, and some only an earlier one.
    found = [token for token in (closing(), closing(_QUESTION)) if token is not None]
    if not found or any(token in end_token_ids or special[token] in stops for token in found):
        return None
    return (
        f"Warning: the chat template ends a turn with {special[found[0]]}, which is not one of the model's end "
        f"tokens, so answers may run on. Try 'generation.stop={special[found[0]]}'."
    )
