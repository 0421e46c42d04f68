"""The perplexity of a text, beside the reference's where agreement is checked too."""

from pathlib import Path

import numpy as np

from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, require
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
_FORMS = {
    "per token": Metric("perplexity", "a token", "lower", "accuracy", "perplexity", tolerance=0.01),
    "per word": Metric("word_perplexity", "a word", "lower"),
    "per byte": Metric("byte_perplexity", "a byte", "lower"),
    "bits/byte": Metric("bits_per_byte", "bits", "lower"),
}


class PerplexityCheck(Check):
    name, order, disabling_overrides = "perplexity", 20, {"evaluate.text": None}
    scores_model_quality = True
    metrics = (
        *_FORMS.values(),
        *(Metric(f"reference_{form.name}", form.unit, form.better) for form in _FORMS.values()),
        Metric("perplexity_tokens", "tokens"),
    )

    def is_accuracy(self, name: str) -> bool:
        return any(name == form.name for form in _FORMS.values())

    def required_seq_len(self, settings: Settings) -> int:
        return window if (window := settings.evaluate.window) != "auto" and settings.evaluate.text else 0

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        config, settings, window = planning.config, planning.settings, planning.window
        if not settings.text:
            planning.note_unused("without evaluate.text or evaluate.tasks", *["window"] * (not settings.tasks))
            planning.note_unused("without evaluate.text", "stride")
            return evaluation
        digest = digest_of(_read(config, path := absolute(settings.text)))
        planning.check_scores_text("evaluate.text")
        if (stride := window - 1 if settings.stride == "auto" else settings.stride) > window:
            cause = f"exceeds the window of {window:,} tokens, so text would be left out"
            raise Refused(config.problem("evaluate.stride", cause, {"evaluate.stride": window // 2}, limit=window))
        vocabulary = {name: data for name, data in planning.model.tokenizer_files.items() if name != tokenizer.CONFIG}
        conditions = {"text": digest, "tokenizer": digest_of(vocabulary)}
        conditions |= as_conditions("evaluate", {"window": window, "stride": stride})
        return self.add_to_plan(evaluation, conditions, perplexity=PerplexityPlan(str(path), digest, window, stride))

    def describe(self, evaluation: EvaluationPlan) -> str:
        wanted = require(evaluation.perplexity)
        return f"perplexity of {short_path(wanted.file)} in windows of {wanted.window:,}"

    def measure(self, run: CheckRunContext) -> None:
        wanted = require(run.plan.evaluation.perplexity)
        run.doing("scoring the text")
        text = TokenizedText.read(
            wanted, tokenizer.from_files(run.plan.tokenizer_files), run.plan.engine.model.vocab_size
        )
        logprobs = text.score(run.ranks, run.progress)
        run.metrics |= text.perplexities(logprobs) | {"perplexity_tokens": text.scored_tokens}
        run.num_non_finite += int(np.sum(~np.isfinite(logprobs)))
        if run.plan.evaluation.parity:
            asked = [ReferenceQuery(text.token_ids.tobytes(), text.windows, keep_logits=False)]
            run.reference_jobs.append(
                (asked, lambda files: run.metrics.update(text.perplexities(np.load(files[0]), "reference_")))
            )

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        wanted = require(plan.evaluation.perplexity)
        metrics, lines = result.metrics, []
        for label, form in _FORMS.items():
            if form.name in metrics:
                reference = metrics.get(f"reference_{form.name}")
                beside = "" if reference is None else f" transformers {reference:.6g}"
                lines.append(Line(label, f"{metrics[form.name]:<11.6g}{beside}"))
        scored = pluralize(int(metrics["perplexity_tokens"]), "token")
        return Section(
            "Perplexity",
            lines,
            [short_path(wanted.file), scored, f"window {wanted.window:,}", f"stride {wanted.stride:,}"],
        )


def _read(config: Config, path: Path) -> str:
    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once
            raise ValueError("is not a plain file. Save the text in one")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"is larger than the limit of {format_bytes(MAX_TEXT_BYTES)}. Give a part of it")
        if not (text := decode_text_file(path.read_bytes())) or text.isspace():
            raise ValueError("holds no text. Give a file that does")
    except OSError as error:
        raise Refused(
            config.problem("evaluate.text", f"cannot be read: {error.strerror}", advice="Give a file's path")
        ) from None
    except ValueError as error:
        raise Refused(config.problem("evaluate.text", f"{error}.")) from None
    return text


CHECK = PerplexityCheck()
