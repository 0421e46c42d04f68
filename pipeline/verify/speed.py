"""Times an endpoint under a speed scenario, by the clock and the load that time an engine."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import cast

import numpy as np
from msgspec.structs import replace

from pipeline.client import COMPLETIONS_ROUTE
from pipeline.config import Config
from pipeline.errors import Failed, Problem, Refused
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks.speed import CHECK, timing
from pipeline.launch.ranks import Ranks
from pipeline.models.resolve import Model
from pipeline.spec.evaluation import EvaluationPlan, Scenario
from pipeline.spec.plan import Findings, Plan
from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation, RequestUpdate, UpdateCallback
from pipeline.verify.model_client import Asker
from pipeline.verify.recorded_run import RecordedRun

_MOST_IN_FLIGHT = 4096  # each has a thread and a connection


def plan_speed(recorded: RecordedRun, url: str) -> EvaluationPlan:
    """It has a scenario if the run had one, or the overrides give one."""
    config, plan = recorded.config, recorded.plan
    built = Config(
        replace(config.settings, engine=url), config.origins, config.with_overrides
    )  # no override raises a limit
    model = Model(plan.source, plan.engine.model, plan.engine.checkpoint.weights)
    evaluation = CHECK.plan(CheckPlanContext(built, model, plan.engine, (), Findings()), EvaluationPlan())
    if not (scenario := evaluation.scenario):
        if recorded.wants_timing:
            cause = "An endpoint is timed under a scenario, and neither the run nor the overrides have one"
            raise Refused(Problem(cause, [{"evaluate.concurrency": plan.concurrency}]))
        return EvaluationPlan()
    if (in_flight := scenario.concurrency or 0) > _MOST_IN_FLIGHT:
        cause, key = f"exceeds the {_MOST_IN_FLIGHT:,} requests that one client holds open", "evaluate.concurrency"
        raise Refused(config.problem(key, cause, {key: _MOST_IN_FLIGHT}, limit=in_flight))
    return CHECK.add_to_plan(evaluation, evaluation.conditions[CHECK.name] | {"hardware.name": f"the endpoint {url}"})


def measure(
    asker: Asker, plan: Plan, scenario: Scenario, known_ids: int, progress: Callable[[int, int], None]
) -> dict[str, float]:
    """Prompts are of the first `known_ids` tokens, since a server may refuse the padding of a vocabulary."""
    remote = _Remote(asker, known_ids)
    metrics = timing.summarize_passes(timing.time_scenario(plan, scenario, cast(Ranks, remote), progress))
    return {name: value for name, value in metrics.items() if remote.each_token_seen or not name.startswith("itl")}


class _Remote:
    """Stands where the ranks do. A request joins the batch, as far as a client can tell, when it is sent."""

    def __init__(self, asker: Asker, known_ids: int) -> None:
        self._asker, self._known_ids = asker, known_ids
        self._unseeded = np.random.default_rng()
        self.each_token_seen = True

    def submit(self, request: GenerateRequest, sink: UpdateCallback) -> None:
        """With a prompt of its own: a server may still hold the prefixes of an earlier verification."""
        prompt = self._unseeded.integers(self._known_ids, size=len(request.token_ids)).tolist()

        def run() -> None:
            try:
                sink(self._streamed(prompt, request.generation))
            except Failed as failure:
                sink(failure)

        threading.Thread(target=run, daemon=True).start()

    def answers(self, requests: Iterable[GenerateRequest]) -> Iterator[RequestUpdate]:
        heard: SimpleQueue[RequestUpdate | Failed] = SimpleQueue()
        for request in (sent := list(requests)):
            self.submit(request, heard.put)
        for _ in sent:
            if isinstance(answer := heard.get(), Failed):
                raise answer
            yield answer

    def _streamed(self, prompt: list[int], generation: Generation) -> GenerateOutput:
        body, wanted = self._asker.body(generation) | {"prompt": prompt}, generation.max_new_tokens
        times, made, started = [], None, time.perf_counter()
        for event in self._asker.endpoint.stream(COMPLETIONS_ROUTE, body):
            times += [time.perf_counter() - started] * bool(event.choices)
            made = event.completion_tokens or made
        if made != wanted or not times:
            told = "does not count a stream's tokens" if made is None else f"gave {made:,} tokens of {wanted:,}"
            raise Failed(f"The endpoint {told}, so its speed would not be the scenario's.")
        if len(times) == 1 < wanted:
            raise Failed("The endpoint sends an answer in one piece, so no token can be timed.")
        if len(times) != wanted:  # an event held several tokens, or none. The first and the last are still exact
            self.each_token_seen = False
            times = np.linspace(times[0], times[-1], wanted).tolist()
        return GenerateOutput((0,) * wanted, "", "length", tuple(times))
