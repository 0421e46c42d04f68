"""What a verification finds: verification.json."""

from typing import Literal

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
    "another limit",
    "a request that it does not take",
    "too little evidence",
]


class Finding(Frozen, frozen=True):
    check: str
    outcome: Literal["ok", "differs", "skipped"]
    text: str
    cause: Cause | None = None  # the likeliest, where it differs. Any cause fails the verification


class ChangedAnswer(Frozen, frozen=True):
    """An answer that is not the record's."""

    index: int
    recorded: str
    answered: str
    probe: bool = False  # the index then counts the probes


class Verification(Frozen, frozen=True):
    format_version: int
    run: str
    url: str
    model: str  # as the endpoint calls it
    server: str | None
    findings: tuple[Finding, ...]
    differences: tuple[ChangedAnswer, ...]

    @property
    def causes(self) -> list[Cause]:
        return list(dict.fromkeys(finding.cause for finding in self.findings if finding.cause))

    @property
    def skipped(self) -> dict[str, str]:
        return {finding.check: finding.text for finding in self.findings if finding.outcome == "skipped"}
