"""Agreement between the engine's logits and the reference's, on the run's own prompts and continuations."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from pipeline.launch.ranks import Ranks
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.base import Array
from pipeline.spec.evaluation import ParityPlan
from pipeline.spec.record import Completion, Verdict
from pipeline.spec.work import ScoreRequest

PROMPT_TAIL = 16  # positions compared at the end of each prompt
PATHS = ("prefill", "decode")


def sample_requests(completions: Iterable[Completion], parity: ParityPlan) -> list[ScoreRequest]:
    return [
        ScoreRequest(
            token_ids=row.prompt_token_ids + row.token_ids[: parity.max_tokens],
            start=max(1, len(row.prompt_token_ids) - PROMPT_TAIL),
            keep_logits=True,
            decode_from=len(row.prompt_token_ids),
        )
        for _, row in zip(range(parity.max_prompts), completions, strict=False)
    ]


def prefill_requests(sample: ScoreRequest, rope_switch: int | None) -> list[ScoreRequest]:
    """What to read at once for the logits that decoding gives.

    Past longrope's switch every position takes other factors, so an answer that crosses it is read up to there first.
    """
    whole = replace(sample, decode_from=None)
    if not rope_switch or not (sample.decode_from or 0) <= rope_switch < len(sample.token_ids) - 1:
        return [whole]
    return [replace(whole, token_ids=whole.token_ids[: rope_switch + 1]), replace(whole, start=rope_switch + 1)]


def save_engine_logits(ranks: Ranks, requests: Sequence[ScoreRequest], rope_switch: int | None, scratch: Path) -> None:
    """Each sample twice: all at once, and a token at a time through the KV cache."""
    at_once = [prefill_requests(request, rope_switch) for request in requests]
    for turn in range(max(map(len, at_once), default=0)):
        indices = [index for index, each in enumerate(at_once) if turn < len(each)]
        for place, scored in ranks.answers([at_once[index][turn] for index in indices]):
            file, rows = scratch / f"prefill{indices[place]}.npy", np.asarray(scored.logits)
            np.save(file, np.concatenate([np.load(file), rows]) if turn else rows)
    for index, scored in ranks.answers(requests):
        np.save(scratch / f"decode{index}.npy", np.asarray(scored.logits))


def compare_logits(scratch: Path, references: Sequence[Path]) -> dict[str, float]:
    """Each path's figures, and under the plain names the worse of the two."""
    metrics: dict[str, float] = {}
    kl_errors = []
    for path in PATHS:
        pairs = ((np.load(scratch / f"{path}{i}.npy"), np.load(file)) for i, file in enumerate(references))
        agrees, kl, error = np.concatenate([compare_positions(*pair) for pair in pairs], axis=1)
        metrics |= {
            f"{path}_top1_agreement": float(agrees.mean()),
            f"{path}_kl": float(kl.mean()),
            f"{path}_max_logit_error": float(error.max()),
            "compared_positions": len(agrees),
        }
        kl_errors.append(kl.std() / np.sqrt(len(kl)))
    metrics["kl_stderr"] = float(np.max(kl_errors))
    # numpy's, because Python's min and max can drop a NaN.
    for name, worse in (("top1_agreement", np.min), ("kl", np.max), ("max_logit_error", np.max)):
        metrics[name] = float(worse([metrics[f"{path}_{name}"] for path in PATHS]))
    return metrics


def compare_positions(engine: Array, reference: Array) -> Array:
    """Returns three rows: whether the best tokens agree, the KL divergence, and the largest error of a logit."""
    ours, theirs = (log_softmax(logits.astype(np.float64)) for logits in (engine, reference))
    with np.errstate(invalid="ignore"):
        agrees = (engine.argmax(axis=1) == reference.argmax(axis=1)) & np.isfinite(engine).all(axis=1)
        kl = np.maximum((np.exp(theirs) * (theirs - ours)).sum(axis=1), 0)
        return np.stack([agrees, kl, np.abs(engine - reference).max(axis=1)])


def parity_verdicts(metrics: Mapping[str, float], parity: ParityPlan) -> list[Verdict]:
    most = {"kl": parity.max_kl, "rounded_kl": parity.max_rounded_kl, "max_logit_error": parity.max_logit_error}
    return [
        Verdict.of("top1_agreement", metrics["top1_agreement"], parity.min_top1_agreement, at_least=True),
        *(Verdict.of(name, metrics[name], bound, at_least=False) for name, bound in most.items() if bound is not None),
    ]
