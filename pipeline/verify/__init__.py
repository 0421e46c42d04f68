"""`pipeline verify`: checks that an OpenAI-compatible endpoint answers as a run did, and times the endpoint."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.client import ModelCard, OpenAIClient
from pipeline.errors import Failed
from pipeline.evaluation.checks.baseline.answers import CHANGED_ANSWERS, COMPARED_ANSWERS
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.planning.disk import check_writable
from pipeline.serve.auth import pop_api_key
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.stages.observer import Observer
from pipeline.store.files import absolute
from pipeline.store.runs import MAX_KEPT_ANSWERS
from pipeline.verify.comparison import EndpointComparison
from pipeline.verify.endpoint import find_model, parse_base_url
from pipeline.verify.findings import VERIFICATION_VERSION, ChangedAnswer, Finding, Verification
from pipeline.verify.model_client import ModelClient
from pipeline.verify.prompts import PromptExchange
from pipeline.verify.record import write_verification_record
from pipeline.verify.recorded_run import RecordedRun, read_recorded_run
from pipeline.verify.speed import SPEED_CHECK, measure_speed, plan_speed


class VerifyOutcome(NamedTuple):
    """What a verification found, and where it was recorded."""

    path: Path
    verification: Verification
    plan: Plan  # the run's plan, with the scenario that was timed on the endpoint
    result: RunResult


class VerifyObserver(Observer):
    """Receives a verification's progress."""

    def connected(self, recorded: RecordedRun, url: str, card: ModelCard) -> None:
        """Reports that the endpoint has been reached, and which of its models will be compared with the run."""


def verify(
    run: str,
    url: str,
    overrides: Sequence[str],
    config_dirs: Sequence[str],
    command: Sequence[str],
    observer: VerifyObserver,
) -> VerifyOutcome:
    """Compares the endpoint with the run, and times it if there is a scenario. Writes a record, and returns that.

    A difference is reported in the outcome's findings, and is not raised.
    """
    started = datetime.now(UTC)
    api_key = pop_api_key()
    base_url = parse_base_url(url)
    recorded = read_recorded_run(run, overrides, config_dirs)
    settings = recorded.config.settings
    plan = replace(recorded.plan, evaluation=plan_speed(recorded, base_url), notes=recorded.notes)
    check_writable("output_dir", absolute(settings.output_dir))

    http_client = OpenAIClient(base_url, settings.launch.stall_timeout_s, api_key, API_KEY_VARIABLE)
    card = find_model(http_client, settings.serve.model_name, plan.source.title)
    client = ModelClient(http_client, card)
    observer.connected(recorded, base_url, card)

    comparison = EndpointComparison(client, recorded, observer)
    findings, exchanges = comparison.run()
    scores = comparison.score(exchanges)
    findings += scores.findings
    changed_answers = _changed_answers(exchanges)
    metrics = _answer_metrics(exchanges, changed_answers) | scores.metrics

    scenario = plan.evaluation.scenario
    if scenario:
        observer.doing("timing the scenario")
        try:
            metrics |= measure_speed(client, plan, scenario, recorded.max_token_id(), observer.progress)
        except Failed as failure:  # the other findings still stand
            findings.append(Finding(SPEED_CHECK, "skipped", str(failure)))

    verification = Verification(
        format_version=VERIFICATION_VERSION,
        run=recorded.name,
        url=base_url,
        model=card.id,
        server=card.owned_by,
        findings=tuple(findings),
        differences=tuple(changed_answers[:MAX_KEPT_ANSWERS]),
        score_changes=tuple(scores.changes),
    )
    folder, result = write_verification_record(verification, plan, recorded.config, metrics, command, started)
    return VerifyOutcome(folder, verification, plan, result)


def _changed_answers(exchanges: Sequence[PromptExchange]) -> list[ChangedAnswer]:
    """Returns the answers that differ from the recorded ones, with the run's own prompts before the probes."""
    changed = []
    for exchange in sorted(exchanges, key=lambda exchange: exchange.is_probe):
        pair = exchange.answer_pair
        if pair and not pair.matches:
            changed.append(
                ChangedAnswer(pair.recorded.index, pair.recorded.text, pair.response.text, exchange.is_probe)
            )
    return changed


def _answer_metrics(exchanges: Sequence[PromptExchange], changed: Sequence[ChangedAnswer]) -> dict[str, float]:
    """Returns how many of the run's own answers were compared, and the share that changed. Probes do not count.

    Returns an empty dict if none was compared.
    """
    num_compared = sum(1 for exchange in exchanges if exchange.response and not exchange.is_probe)
    if not num_compared:
        return {}
    num_changed = sum(1 for answer in changed if not answer.probe)
    return {CHANGED_ANSWERS.name: num_changed / num_compared, COMPARED_ANSWERS.name: num_compared}
