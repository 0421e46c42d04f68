"""Times an endpoint under a speed scenario, with the same load generator and metrics that time an engine."""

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
from pipeline.verify.model_client import ModelClient
from pipeline.verify.recorded_run import RecordedRun

SPEED_CHECK = "speed"
_CONCURRENCY_KEY = "evaluate.concurrency"
_MAX_IN_FLIGHT = 4096  # each request has a thread and a connection


def plan_speed(recorded: RecordedRun, url: str) -> EvaluationPlan:
    """Returns the plan for timing the endpoint. It has a scenario if the run had one, or if the overrides give one.

    Raises Refused if timing is asked for without a scenario, or if the concurrency is more than one client can hold.
    """
    config = recorded.config
    plan = recorded.plan
    # The endpoint counts as a built engine, so that no refusal suggests an override that raises a limit.
    endpoint_config = Config(replace(config.settings, engine=url), config.origins, config.with_overrides)
    model = Model(plan.source, plan.engine.model, plan.engine.checkpoint.weights)
    context = CheckPlanContext(endpoint_config, model, plan.engine, prompts=(), findings=Findings())
    evaluation = CHECK.plan(context, EvaluationPlan())

    scenario = evaluation.scenario
    if not scenario:
        if recorded.is_timing_requested:
            cause = "An endpoint is timed under a scenario, and neither the run nor the overrides have one"
            raise Refused(Problem(cause, fixes=[{_CONCURRENCY_KEY: plan.concurrency}]))
        return EvaluationPlan()

    if (scenario.concurrency or 0) > _MAX_IN_FLIGHT:
        cause = f"exceeds the {_MAX_IN_FLIGHT:,} requests that one client holds open"
        raise Refused(config.problem(_CONCURRENCY_KEY, cause, {_CONCURRENCY_KEY: _MAX_IN_FLIGHT}, limit=_MAX_IN_FLIGHT))
    conditions = evaluation.conditions[CHECK.name] | {"hardware.name": f"the endpoint {url}"}
    return CHECK.add_to_plan(evaluation, conditions)


def measure_speed(
    client: ModelClient, plan: Plan, scenario: Scenario, max_token_id: int, report_progress: Callable[[int, int], None]
) -> dict[str, float]:
    """Returns the endpoint's speed metrics. Raises Failed if it does not generate what the scenario asks for.

    The `itl` metrics are left out unless every token came in a chunk of its own. Prompts use token ids up to
    `max_token_id`, since a server may refuse the ids that only pad a vocabulary.
    """
    ranks = _EndpointAsRanks(client, max_token_id)
    passes = timing.time_scenario(plan, scenario, cast(Ranks, ranks), report_progress)
    metrics = timing.summarize_passes(passes)
    if ranks.timed_every_token:
        return metrics
    return {name: value for name, value in metrics.items() if not name.startswith("itl")}


class _EndpointAsRanks:
    """Gives an endpoint the two methods of `Ranks` that timing uses. A request's clock starts when it is sent."""

    def __init__(self, client: ModelClient, max_token_id: int) -> None:
        self._client = client
        self._max_token_id = max_token_id
        self._rng = np.random.default_rng()  # unseeded: a server may have cached an earlier verification's prompts
        self.timed_every_token = True

    def submit(self, request: GenerateRequest, on_update: UpdateCallback) -> None:
        """Starts a thread that sends a random prompt as long as the request's, and reports the output or the error."""
        prompt_ids = self._rng.integers(self._max_token_id + 1, size=len(request.token_ids)).tolist()
        arguments = (prompt_ids, request.generation, on_update)
        threading.Thread(target=self._run_request, args=arguments, daemon=True).start()

    def answers(self, requests: Iterable[GenerateRequest]) -> Iterator[RequestUpdate]:
        """Sends all the requests at once, and yields their outputs as they finish. Raises Failed if one fails."""
        updates: SimpleQueue[RequestUpdate | Failed] = SimpleQueue()
        requests = list(requests)
        for request in requests:
            self.submit(request, updates.put)
        for _ in requests:
            update = updates.get()
            if isinstance(update, Failed):
                raise update
            yield update

    def _run_request(self, prompt_ids: list[int], generation: Generation, on_update: UpdateCallback) -> None:
        """Times one request, and passes its output or its error to `on_update`."""
        try:
            on_update(self._time_stream(prompt_ids, generation))
        except Failed as failure:
            on_update(failure)

    def _time_stream(self, prompt_ids: list[int], generation: Generation) -> GenerateOutput:
        """Streams one answer, and returns an output that has each token's time, with placeholders for the tokens.

        Raises Failed if the answer cannot be timed or has another length. If chunks and tokens are not one to one, the
        times are interpolated and `timed_every_token` is cleared.
        """
        body = self._client.generation_fields(generation) | {"prompt": prompt_ids}
        expected = generation.max_new_tokens
        times_s = []
        num_tokens = None
        started = time.perf_counter()
        for chunk in self._client.http.stream(COMPLETIONS_ROUTE, body):
            if chunk.choices:
                times_s.append(time.perf_counter() - started)
            num_tokens = chunk.completion_tokens or num_tokens

        if num_tokens is None:
            raise Failed("The endpoint does not count a stream's tokens, so its speed would not be the scenario's.")
        if num_tokens != expected or not times_s:
            raise Failed(
                f"The endpoint gave {num_tokens:,} tokens of {expected:,}, so its speed would not be the scenario's."
            )
        if len(times_s) == 1 and expected > 1:
            raise Failed("The endpoint sends an answer in one piece, so no token can be timed.")

        if len(times_s) != expected:  # a chunk held several tokens, or none. The first and last times are still exact
            self.timed_every_token = False
            times_s = np.linspace(times_s[0], times_s[-1], expected).tolist()
        return GenerateOutput(token_ids=(0,) * expected, text="", finish_reason="length", step_times=tuple(times_s))
