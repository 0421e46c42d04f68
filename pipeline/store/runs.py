"""The one reader of stored runs. It returns the records of every release in today's form.

A change to a stored format needs its migration here, and a test in tests/store/test_runs.py.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import Refused
from pipeline.spec.evaluation import KeptAnswer, ScoredRow
from pipeline.spec.plan import PLAN_VERSION, STAGES, Plan
from pipeline.spec.probes import PROBES, PROBES_VERSION, Probes
from pipeline.spec.record import (
    RECORD_VERSION,
    REQUEST_VERSION,
    Completion,
    JobRecord,
    RecordedPrompt,
    RunRequest,
    RunResult,
    is_unchecked,
)
from pipeline.spec.work import Label, PromptInput, PromptRow, make_prompt_input
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import read_versioned, refusing_unreadable
from pipeline.store.scored_rows import labels_digest, scored_rows

REQUEST_FILE = "request.json"
PROMPTS_FILE = "prompts.jsonl"
CONFIG_FILE = "config.yaml"
PLAN_FILE = "plan.json"
RESULT_FILE = "result.json"
GENERATIONS_FILE = "generations.jsonl"
PARTIAL_GENERATIONS_FILE = "generations.partial.jsonl"
TASK_SAMPLES_FILE = "task_samples.jsonl"
JOB_FILE = "job.json"
SIDE_BY_SIDE_FILE = "side_by_side"  # an empty file, in the folder of a point that shared its cores with another

# Users commit result.json as a baseline, so these two limits keep it small.
MAX_KEPT_ANSWERS = 1000
MAX_KEPT_ANSWER_CHARS = 1000

# The backends that did not use our sampler, among those that existed before forecasts counted sampling.
_BACKENDS_WITH_OWN_SAMPLER = ("trtllm", "trtllm_torch")


@dataclass(frozen=True)
class StoredRun:
    """A run's folder, or a copy of some of its files, such as a baseline or an export's results.

    Each `read_` method reads only the files that it needs, on every call. It raises Refused if a file is damaged,
    and the subclass MissingFile or NewerFormat if that is the cause.
    """

    path: Path

    @property
    def request_file(self) -> Path:
        return self.path / REQUEST_FILE

    @property
    def prompts_file(self) -> Path:
        return self.path / PROMPTS_FILE

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG_FILE

    @property
    def plan_file(self) -> Path:
        return self.path / PLAN_FILE

    @property
    def result_file(self) -> Path:
        return self.path / RESULT_FILE

    @property
    def generations_file(self) -> Path:
        return self.path / GENERATIONS_FILE

    @property
    def partial_generations_file(self) -> Path:
        return self.path / PARTIAL_GENERATIONS_FILE

    @property
    def task_samples_file(self) -> Path:
        return self.path / TASK_SAMPLES_FILE

    @property
    def probes_file(self) -> Path:
        return self.path / PROBES

    @property
    def side_by_side_file(self) -> Path:
        return self.path / SIDE_BY_SIDE_FILE

    def exists(self) -> bool:
        """Returns whether the folder holds a run, finished or not."""
        return self.result_file.is_file() or self.request_file.is_file()

    def has_generations(self) -> bool:
        """Returns whether the run has begun to store answers, even if it did not finish."""
        return self.partial_generations_file.exists() or self.generations_file.exists()

    def ran_side_by_side(self) -> bool:
        """Returns whether the run shared its cores with another point of a sweep, which distorts its speed."""
        return self.side_by_side_file.exists()

    def read_request(self) -> RunRequest:
        """Returns request.json: the command and the settings that the run was given."""
        if not self.request_file.exists():
            cause = f"it has no {REQUEST_FILE}" if self.path.exists() else "it does not exist"
            raise Refused(f"{self.path} is not the record of a run: {cause}. Give a folder from outputs/runs.")
        request = read_versioned(self.request_file, RunRequest, REQUEST_VERSION)
        if request.settings.get("evaluate.tasks"):  # before this setting, no task used the chat template
            request.settings.setdefault("evaluate.task_chat", False)
        return request

    def read_settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Returns every setting by dotted key. A setting that is newer than the run has its value in `defaults`."""
        return {**defaults, **self.read_request().settings}

    def read_plan(self) -> Plan:
        """Returns plan.json, which leaves out the plan's prompts and tokenizer files."""
        plan = read_versioned(self.plan_file, Plan, PLAN_VERSION)
        if "tasks" in plan.evaluation.conditions:  # before this condition, no task used the chat template
            plan.evaluation.conditions["tasks"].setdefault("evaluate.task_chat", "false")
        return plan

    def read_result(self, *, with_answers: bool = True) -> RunResult:
        """Returns result.json, migrated to today's form. Without answers, a large one is much quicker to read."""
        fields = _read_fields(self.result_file, RECORD_VERSION, skip=() if with_answers else ("answers",))
        _restore_nans(fields)
        with refusing_unreadable(self.result_file):
            result = msgspec.convert(fields, RunResult)
            msgspec.convert(result.started, datetime)
            for stage in STAGES:
                if stage not in result.stages:
                    raise msgspec.ValidationError(f"it lacks the {stage} stage")
        return self._migrate_forecast(_migrate_status(result))

    def was_recorded_as_ok(self) -> bool:
        """Returns whether the release that made the run passed it, even if `read_result` calls it unchecked."""
        return bool(_read_fields(self.result_file, RECORD_VERSION, skip=("answers",)).get("status") == "ok")

    def read_job_id(self) -> str | None:
        """Returns the id of the Slurm job that was last submitted for the run, or None if there was none."""
        file = self.path / JOB_FILE
        if not file.exists():
            return None
        return read_versioned(file, JobRecord, RECORD_VERSION).job_id

    def read_probes(self) -> Probes | None:
        """Returns the engine's answers to the built-in prompts, or None if the run stored none."""
        if not self.probes_file.is_file():
            return None
        return read_versioned(self.probes_file, Probes, PROBES_VERSION)

    def read_prompts(self) -> list[PromptInput]:
        """Returns the prompts that the run was given. Raises Refused if prompts.jsonl has been edited since."""
        rows = self._read_prompt_rows()
        prompts = [make_prompt_input(row.prompt, row.system, row.chat_template_kwargs) for row in rows]

        if not self._are_original_prompts(prompts):
            raise Refused(
                f"{self.prompts_file} is damaged: its prompts are not those that the run was given. "
                "Restore it, or replay with other prompts as prompts.file."
            )
        return prompts

    def read_prompts_digest(self) -> str | None:
        """Returns a digest of the prompts without their ids and labels, or None if there is no prompts.jsonl."""
        if not self.prompts_file.is_file():
            return None
        try:
            rows = msgspec.json.Decoder(PromptRow).decode_lines(self.prompts_file.read_bytes())
        except (msgspec.DecodeError, UnicodeError):  # a damaged file still differs from an intact one
            return file_digest(self.prompts_file)
        return digest_of(msgspec.json.encode(rows))  # as bytes, since walking a million rows takes seconds

    def read_labels(self) -> list[Label]:
        """Returns a label for each prompt, or [] if no row had an id or a label. Raises Refused if one was edited."""
        recorded_digest = self.read_request().labels
        if not recorded_digest:
            return []
        labels = [Label(row.id, row.expected, row.columns) for row in self._read_prompt_rows()]
        if labels_digest(labels) != recorded_digest:
            raise Refused(
                f"{self.prompts_file} is damaged: its labels are not those that the run was given. "
                "Restore it, or replay with other labels as prompts.file."
            )
        return labels

    def read_scored_rows(self) -> Iterator[ScoredRow]:
        """Yields the scored rows in the order of the prompts, or nothing if the run scored none.

        Without generations.jsonl they come from result.json, which has only the first `MAX_KEPT_ANSWERS`.
        """
        if self.generations_file.exists():
            yield from scored_rows(self.generations())
        elif self.result_file.exists():
            yield from (answer.scored for answer in self.read_result().answers if answer.scored)

    def read_date(self) -> str | None:
        """Returns the date that the run's chat template printed, or None if there was none or it cannot be read.

        For a plan from before dates were stored, it returns the day on which the run started.
        """
        with suppress(Refused, ValueError, LookupError, TypeError, msgspec.DecodeError):
            workload = _read_fields(self.plan_file, PLAN_VERSION)["workload"]
            if "date" in workload:
                return msgspec.convert(workload["date"], str)

            # A plan with no such field comes from a release whose templates printed the day of the run.
            started = self.read_result(with_answers=False).started
            return datetime.fromisoformat(started).astimezone().date().isoformat()
        return None

    def generations(self) -> Iterator[Completion]:
        """Yields the run's answers in the order of its prompts, or nothing if it has not finished generating.

        Raises Refused if an answer is unreadable, missing or out of order: the file is always written whole.
        """
        if not self.generations_file.exists():
            return

        num_rows = 0
        with self.generations_file.open("rb") as lines:
            for line in lines:
                try:
                    row = msgspec.json.decode(line, type=Completion)
                except (msgspec.DecodeError, UnicodeError) as error:
                    raise self._damaged_generations(str(error)) from None
                if row.index != num_rows:
                    raise self._damaged_generations(f"line {num_rows + 1:,} answers prompt {row.index + 1:,}")
                num_rows += 1
                yield row

        num_prompts = self._planned_prompt_count()
        if num_prompts not in (None, num_rows):
            raise self._damaged_generations(f"it holds {num_rows:,} of {num_prompts:,} answers")

    def read_kept_answers(self) -> tuple[KeptAnswer, ...]:
        """Returns the answers that a later run is compared with, from generations.jsonl if result.json has none."""
        return self.read_result().answers or kept_answers(self.generations())

    def _read_prompt_rows(self) -> list[RecordedPrompt]:
        with refusing_unreadable(self.prompts_file, advice="Restore it, or give prompts.file"):
            return msgspec.json.Decoder(RecordedPrompt).decode_lines(self.prompts_file.read_bytes())

    def _damaged_generations(self, cause: str) -> Refused:
        return Refused(f"{self.generations_file} is damaged: {cause}. Restore it, or remove it.")

    def _planned_prompt_count(self) -> int | None:
        """Returns how many prompts the run was to answer, or None if it has no plan.json or was not to generate."""
        if not self.plan_file.is_file():
            return None
        plan = self.read_plan()
        return plan.workload.count if plan.stages["run"].action == "run" else None

    def _are_original_prompts(self, prompts: Sequence[PromptInput]) -> bool:
        """Returns whether `prompts` are those that the run was given."""
        recorded_digest = self.read_request().prompts
        if recorded_digest:
            return digest_of(prompts) == recorded_digest

        # Older requests have no digest, but the plan counts the prompts and the answers repeat them.
        if self._planned_prompt_count() not in (None, len(prompts)):
            return False
        return all(row.prompt == prompt for row, prompt in zip(self.generations(), prompts, strict=False))

    def _migrate_forecast(self, result: RunResult) -> RunResult:
        """Returns the result with a forecast that says whether the run sampled. Older ones left that to the plan.

        The forecast loses its `uncalibrated` estimate where the run's speed says nothing of today's formula.
        """
        forecast = result.forecast
        if not forecast or not forecast.uncalibrated or forecast.uncalibrated.subject.sampled is not None:
            return result

        subject = forecast.uncalibrated.subject
        estimate = None
        with suppress(Refused):
            sampled = self.read_plan().generation.temperature > 0
            # Our sampler then worked row by row, and the forecast left that time out.
            used_slow_sampler = sampled and subject.backend not in _BACKENDS_WITH_OWN_SAMPLER
            if not used_slow_sampler:
                subject = msgspec.structs.replace(subject, sampled=sampled)
                estimate = msgspec.structs.replace(forecast.uncalibrated, subject=subject)

        forecast = msgspec.structs.replace(forecast, uncalibrated=estimate)
        return msgspec.structs.replace(result, forecast=forecast)


