"""Measures the engine while its ranks are up, and asks the reference once they have gone."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from pipeline.evaluation.checks import baseline
from pipeline.evaluation.checks.agreement import logits as parity
from pipeline.evaluation.checks.perplexity.text import Text
from pipeline.evaluation.checks.speed import timing
from pipeline.evaluation.checks.speed.timing import Timings
from pipeline.evaluation.checks.tasks import run_tasks
from pipeline.evaluation.reference import Question, ask_reference
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.spec.evaluation import Parity
from pipeline.spec.plan import Plan
from pipeline.spec.record import Check
from pipeline.spec.work import GenerateRequest
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.store.records import RunFolder
from pipeline.text import MIB


def evaluate(
    journal: Journal, ranks: Ranks, stop_ranks: Callable[[], None], timings: Timings
) -> tuple[dict[str, float], list[Check]]:
    """Returns the run's metrics, with those of earlier stages, and its checks."""
    plan, folder, observer = journal.plan, journal.folder, journal.observer
    wanted, checks = plan.evaluation, list[Check]()
    # First, since scoring takes memory that generating does not.
    metrics = (_speed(plan, ranks, timings, observer) if wanted.speed else {}) | journal.metrics

    text, directions, non_finite = None, dict[str, bool](), 0
    if wanted.perplexity:
        observer.doing("scoring the text")
        text = Text.read(wanted.perplexity, tokenizer.from_files(plan.tokenizer_files), plan.engine.model.vocab_size)
        logprobs = text.score(ranks, observer.progress)
        metrics |= text.perplexities(logprobs) | {"perplexity_tokens": text.scored_tokens}
        non_finite += int(np.sum(~np.isfinite(logprobs)))
    if wanted.tasks:
        observer.doing("running the tasks")
        report, log = folder.path / "tasks.json", folder.logs / "tasks.log"
        scores = run_tasks(plan, wanted.tasks, ranks, report, log, observer.progress)
        metrics |= scores.metrics
        directions, non_finite = scores.higher_is_better, non_finite + scores.non_finite
    if wanted.parity:
        metrics |= _against_reference(plan, wanted.parity, text, ranks, stop_ranks, folder, observer)
        checks += parity.checks(metrics, wanted.parity)
    if non_finite:  # a task would otherwise report the accuracy of always picking the first choice
        metrics["non_finite_scores"] = non_finite
        checks.append(Check("non_finite_scores", "<=", 0, passed=False))
    if wanted.baseline:
        checks += baseline.checks(metrics, wanted.baseline, directions)
    return metrics, checks


def _speed(plan: Plan, ranks: Ranks, own: Timings, observer: Observer) -> dict[str, float]:
    wanted = plan.evaluation
    if wanted.scenario:
        observer.doing("timing the scenario")
        passes = timing.measure(plan, wanted.scenario, ranks, observer.progress)
    elif wanted.passes > 1:
        observer.doing("timing the prompts again")
        requests = [GenerateRequest(prompt.token_ids, plan.generation) for prompt in plan.prompts]
        passes = [own] if own.requests == len(requests) else []  # a resumed run has timed only some
        while len(passes) < wanted.passes:
            observer.progress(len(passes), wanted.passes)
            passes.append(timing.timed(ranks, requests))
    else:
        passes = [own]
    return timing.summary(passes) | {"peak_memory_mib": max(ranks.peak_memory()) / MIB}


def _against_reference(
    plan: Plan,
    wanted: Parity,
    text: Text | None,
    ranks: Ranks,
    stop_ranks: Callable[[], None],
    folder: RunFolder,
    observer: Observer,
) -> dict[str, float]:
    samples = parity.samples(folder.generations(), wanted)
    plain = [Question.of_sample(sample) for sample in samples]
    rounded = [replace(question, rounded=True) for question in plain if wanted.max_rounded_kl is not None]
    questions = [*plain, *rounded, *([Question.of_text(text)] if text else [])]
    with TemporaryDirectory(dir=folder.path, prefix=".logits-") as name:
        scratch, log = Path(name), folder.logs / "reference.log"
        observer.doing("scoring with the engine")
        parity.save_engine_logits(ranks, samples, scratch)
        stop_ranks()  # the reference needs their memory
        answers = ask_reference(plan, wanted.reference_dtype, questions, scratch, log, observer.doing)
        metrics = parity.compare(scratch, answers[: len(plain)])
        if rounded:
            metrics["rounded_kl"] = parity.compare(scratch, answers[len(plain) :][: len(rounded)])["kl"]
    return metrics | (text.perplexities(np.load(answers[-1]), "reference_") if text else {})
