"""`pipeline verify`."""

from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from pipeline.cli.commands import EXIT_CODES, Call
from pipeline.cli.run_view import StageDisplay
from pipeline.evaluation.checks.baseline.answers import excerpt_around
from pipeline.evaluation.checks.speed import CHECK as SPEED
from pipeline.store.files import to_json
from pipeline.text import Line, Section, common_prefix_len, short_path
from pipeline.verify import VerifyObserver, VerifyOutcome
from pipeline.verify import verify as verified
from pipeline.verify.endpoint import Card
from pipeline.verify.findings import Cause, Verification
from pipeline.verify.recorded_run import RecordedRun

_SHOWN_DIFFERENCES = 3
_OUTCOMES = {"ok": ("ok", "green"), "differs": ("DIFFERS", "red"), "skipped": ("skipped", "yellow")}
_ADVICE: dict[Cause, str] = {
    "another template": "Compare the server's chat template, default system message and tokenizer with the run's.",
    "another tokenizer": "Compare the server's tokenizer, and the tokens that it puts before a text, with the run's.",
    "other weights": "Compare the server's model, revision, adapter, dtype and quantization with the run's.",
    "another adapter": "Serve the run itself, or give the server the run's model.adapter.",
    "another dtype": "Serve the run itself, or evaluate a run that has the server's dtype.",
    "a narrower dtype": "Compare the server's dtype, quantization and adapter with the run's. If it is meant to "
    "compute in 16 bits, allow for that with dtype=bf16.",
    "another engine": "Serve the run itself, or its export.",
    "other decoding": "Given the run's tokens it has the run's preferences, so compare its default penalties, stop "
    "strings and end tokens, and a template that has as many tokens as the run's.",
    "other defaults": "Start the server with the run's system prompt and generation settings: `pipeline serve RUN` "
    "does, and vLLM takes --override-generation-config. If every client sends its own, say what the server is meant "
    "to have, as in prompts.system= (for none) or generation.temperature=1.",
    "another limit": "Start the server with the run's limits, or evaluate a run that has the server's.",
    "a request that it does not take": "Verify a run whose generation settings this server has.",
    "too little evidence": "Run again, which records probes with today's date. For a server that gives no log "
    "probabilities, make that a greedy run with more prompts.",
}


class _Display(StageDisplay, VerifyObserver):
    def connected(self, recorded: RecordedRun, url: str, card: Card) -> None:
        self._terminal.heading("Verifying")
        self._terminal.field(
            "run", f"{recorded.name} · {recorded.plan.source.title} · {recorded.plan.engine.precision}"
        )
        self._terminal.field("endpoint", " · ".join(filter(None, (url, card.id, card.owned_by))), wrap=False)
        for note in recorded.notes:
            self._terminal.field("note", note, "yellow")
        self.started("evaluate")

    def close(self) -> None:
        if self._live and self._stage:
            self._bar.stop()


def verify(call: Call) -> int:
    run, url = call.expect("RUN", "URL")
    with closing(_Display(call.terminal)) as display:
        done = verified(run, url, call.overrides, call.flags.config_dirs, call.argv, display)
    for section in _sections(done):
        call.terminal.lines()
        call.terminal.section(section)
    call.terminal.lines()
    found = done.verification
    for cause in found.causes:
        if cause == "too little evidence":
            call.terminal.lines("The endpoint is not verified: there is too little evidence.", "bold red")
        else:
            call.terminal.lines(f"The endpoint differs from the run. Likely cause: {cause}.", "bold red")
        call.terminal.lines(_ADVICE[cause])
    if not found.causes:
        unchecked = f", as far as it was checked. Skipped: {', '.join(found.skipped)}" * bool(found.skipped)
        call.terminal.lines(
            f"The endpoint agrees with the run{unchecked}.", "bold yellow" if unchecked else "bold green"
        )
    call.terminal.lines(f"Record: {short_path(done.path)}", "bold")
    call.print_json(to_json({"path": str(done.path), "verification": found, "result": done.result}))
    return EXIT_CODES[done.result.status]


def _sections(done: VerifyOutcome) -> Iterator[Section]:
    found, width = done.verification, max(len(finding.check) for finding in done.verification.findings)
    outcomes = ((finding, *_OUTCOMES[finding.outcome]) for finding in found.findings)
    yield Section(
        "Checks", [Line(each.check.ljust(width), f"{word:9}{each.text}", style) for each, word, style in outcomes]
    )
    if found.differences:
        yield Section("Answers that differ", list(_differences(found)))
    if "speed_passes" in done.result.metrics:
        speed = SPEED.result_section(
            done.plan, replace(done.result, metrics=done.result.metrics | {"peak_memory_mib": 0})
        )
        yield speed._replace(lines=[line for line in speed.lines if line.label != "memory"])  # no endpoint tells it


def _differences(found: Verification) -> Iterator[Line]:
    for each in found.differences[:_SHOWN_DIFFERENCES]:
        recorded, answered = each.recorded.strip(), each.answered.strip()
        at = common_prefix_len(recorded, answered)
        noun = "probe" if each.probe else "prompt"
        yield Line(f"{noun} {each.index + 1}", f"run       {excerpt_around(recorded, at)}")
        yield Line("", f"endpoint  {excerpt_around(answered, at)}")
    if (more := len(found.differences) - _SHOWN_DIFFERENCES) > 0:
        yield Line("", f"and {more:,} more in verification.json", "dim")
