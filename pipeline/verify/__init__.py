"""`pipeline verify`: whether an OpenAI-style endpoint is what a run evaluated, and how fast it is."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.client import ModelCard, OpenAIClient
from pipeline.errors import Failed
from pipeline.evaluation.checks.baseline.answers import CHANGED_ANSWERS, COMPARED_ANSWERS, MOST_ANSWERS
from pipeline.planning.disk import check_writable
from pipeline.serve.auth import API_KEY_VARIABLE, pop_api_key
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.stages.observer import Observer
from pipeline.store.files import absolute
from pipeline.verify import speed
from pipeline.verify.comparison import compare
from pipeline.verify.endpoint import find_model, parse_base_url
from pipeline.verify.findings import VERIFICATION_VERSION, ChangedAnswer, Finding, Verification
from pipeline.verify.model_client import Asker
from pipeline.verify.prompts import Exchange
from pipeline.verify.record import write_record
from pipeline.verify.recorded_run import RecordedRun, read_recorded


class VerifyOutcome(NamedTuple):
    path: Path
    verification: Verification
    plan: Plan  # the run's, with the scenario that was timed here
    result: RunResult


class VerifyObserver(Observer):
    def connected(self, recorded: RecordedRun, url: str, card: ModelCard) -> None: ...


def verify(
    run: str,
    url: str,
    overrides: Sequence[str],
    config_dirs: Sequence[str],
    command: Sequence[str],
    observer: VerifyObserver,
) -> VerifyOutcome:
    started, key, url = datetime.now(UTC), pop_api_key(), parse_base_url(url)
    recorded = read_recorded(run, overrides, config_dirs)
    config = recorded.config
    plan = replace(recorded.plan, evaluation=speed.plan_speed(recorded, url), notes=recorded.notes)
    check_writable("output_dir", absolute(config.settings.output_dir))
    endpoint = OpenAIClient(url, config.settings.launch.stall_timeout_s, key, API_KEY_VARIABLE)
    asker = Asker(endpoint, find_model(endpoint, config.settings.serve.model_name, plan.source.title))
    observer.connected(recorded, url, asker.card)

    findings, exchanges = compare(asker, recorded, observer)
    differences = _differences(exchanges)
    metrics: dict[str, float] = {}
    if compared := sum(1 for each in exchanges if each.reply and not each.probe):
        changed = sum(not each.probe for each in differences)
        metrics = {CHANGED_ANSWERS.name: changed / compared, COMPARED_ANSWERS.name: compared}
    if scenario := plan.evaluation.scenario:
        observer.doing("timing the scenario")
        known_ids = 1 + max(max((*row.prompt_token_ids, *row.token_ids)) for row in recorded.all_rows)
        try:
            metrics |= speed.measure(asker, plan, scenario, known_ids, observer.progress)
        except Failed as failure:  # what was found so far still stands
            findings.append(Finding("speed", "skipped", str(failure)))
    card, kept = asker.card, tuple(differences[:MOST_ANSWERS])
    found = Verification(VERIFICATION_VERSION, recorded.name, url, card.id, card.owned_by, tuple(findings), kept)
    folder, result = write_record(found, plan, config, metrics, command, started)
    return VerifyOutcome(folder, found, plan, result)


def _differences(exchanges: Sequence[Exchange]) -> list[ChangedAnswer]:
    """Returns the answers that are not the record's, with the run's own before the probes."""
    found = []
    for exchange in sorted(exchanges, key=lambda each: bool(each.probe)):
        if (answer := exchange.answer) and not answer.same:
            found.append(ChangedAnswer(answer.row.index, answer.row.text, answer.reply.text, bool(exchange.probe)))
    return found
