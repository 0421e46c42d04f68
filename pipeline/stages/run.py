"""Generates for every prompt, writing each row as it finishes."""

import time

from pipeline.evaluation.timings import Timings
from pipeline.launch.ranks import Ranks
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import Generated, GenerateRequest, Prompt
from pipeline.stages.observer import Observer
from pipeline.store.generations import Recording
from pipeline.store.records import RunFolder


def completion(index: int, prompt: Prompt, answer: Generated) -> Completion:
    return Completion(
        index,
        prompt.content,
        prompt.token_ids,
        answer.token_ids,
        answer.text,
        answer.finish_reason,
        prompt.dropped_tokens,
    )


def run(plan: Plan, ranks: Ranks, folder: RunFolder, observer: Observer) -> Timings:
    """Rows that an earlier attempt finished are kept. The timings are of this attempt alone."""
    prompts = plan.prompts
    with Recording(folder.path, prompts) as rows:
        wanted = [index for index in range(len(prompts)) if index not in rows]
        if not wanted and plan.stages["evaluate"].action == "run":
            wanted = list(range(len(prompts)))[: plan.engine.limits.max_batch_size]  # only to be timed
        observer.doing(f"generating, with {len(rows):,} of {len(prompts):,} kept" if rows else "generating")
        observer.progress(len(rows), len(prompts))
        timings, started = Timings(), time.perf_counter()
        for position, answer in ranks.answers(GenerateRequest(prompts[i].token_ids, plan.generation) for i in wanted):
            index = wanted[position]
            if index not in rows:
                rows.append(completion(index, prompts[index], answer))
            timings.add(len(prompts[index].token_ids), answer)
            observer.progress(len(rows), len(prompts))
        timings.seconds = time.perf_counter() - started
    return timings
