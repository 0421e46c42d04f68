"""`pipeline verify`."""

from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from pipeline.cli.command_line import EXIT_CODES, CommandLine
from pipeline.cli.run_view import StageDisplay
from pipeline.cli.terminal import Terminal
from pipeline.client import ModelCard
from pipeline.evaluation.checks.baseline.answers import excerpt_around
from pipeline.evaluation.checks.speed import CHECK as SPEED
from pipeline.store.files import to_json
from pipeline.text import Line, Section, common_prefix_len, short_path
from pipeline.verify import VerifyObserver, VerifyOutcome, verify
from pipeline.verify.findings import Cause, Verification
from pipeline.verify.recorded_run import RecordedRun

_MAX_SHOWN_DIFFERENCES = 3
_OUTCOME_WORDS_AND_STYLES = {"ok": ("ok", "green"), "differs": ("DIFFERS", "red"), "skipped": ("skipped", "yellow")}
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
    "lower scores": "Serve the run itself, or accept a share of loss with evaluate.tolerances.score.NAME.",
    "another limit": "Start the server with the run's limits, or evaluate a run that has the server's.",
    "a request that it does not take": "Verify a run whose generation settings this server has.",
    "too little evidence": "Run again, which records probes with today's date. For a server that gives no log "
    "probabilities, make that a greedy run with more prompts.",
}


class _VerifyDisplay(StageDisplay, VerifyObserver):
    """An observer that prints which run and endpoint are compared, and the progress of the requests."""

    def connected(self, recorded: RecordedRun, url: str, card: ModelCard) -> None:
        """Prints the run and the endpoint, and starts the progress bar."""
        plan = recorded.plan
        self.terminal.heading("Verifying")
        self.terminal.field("run", f"{recorded.name} · {plan.source.title} · {plan.engine.precision}")
        endpoint = [text for text in (url, card.id, card.owned_by) if text]
        self.terminal.field("endpoint", " · ".join(endpoint), wrap=False)
        for note in recorded.notes:
            self.terminal.field("note", note, "yellow")
        self.started("evaluate")


def verify_command(line: CommandLine) -> int:
    """Compares an endpoint with a run, writes a record, prints the findings, and returns the exit code."""
    run, url = line.expect_operands("RUN", "URL")
    terminal = line.terminal
    with closing(_VerifyDisplay(terminal)) as display:
        verified = verify(run, url, line.overrides, line.config_dirs, line.argv, display)

    for section in _sections(verified):
        terminal.print()
        terminal.section(section)
    terminal.print()
    _show_conclusion(terminal, verified.verification)
    terminal.print(f"Record: {short_path(verified.path)}", "bold")

    document = {"path": str(verified.path), "verification": verified.verification, "result": verified.result}
    line.print_json(to_json(document))
    return EXIT_CODES[verified.result.status]


def _show_conclusion(terminal: Terminal, verification: Verification) -> None:
    """Prints that the endpoint agrees with the run, or else each likely cause and what to do about it."""
    for cause in verification.causes:
        if cause == "too little evidence":
            terminal.print("The endpoint is not verified: there is too little evidence.", "bold red")
        elif cause == "lower scores":
            terminal.print("The endpoint does worse than the run on the labels.", "bold red")
        else:
            terminal.print(f"The endpoint differs from the run. Likely cause: {cause}.", "bold red")
        terminal.print(_ADVICE[cause])
    if verification.causes:
        return

    if verification.skipped:
        skipped = ", ".join(verification.skipped)
        terminal.print(
            f"The endpoint agrees with the run, as far as it was checked. Skipped: {skipped}.", "bold yellow"
        )
    else:
        terminal.print("The endpoint agrees with the run.", "bold green")


def _sections(verified: VerifyOutcome) -> Iterator[Section]:
    """Yields the checks, then the answers that differ and the endpoint's speed, where there are any."""
    verification = verified.verification
    yield Section("Checks", list(_check_lines(verification)))
    for change in verification.score_changes:
        if change.fixed or change.broke:
            yield Section("Fixed and broken rows", list(change.row_lines()), [change.metric])
    if verification.differences:
        yield Section("Answers that differ", list(_difference_lines(verification)))
    if "speed_passes" in verified.result.metrics:
        # The speed check's view needs a figure for memory, which no endpoint reports.
        result = replace(verified.result, metrics=verified.result.metrics | {"peak_memory_mib": 0})
        speed = SPEED.result_section(verified.plan, result)
        yield speed._replace(lines=[line for line in speed.lines if line.label != "memory"])


def _check_lines(verification: Verification) -> Iterator[Line]:
    """Yields each check's outcome and what it found."""
    name_width = max(len(finding.check) for finding in verification.findings)
    for finding in verification.findings:
        word, style = _OUTCOME_WORDS_AND_STYLES[finding.outcome]
        yield Line(finding.check.ljust(name_width), f"{word:9}{finding.text}", style)


def _difference_lines(verification: Verification) -> Iterator[Line]:
    """Yields the run's answer and the endpoint's, around where they part, for the first few that differ."""
    for difference in verification.differences[:_MAX_SHOWN_DIFFERENCES]:
        recorded = difference.recorded.strip()
        answered = difference.answered.strip()
        position = common_prefix_len(recorded, answered)
        noun = "probe" if difference.probe else "prompt"
        yield Line(f"{noun} {difference.index + 1}", f"run       {excerpt_around(recorded, position)}")
        yield Line("", f"endpoint  {excerpt_around(answered, position)}")

    num_hidden = len(verification.differences) - _MAX_SHOWN_DIFFERENCES
    if num_hidden > 0:
        yield Line("", f"and {num_hidden:,} more in verification.json", "dim")
