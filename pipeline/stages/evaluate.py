"""Measures the engine while its ranks are up, and asks the reference once they have gone."""

from collections.abc import Callable
from itertools import islice

from pipeline.evaluation.check import Measuring
from pipeline.evaluation.checks import planned_checks
from pipeline.evaluation.reference import ask_reference
from pipeline.evaluation.timings import Timings
from pipeline.launch.ranks import Ranks
from pipeline.spec.record import Verdict
from pipeline.stages.journal import Journal


def evaluate(journal: Journal, ranks: Ranks, stop_ranks: Callable[[], None], timings: Timings) -> None:
    plan, folder, observer = journal.plan, journal.folder, journal.observer
    checks = planned_checks(plan.evaluation)
    with folder.scratch() as scratch:
        run = Measuring(plan, ranks, folder, scratch, timings, observer.doing, observer.progress)
        for check in checks:
            check.time(run)
        run.metrics |= journal.metrics
        for check in checks:
            check.measure(run)
        if run.for_reference:
            stop_ranks()
            questions = [question for asked, _ in run.for_reference for question in asked]
            files = iter(ask_reference(plan, questions, scratch, folder.logs / "reference.log", observer.doing))
            for asked, hear in run.for_reference:
                hear(list(islice(files, len(asked))))
    journal.checks = [verdict for check in checks for verdict in check.judge(run)]
    if run.non_finite:  # a task would otherwise report the accuracy of always picking the first choice
        run.metrics["non_finite_scores"] = run.non_finite
        journal.checks.append(Verdict("non_finite_scores", "<=", 0, passed=False))
    journal.metrics = run.metrics
