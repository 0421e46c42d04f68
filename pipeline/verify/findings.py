"""What a verification finds: verification.json."""

from typing import Literal

from pipeline.spec.base import Frozen

VERIFICATION_VERSION = 1

Cause = Literal[
    "another template",
    "another tokenizer",
    "other weights",
    "a narrower dtype",
    "other decoding",
    "another limit",
    "a request that it does not take",
]


class Finding(Frozen, frozen=True):
    check: str
    outcome: Literal["ok", "differs", "skipped"]
    text: str
    cause: Cause | None = None  # the likeliest, where it differs


class Difference(Frozen, frozen=True):
    """An answer that is not the record's."""

    index: int
    recorded: str
    answered: str


class Verification(Frozen, frozen=True):
    format_version: int
    run: str
    url: str
    model: str  # as the endpoint calls it
    server: str | None
    findings: tuple[Finding, ...]
    differences: tuple[Difference, ...]

    @property
    def causes(self) -> list[Cause]:
        return list(dict.fromkeys(finding.cause for finding in self.findings if finding.cause))

    @property
    def skipped(self) -> dict[str, str]:
        return {finding.check: finding.text for finding in self.findings if finding.outcome == "skipped"}