def newest_runs(output_dir: Path) -> Iterator[StoredRun]:
    """Yields the runs under an output folder and its sweeps' ended points, newest first. It reads no file."""
    folders = [*output_dir.glob("runs/*"), *output_dir.glob("sweeps/*")]
    folders.sort(key=lambda folder: folder.name, reverse=True)  # their names begin with the time
    for folder in folders:
        if folder.parent.name == "runs":
            yield StoredRun(folder)
            continue
        for result_file in sorted(folder.glob(f"*/{RESULT_FILE}")):
            yield StoredRun(result_file.parent)


def kept_answers(rows: Iterable[Completion]) -> tuple[KeptAnswer, ...]:
    """Returns the first `MAX_KEPT_ANSWERS` answers in the short form that result.json stores."""
    kept_rows = list(islice(rows, MAX_KEPT_ANSWERS))
    scored_by_index = {row.index: _shorten_texts(row) for row in scored_rows(kept_rows)}
    return tuple(
        KeptAnswer(
            prompt=digest_of(row.prompt_input),
            tokens=digest_of(row.token_ids),
            text=row.text[:MAX_KEPT_ANSWER_CHARS],
            prompt_tokens=digest_of(row.prompt_token_ids),
            scored=scored_by_index.get(row.index),
        )
        for row in kept_rows
    )


