"""Collects the engine's logits on the run's own prompts and answers, and compares them with the reference's.

An engine that gives no logits is asked for its top log probabilities instead.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from pipeline.evaluation.checks.agreement import top_logprobs
from pipeline.launch.ranks import Ranks
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.base import Array
from pipeline.spec.evaluation import ParityPlan
from pipeline.spec.record import Completion, Verdict
from pipeline.spec.work import ScoreOutput, ScoreRequest

PROMPT_TAIL = 16  # the number of positions that are compared at the end of each prompt
PHASES = ("prefill", "decode")


def sample_requests(completions: Iterable[Completion], parity: ParityPlan) -> list[ScoreRequest]:
    """Returns a scoring request for each of the first `parity.max_prompts` completions.

    Each request prefills the prompt, and then decodes up to `parity.max_tokens` tokens of the answer.
    """
    return [
        ScoreRequest(
            token_ids=row.prompt_token_ids + row.token_ids[: parity.max_tokens],
            start=max(1, len(row.prompt_token_ids) - PROMPT_TAIL),
            keep_logits=not parity.top_logprobs,
            top_logprobs=parity.top_logprobs,
            decode_from=len(row.prompt_token_ids),
        )
        for row in islice(completions, parity.max_prompts)
    ]


def prefill_requests(sample: ScoreRequest, rope_switch: int | None) -> list[ScoreRequest]:
    """Returns the requests that give a sample's logits by prefill alone: one request, or two.

    Once a sequence is longer than `rope_switch`, longrope gives all its positions other factors. So an answer that
    crosses that length is first scored up to there, as it was when it was decoded.
    """
    whole = replace(sample, decode_from=None)
    if not rope_switch:
        return [whole]

    prompt_len = sample.decode_from or 0
    answer_crosses_switch = prompt_len <= rope_switch < len(sample.token_ids) - 1
    if not answer_crosses_switch:
        return [whole]
    before_switch = replace(whole, token_ids=whole.token_ids[: rope_switch + 1])
    after_switch = replace(whole, start=rope_switch + 1)
    return [before_switch, after_switch]


def save_engine_logits(ranks: Ranks, samples: Sequence[ScoreRequest], rope_switch: int | None, scratch: Path) -> None:
    """Scores each sample twice, by prefill and by decoding through the KV cache, and saves the logits in `scratch`."""
    parts_by_sample = [prefill_requests(sample, rope_switch) for sample in samples]
    max_parts = max(map(len, parts_by_sample), default=0)
    for part in range(max_parts):
        sample_indices = [index for index, parts in enumerate(parts_by_sample) if part < len(parts)]
        requests = [parts_by_sample[index][part] for index in sample_indices]
        for request_index, output in ranks.answers(requests):
            file = _logits_file(scratch, "prefill", sample_indices[request_index])
            rows = _rows_of(requests[request_index], output)
            if part > 0:
                rows = np.concatenate([np.load(file), rows])
            np.save(file, rows)

    for index, output in ranks.answers(samples):
        np.save(_logits_file(scratch, "decode", index), _rows_of(samples[index], output))


def _rows_of(request: ScoreRequest, output: ScoreOutput) -> Array:
    """Returns a row for each scored token: its logits, or its top logprobs if the request asked for those."""
    if request.top_logprobs:
        return top_logprobs.as_table(request.token_ids[request.start :], output.likelihoods, request.top_logprobs)
    return np.asarray(output.logits)


def _logits_file(scratch: Path, phase: str, sample_index: int) -> Path:
    return scratch / f"{phase}{sample_index}.npy"


def compare_logits(scratch: Path, reference_files: Sequence[Path], *, top_only: bool = False) -> dict[str, float]:
    """Returns the metrics that compare the engine's logits, saved in `scratch`, with the reference's.

    `top1_agreement`, `kl` and `max_logit_error` come with the prefixes `prefill_` and `decode_`, and with no prefix as
    the worse of the two. The other keys are `kl_stderr` and `compared_positions`. Pass `top_only` if top logprobs
    were saved: `max_logprob_error` then replaces `max_logit_error`.
    """
    compare = top_logprobs.compare_positions if top_only else compare_positions
    error_name = "max_logprob_error" if top_only else "max_logit_error"
    metrics: dict[str, float] = {}
    kl_stderrs = []
    for phase in PHASES:
        by_sample = [
            compare(np.load(_logits_file(scratch, phase, index)), np.load(reference_file))
            for index, reference_file in enumerate(reference_files)
        ]
        agrees, kl, errors = np.concatenate(by_sample, axis=1)
        metrics[f"{phase}_top1_agreement"] = float(agrees.mean())
        metrics[f"{phase}_kl"] = float(kl.mean())
        metrics[f"{phase}_{error_name}"] = float(errors.max())
        metrics["compared_positions"] = len(agrees)
        kl_stderrs.append(kl.std() / np.sqrt(len(kl)))

    # These use numpy's min and max, because Python's can drop a NaN.
    metrics["kl_stderr"] = float(np.max(kl_stderrs))
    for name, worst_of in (("top1_agreement", np.min), ("kl", np.max), (error_name, np.max)):
        metrics[name] = float(worst_of([metrics[f"{phase}_{name}"] for phase in PHASES]))
    return metrics


def compare_positions(engine: Array, reference: Array) -> Array:
    """Returns three rows, with a column for each position: top-1 agreement, KL, and the largest logit error."""
    engine_logprobs = log_softmax(engine.astype(np.float64))
    reference_logprobs = log_softmax(reference.astype(np.float64))
    with np.errstate(invalid="ignore"):
        same_top_token = engine.argmax(axis=1) == reference.argmax(axis=1)
        agrees = same_top_token & np.isfinite(engine).all(axis=1)
        kl = (np.exp(reference_logprobs) * (reference_logprobs - engine_logprobs)).sum(axis=1)
        logit_error = np.abs(engine - reference).max(axis=1)
        return np.stack([agrees, np.maximum(kl, 0), logit_error])


def parity_verdicts(metrics: Mapping[str, float], parity: ParityPlan) -> list[Verdict]:
    """Returns a verdict for each threshold that the plan has."""
    verdicts = [Verdict.of("top1_agreement", metrics["top1_agreement"], parity.min_top1_agreement, at_least=True)]
    error_name = "max_logprob_error" if parity.top_logprobs else "max_logit_error"
    upper_bounds = {"kl": parity.max_kl, "rounded_kl": parity.max_rounded_kl, error_name: parity.max_logit_error}
    for name, bound in upper_bounds.items():
        if bound is not None:
            verdicts.append(Verdict.of(name, metrics[name], bound, at_least=False))
    return verdicts
