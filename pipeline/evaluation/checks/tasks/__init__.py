"""lm-evaluation-harness tasks. The harness runs in a process of its own, and the driver answers its requests."""

from collections.abc import Callable
from pathlib import Path

from pipeline.evaluation.child import child
from pipeline.launch.ranks import Ranks
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import Tasks
from pipeline.spec.plan import Plan

# Unless told not to, `datasets` reports each load to its makers, even that of a local file.
_ENV = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "TOKENIZERS_PARALLELISM": "false"}


class Job(Frozen, frozen=True):
    tasks: Tasks
    tokenizer_files: dict[str, bytes]
    end_token_id: int | None
    vocab_size: int
    max_beam_width: int
    seed: int
    report: str  # the file for the harness's own account of its results


class Scores(Frozen, frozen=True):
    metrics: dict[str, float]
    higher_is_better: dict[str, bool]
    non_finite: int  # log probabilities


def run_tasks(
    plan: Plan, tasks: Tasks, ranks: Ranks, report: Path, log: Path, progress: Callable[[int, int], None]
) -> Scores:
    engine = plan.engine
    job = Job(
        tasks,
        plan.tokenizer_files,
        next(iter(engine.end_token_ids), None),
        engine.model.vocab_size,
        engine.limits.max_beam_width,
        plan.generation.seed,
        str(report),
    )
    with child(f"{__name__}.harness", "lm-eval", log, _ENV) as harness:
        harness.send(job)
        while not isinstance(asked := harness.recv(), Scores):
            answers = {}
            for index, answer in ranks.answers(asked):
                answers[index] = answer
                progress(len(answers), len(asked))
            harness.send([answers[index] for index in range(len(asked))])
    return asked