def _shorten_texts(row: ScoredRow) -> ScoredRow:
    """Returns the row with only the start of its label and of its answer."""
    expected = row.expected[:MAX_KEPT_ANSWER_CHARS]
    return msgspec.structs.replace(row, expected=expected, answer=row.answer[:MAX_KEPT_ANSWER_CHARS])


def _read_fields(path: Path, newest_version: int, skip: Collection[str] = ()) -> dict[str, Any]:
    """Returns a versioned JSON file's top-level fields as plain values. Those in `skip` are never decoded."""
    raw_fields = read_versioned(path, dict[str, msgspec.Raw], newest_version)
    with refusing_unreadable(path):
        return {name: msgspec.json.decode(raw) for name, raw in raw_fields.items() if name not in skip}


def _migrate_status(result: RunResult) -> RunResult:
    """Returns the result with the status "unchecked" where an older release wrote "ok" beside a skipped check."""
    if result.status == "ok" and is_unchecked(result.stages, result.skipped_checks):
        return msgspec.structs.replace(result, status="unchecked")
    return result


def _restore_nans(fields: dict[str, Any]) -> None:
    """Puts NaN in place of each null metric and bound of result.json. JSON has only null for what is not finite."""
    metrics = fields.get("metrics")
    if isinstance(metrics, dict):
        fields["metrics"] = {name: math.nan if value is None else value for name, value in metrics.items()}

    checks = fields.get("checks")
    if isinstance(checks, list):
        for check in checks:
            if isinstance(check, dict) and check.get("bound", 0) is None:
                check["bound"] = math.nan
