"""Records a run's probes, so that `pipeline verify` has greedy answers to judge by, whatever the run sampled."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import backend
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

# The last shows how a template closes a turn.
_CHATS: tuple[str | Chat, ...] = (
    "Write a poem.",
    "Write a Python function that converts 451 °F to °C.",
    (Message("user", "Name a bird."), Message("assistant", "The heron."), Message("user", "Invent a story about it.")),
)
_TEXTS = (
    "Once upon a time",
    "def to_celsius(degrees):\n    # 451 °F is about 233 °C, since",
    "The heron stood in the shallow water all morning, and when the fishermen came back they",
)
_SYSTEM = "Help."  # takes the place of the run's, which a server would otherwise add
_CPU_TOKENS, _GPU_TOKENS = 12, 32  # in an answer
_OTHER_DATES = ("1999-12-28T11:11:11", "2044-03-15T22:48:59")  # between them, every field differs from any date's


def record_probes(plan: Plan, ranks: Ranks, folder: Path) -> None:
    """Call it after all that is measured: probes take KV slots and memory."""
    chosen, limits = backend(plan.engine.backend), plan.engine.limits
    beams = limits.max_beam_width if chosen.fixed_beams else 1
    scored = chosen.gives_logprobs and beams == 1
    prompts = list(_prompts(plan))
    requests = []
    for prompt, _ in prompts:
        new_tokens = min(_answer_length(plan), limits.max_seq_len - len(prompt.token_ids))
        request = prompt.request(Generation(new_tokens, num_beams=beams))
        requests.append(replace(request, logprobs=0 if scored else None, score_prompt=scored, reuse_prefix=False))

    if plan.device.is_gpu:  # its kernels depend on the batch's shape, which would depend on when each request arrived
        answers = {index: dict(ranks.answers([request]))[0] for index, request in enumerate(requests)}
    else:
        answers = dict(ranks.answers(requests))
    probes = []
    for index, (prompt, around_date) in enumerate(prompts):
        answer = answers[index]
        row = Completion(index, prompt.content, prompt.token_ids, answer.token_ids, answer.text, answer.finish_reason)
        row = replace(row, dropped_tokens=prompt.dropped_tokens, system=prompt.system)
        logprobs = tuple(likelihood.logprob for likelihood in answer.likelihoods)
        probes.append(Probe(row, requests[index].generation, logprobs, around_date))
    write_atomically(folder / PROBES, to_json(Probes(PROBES_VERSION, engine_identity(plan), tuple(probes))))


def _answer_length(plan: Plan) -> int:
    return _GPU_TOKENS if plan.device.is_gpu else _CPU_TOKENS


def _prompts(plan: Plan) -> Iterator[tuple[Prompt, tuple[int, int] | None]]:
    """Yields each probe's prompt, and its `around_date`."""
    engine, run = plan.engine, settings_of(plan).prompts
    words = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
    validator = Validator.for_engine(engine, words)
    settings = PromptSettings(chat=plan.workload.chat, template_args=run.template_args, date=plan.workload.date)
    budget = validator.limits.budget(1)
    system = _SYSTEM if run.system and plan.workload.chat else None

    def encoded(content: str | Chat) -> Prompt | None:
        try:
            return validator.encoder(settings).encode(PromptRow(content, system), budget)
        except Refused:  # it is too long, or the template does not take it
            return None

    for index, text in enumerate(_TEXTS):
        prompt = encoded(_CHATS[index] if plan.workload.chat else text)
        if not prompt and index == 0:  # one whole prompt is needed, to check a server's template
            prompt = encoded(SHORTEST_PROMPT)
        if prompt:
            yield prompt, _around_date(validator, settings, prompt)
        else:
            yield _cut(plan, validator.encoder(settings), text), None


def _cut(plan: Plan, encoder: PromptEncoder, text: str) -> Prompt:
    """Returns as many of the text's tokens as leave room for an answer."""
    limits = plan.engine.limits
    room = min(limits.max_input_len, max(limits.max_seq_len // 2, limits.max_seq_len - _answer_length(plan)))
    ids = encoder.tokenizer.encode(text) if encoder.tokenizer else list(text.encode())
    known = [token % encoder.vocab_size for token in ids[:room]]
    return Prompt(text, tuple(known), dropped_tokens=max(1, len(ids) - room))


def _around_date(validator: Validator, settings: PromptSettings, prompt: Prompt) -> tuple[int, int] | None:
    if not (settings.date and prompt.templated):
        return None
    unlimited = PromptBudget(FixedLimits(validator.limits.model, None, None, None, None), 0)
    ids = prompt.token_ids
    before = after = len(ids)
    for date in _OTHER_DATES:
        other = validator.encoder(replace(settings, date=date)).encode(prompt.prompt_input, unlimited).token_ids
        before = min(before, common_prefix_len(ids, other))
        after = min(after, common_prefix_len(ids[::-1], other[::-1]))
    return before, min(after, len(ids) - before)
