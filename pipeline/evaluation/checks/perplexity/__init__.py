"""The perplexity check: scores a text with the engine, and with the reference too if agreement is checked."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, ReferenceJob, as_conditions, require
from pipeline.evaluation.checks.perplexity.text import TokenizedText
from pipeline.evaluation.metrics import Metric
from pipeline.evaluation.reference import ReferenceQuery
from pipeline.models import tokenizer
from pipeline.spec.evaluation import EvaluationPlan, PerplexityPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.text import GIB, Line, Section, decode_text_file, format_bytes, pluralize, short_path

MAX_TEXT_BYTES = GIB
_TEXT_KEY = "evaluate.text"
_REFERENCE_PREFIX = "reference_"
# The engine's metrics, by the label under which a printed result shows each.
_METRICS_BY_LABEL = {
    "per token": Metric("perplexity", "a token", "lower", "accuracy", "perplexity", tolerance=0.01),
    "per word": Metric("word_perplexity", "a word", "lower"),
    "per byte": Metric("byte_perplexity", "a byte", "lower"),
    "bits/byte": Metric("bits_per_byte", "bits", "lower"),
}


class PerplexityCheck(Check):
    """Measures the perplexity of `evaluate.text`. It has no bounds of its own: only a baseline bounds the figure."""

    name = "perplexity"
    order = 20
    disabling_overrides: ClassVar[Fix] = {_TEXT_KEY: None}
    scores_model_quality = True
    metrics = (
        *_METRICS_BY_LABEL.values(),
        *(Metric(_REFERENCE_PREFIX + metric.name, metric.unit, metric.better) for metric in _METRICS_BY_LABEL.values()),
        Metric("perplexity_tokens", "tokens"),
    )

    def is_accuracy(self, name: str) -> bool:
        return any(name == metric.name for metric in _METRICS_BY_LABEL.values())

    def required_seq_len(self, settings: Settings) -> int:
        if settings.evaluate.text and settings.evaluate.window != "auto":
            return settings.evaluate.window
        return 0

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        config = planning.config
        settings = planning.settings
        if not settings.text:
            if not settings.tasks:
                planning.note_unused("without evaluate.text or evaluate.tasks", "window")
            planning.note_unused("without evaluate.text", "stride")
            return evaluation

        path = absolute(settings.text)
        text_digest = digest_of(_read_text(config, path))
        planning.check_can_score_text(_TEXT_KEY)

        window = planning.scoring_window
        stride = window - 1 if settings.stride == "auto" else settings.stride
        if stride > window:
            cause = f"exceeds the window of {window:,} tokens, so text would be left out"
            raise Refused(config.problem("evaluate.stride", cause, {"evaluate.stride": window // 2}, limit=window))

        vocabulary = {name: data for name, data in planning.model.tokenizer_files.items() if name != tokenizer.CONFIG}
        conditions = {"text": text_digest, "tokenizer": digest_of(vocabulary)}
        conditions |= as_conditions("evaluate", {"window": window, "stride": stride})
        perplexity = PerplexityPlan(str(path), text_digest, window, stride)
        return self.add_to_plan(evaluation, conditions, perplexity=perplexity)

    def describe(self, evaluation: EvaluationPlan) -> str:
        perplexity = require(evaluation.perplexity)
        return f"perplexity of {short_path(perplexity.file)} in windows of {perplexity.window:,}"

    def measure(self, run: CheckRunContext) -> None:
        plan = run.plan
        run.report_status("scoring the text")
        text_tokenizer = tokenizer.from_files(plan.tokenizer_files)
        text = TokenizedText.read(require(plan.evaluation.perplexity), text_tokenizer, plan.engine.model.vocab_size)
        logprobs = text.score(run.ranks, run.report_progress)
        run.metrics |= text.perplexities(logprobs)
        run.metrics["perplexity_tokens"] = text.num_scored_tokens
        run.num_non_finite += int(np.sum(~np.isfinite(logprobs)))

        def add_reference_metrics(files: list[Path]) -> None:
            for name, value in text.perplexities(np.load(files[0])).items():
                run.metrics[_REFERENCE_PREFIX + name] = value

        if plan.evaluation.parity:
            query = ReferenceQuery(text.token_ids.tobytes(), text.windows, keep_logits=False)
            run.reference_jobs.append(ReferenceJob([query], add_reference_metrics))

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        metrics = result.metrics
        lines = []
        for label, metric in _METRICS_BY_LABEL.items():
            if metric.name not in metrics:
                continue
            text = f"{metrics[metric.name]:<11.6g}"
            reference = metrics.get(_REFERENCE_PREFIX + metric.name)
            if reference is not None:
                text += f" transformers {reference:.6g}"
            lines.append(Line(label, text))

        perplexity = require(plan.evaluation.perplexity)
        details = [
            short_path(perplexity.file),
            pluralize(int(metrics["perplexity_tokens"]), "token"),
            f"window {perplexity.window:,}",
            f"stride {perplexity.stride:,}",
        ]
        return Section("Perplexity", lines, details)


def _read_text(config: Config, path: Path) -> str:
    """Returns the text of `evaluate.text`. Raises Refused if the file is unreadable, too large or empty."""

    def refusal(cause: str, advice: str = "") -> Refused:
        return Refused(config.problem(_TEXT_KEY, cause, advice=advice))

    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once, and the run reads the text again
            raise refusal("is not a regular file", "Save the text in one")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise refusal(f"is larger than the limit of {format_bytes(MAX_TEXT_BYTES)}", "Give a part of it")
        text = decode_text_file(path.read_bytes())
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}", "Give a file's path") from None
    except ValueError as error:
        raise refusal(f"{error}.") from None

    if not text or text.isspace():
        raise refusal("holds no text", "Give a file that does")
    return text


CHECK = PerplexityCheck()
