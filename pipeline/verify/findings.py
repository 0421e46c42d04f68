"""What a verification finds, in the form that verification.json stores."""

from typing import Literal

from pipeline.evaluation.checks.scores.paired import ScoreChange
from pipeline.spec.base import Frozen

VERIFICATION_VERSION = 1

Cause = Literal[
    "another template",
    "another tokenizer",
    "other weights",
    "another adapter",
    "another dtype",
    "a narrower dtype",
    "another engine",
    "other decoding",
    "other defaults",
    "lower scores",
    "another limit",
    "a request that it does not take",
    "too little evidence",
]


class Finding(Frozen, frozen=True):
    """The outcome of one check."""

    check: str
    outcome: Literal["ok", "differs", "skipped"]
    text: str
    cause: Cause | None = None  # the likeliest cause of a difference. Any cause fails the verification


class ChangedAnswer(Frozen, frozen=True):
    """An answer of the endpoint that differs from the run's."""

    index: int
    recorded: str  # the text of the run's answer
    answered: str  # the text of the endpoint's answer
    probe: bool = False  # if true, the index counts the probes and not the run's prompts


class Verification(Frozen, frozen=True):
    """The contents of verification.json."""

    format_version: int
    run: str
    url: str
    model: str  # the endpoint's name for the model
    server: str | None  # the `owned_by` of the model in /v1/models, such as "vllm"
    findings: tuple[Finding, ...]
    differences: tuple[ChangedAnswer, ...]
    score_changes: tuple[ScoreChange, ...] = ()  # `before` is the run's score, and `after` is the endpoint's

    @property
    def causes(self) -> list[Cause]:
        """Returns the distinct causes, in the order of the findings. The endpoint passed if there are none."""
        return list(dict.fromkeys(finding.cause for finding in self.findings if finding.cause))

    @property
    def skipped(self) -> dict[str, str]:
        """Returns the reason why each skipped check was skipped, by the check's name."""
        return {finding.check: finding.text for finding in self.findings if finding.outcome == "skipped"}
