"""Records a run's probes, so that `pipeline verify` has greedy answers to judge by, whatever the run sampled."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.config import settings_of
from pipeline.config.schema import PromptSettings
from pipeline.errors import Refused
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.requests.encoder import PromptEncoder
from pipeline.requests.limits import FixedLimits, PromptBudget
from pipeline.requests.validator import Validator
from pipeline.spec.plan import Plan
from pipeline.spec.probes import PROBES, PROBES_VERSION, SHORTEST_PROMPT, Probe, Probes
from pipeline.spec.record import Completion
from pipeline.spec.work import Chat, Generation, Message, Prompt, PromptRow
from pipeline.stages.identity import engine_identity
from pipeline.store.files import to_json, write_atomically
from pipeline.text import common_prefix_len

# The probes for a chat model. The last shows how a template closes a turn.
_CHATS: tuple[str | Chat, ...] = (
    "Write a poem.",
    "Write a Python function that converts 451 °F to °C.",
    (Message("user", "Name a bird."), Message("assistant", "The heron."), Message("user", "Invent a story about it.")),
)
# The probes for any other model.
_TEXTS = (
    "Once upon a time",
    "def to_celsius(degrees):\n    # 451 °F is about 233 °C, since",
    "The heron stood in the shallow water all morning, and when the fishermen came back they",
)
_SYSTEM_PROMPT = "Help."  # takes the place of the run's, which a server would otherwise add
_CPU_ANSWER_TOKENS = 12
_GPU_ANSWER_TOKENS = 32
_OTHER_DATES = ("1999-12-28T11:11:11", "2044-03-15T22:48:59")  # between them, every field differs from any date's


class _ProbePrompt(NamedTuple):
    """A probe's prompt, and how many of its first and last tokens do not depend on the date."""

    prompt: Prompt
    around_date: tuple[int, int] | None


def record_probes(plan: Plan, ranks: Ranks, folder: Path) -> None:
    """Has the engine answer the probes, and writes them with the engine's identity to the folder's probes file.

    Call it after all measurements, since the probes take KV slots and memory.
    """
    runner = get_backend(plan.engine.backend).runner
    limits = plan.engine.limits
    num_beams = limits.max_beam_width if runner.has_fixed_beam_width else 1
    is_scored = runner.supports_logprobs and num_beams == 1

    probe_prompts = list(_probe_prompts(plan))
    requests = []
    for prompt, _ in probe_prompts:
        max_new_tokens = min(_answer_tokens(plan), limits.max_seq_len - len(prompt.token_ids))
        request = prompt.request(Generation(max_new_tokens, num_beams=num_beams))
        requests.append(replace(request, logprobs=0 if is_scored else None, score_prompt=is_scored, reuse_prefix=False))

    if plan.device.is_gpu:
        # One at a time: a GPU's kernels depend on the batch's shape, which would depend on when each request arrived.
        answers = {index: dict(ranks.answers([request]))[0] for index, request in enumerate(requests)}
    else:
        answers = dict(ranks.answers(requests))

    probes = []
    for index, (prompt, around_date) in enumerate(probe_prompts):
        answer = answers[index]
        row = Completion(index, prompt.content, prompt.token_ids, answer.token_ids, answer.text, answer.finish_reason)
        row = replace(row, dropped_tokens=prompt.dropped_tokens, system=prompt.system)
        logprobs = tuple(likelihood.logprob for likelihood in answer.likelihoods)
        probes.append(Probe(row, requests[index].generation, logprobs, around_date))
    write_atomically(folder / PROBES, to_json(Probes(PROBES_VERSION, engine_identity(plan), tuple(probes))))


def _answer_tokens(plan: Plan) -> int:
    """Returns the most tokens that a probe's answer may have, before the engine's limits are applied."""
    return _GPU_ANSWER_TOKENS if plan.device.is_gpu else _CPU_ANSWER_TOKENS


def _probe_prompts(plan: Plan) -> Iterator[_ProbePrompt]:
    """Yields each probe's prompt, encoded as the run's prompts were.

    One that is too long, or that the template rejects, is replaced by a plain text cut to fit. For the first probe,
    `SHORTEST_PROMPT` is tried before that.
    """
    is_chat = plan.workload.chat
    run_settings = settings_of(plan).prompts
    settings = PromptSettings(chat=is_chat, template_args=run_settings.template_args, date=plan.workload.date)
    system = _SYSTEM_PROMPT if run_settings.system and is_chat else None
    model_tokenizer = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
    validator = Validator.for_engine(plan.engine, model_tokenizer)
    budget = validator.limits.budget(1)

    def encode_or_none(content: str | Chat) -> Prompt | None:
        try:
            return validator.encoder(settings).encode(PromptRow(content, system), budget)
        except Refused:  # it is too long, or the template does not take it
            return None

    for index, text in enumerate(_TEXTS):
        prompt = encode_or_none(_CHATS[index] if is_chat else text)
        if not prompt and index == 0:  # one whole prompt is needed, to check a server's template
            prompt = encode_or_none(SHORTEST_PROMPT)
        if prompt:
            yield _ProbePrompt(prompt, _count_tokens_around_date(validator, settings, prompt))
        else:
            yield _ProbePrompt(_truncated_prompt(plan, validator.encoder(settings), text), None)


def _truncated_prompt(plan: Plan, encoder: PromptEncoder, text: str) -> Prompt:
    """Returns a prompt with as many of the text's tokens as leave room for an answer.

    The prompt always counts as truncated, even if every token fits. Without a tokenizer, its tokens are the text's
    bytes.
    """
    limits = plan.engine.limits
    leaving_room = max(limits.max_seq_len // 2, limits.max_seq_len - _answer_tokens(plan))
    max_tokens = min(limits.max_input_len, leaving_room)
    token_ids = encoder.tokenizer.encode(text) if encoder.tokenizer else list(text.encode())
    kept_ids = tuple(token_id % encoder.vocab_size for token_id in token_ids[:max_tokens])
    return Prompt(text, kept_ids, dropped_tokens=max(1, len(token_ids) - max_tokens))


def _count_tokens_around_date(validator: Validator, settings: PromptSettings, prompt: Prompt) -> tuple[int, int] | None:
    """Returns how many of the prompt's first and last tokens are the same on any date, or None if it has no date."""
    if not (settings.date and prompt.templated):
        return None
    no_limits = FixedLimits(
        validator.limits.model, max_batch_size=None, max_input_len=None, max_seq_len=None, max_beam_width=None
    )
    unlimited = PromptBudget(no_limits, new_tokens=0)
    token_ids = prompt.token_ids
    num_before = len(token_ids)
    num_after = len(token_ids)
    for date in _OTHER_DATES:
        encoder = validator.encoder(replace(settings, date=date))
        other_ids = encoder.encode(prompt.prompt_input, unlimited).token_ids
        num_before = min(num_before, common_prefix_len(token_ids, other_ids))
        num_after = min(num_after, common_prefix_len(token_ids[::-1], other_ids[::-1]))
    return num_before, min(num_after, len(token_ids) - num_before)
