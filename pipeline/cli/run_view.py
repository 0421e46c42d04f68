"""A run's progress, as a live bar on a screen or plain lines in a file; then its answers and checks."""

import shlex
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pipeline.api import Run
from pipeline.cli.plan_view import show_plan
from pipeline.cli.terminal import Terminal
from pipeline.errors import Failed
from pipeline.evaluation.answer_faults import CUT_ANSWERS, EMPTY_ANSWERS
from pipeline.evaluation.checks import planned_checks
from pipeline.evaluation.metrics import ACCEPTANCE_RATE, CACHED_TOKENS, GUESSED_TOKENS, PREEMPTIONS
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import StageResult, is_unchecked
from pipeline.stages.observer import Observer
from pipeline.store.records import RunFolder
from pipeline.text import Line, Section, pluralize, short_path

_PLAIN_EVERY_S = 15
_STYLES = {"done": "green", "cached": "green", "failed": "red", "skipped": "dim"}
_SHOWN_ANSWERS = 5
_SHOWN_CHARS = {"prompt": 200, "answer": 1200}


class StageDisplay(Observer):
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._live = terminal.console.is_terminal and not terminal.console.is_dumb_terminal
        self._stage, self._activity, self._last_line = "", "", 0.0

    def planned(self, plan: Plan) -> None:
        show_plan(self._terminal, plan)
        self._terminal.lines()
        self._terminal.heading("Stages")

    def queued(self, news: str) -> None:
        self._terminal.field("slurm", news)

    def lost(self, failure: Failed) -> None:
        self._terminal.field("lost", f"{failure}\nThe other replicas go on.", "red")

    def started(self, stage: Stage) -> None:
        self._stage = stage
        self._bar = Progress(
            TextColumn(f"  {stage:9}", style="dim"),
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[counted]}"),
            TimeElapsedColumn(),
            console=self._terminal.console,
            transient=True,
            refresh_per_second=4,  # it shares the cores with the ranks
        )
        self._task = self._bar.add_task("", total=None, counted="")
        if self._live:
            self._bar.start()

    def doing(self, activity: str) -> None:
        self._activity = activity
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(activity, total=None, counted="")
        self._plain(activity)

    def progress(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total, counted=f"{done:,}/{total:,}")
        if time.monotonic() - self._last_line > _PLAIN_EVERY_S:
            self._plain(f"{self._activity}: {done:,} of {total:,}")

    def finished(self, stage: Stage, result: StageResult) -> None:
        if self._live:
            self._bar.stop()
        took = f"{result.seconds:.1f} s"
        outcome = {"done": f"done in {took}", "failed": f"{result.reason or 'failed'} after {took}"}
        parts = [outcome.get(result.status, result.status), *([short_path(result.path)] if result.path else [])]
        self._terminal.field(stage, " · ".join(parts), _STYLES[result.status], wrap=False)

    def stopped(self, folder: Path) -> None:
        self._terminal.field("continue", shlex.join(["pipeline", "resume", short_path(folder)]), wrap=False)

    def _plain(self, text: str) -> None:
        self._last_line = time.monotonic()
        if not self._live:
            self._terminal.field(self._stage, text)


def show_run(terminal: Terminal, run: Run) -> None:
    plan, result, sections = run.plan, run.result, []
    if result.stages["run"].status == "done" and plan.engine.checkpoint.weights != RANDOM_WEIGHTS:
        sections.append(Section("Answers", list(_answers(run))))
    if saved := list(_savings(result.metrics)):
        sections.append(Section("Work saved", saved))
    if is_unchecked(result.stages, result.skipped_checks):
        lines = [Line("skipped", f"{name}: {reason}", "yellow") for name, reason in result.skipped_checks.items()]
        sections.append(Section("Not checked", lines))
    if result.stages["evaluate"].status == "done":
        sections += [check.result_section(plan, result) for check in planned_checks(plan.evaluation)]
    for section in sections:
        terminal.lines()
        terminal.section(section)
    if broken := int(result.metrics.get("non_finite_scores", 0)):
        terminal.field("FAILED", f"{pluralize(broken, 'score')} came out NaN or infinite", "red")
    if EMPTY_ANSWERS in result.metrics:
        advice = "Check generation.stop, and the model's end tokens and chat template."
        terminal.field("FAILED", f"Every answer is empty. {advice}", "red")
    if cut := int(result.metrics.get(CUT_ANSWERS, 0)):
        text = (
            f"generation.max_new_tokens={plan.generation.max_new_tokens} cut {pluralize(cut, 'answer')} short, which "
            "leaves broken JSON. Raise it, or bound the schema's strings and arrays."
        )
        label, style = ("FAILED", "red") if plan.needs_whole_answers else ("cut", "yellow")
        terminal.field(label, text, style)
    terminal.lines()
    if result.status == "below_threshold":
        terminal.lines("Below threshold: the engine failed the checks marked above.", "bold red")
    if result.status == "unchecked":
        terminal.lines("Unchecked: a check could not run. `serve` and `export` refuse this run.", "bold yellow")
    terminal.lines(f"Record: {short_path(run.path)}", "bold")


def _savings(metrics: Mapping[str, float]) -> Iterator[Line]:
    if ACCEPTANCE_RATE.name in metrics:
        guessed = pluralize(int(metrics[GUESSED_TOKENS.name]), "guessed token")
        yield Line("guesses", f"{metrics[ACCEPTANCE_RATE.name]:.0%} of {guessed} were right")
    elif GUESSED_TOKENS.name in metrics:
        yield Line("guesses", "none were made: too many requests ran at once, or none would have paid")
    if cached := int(metrics.get(CACHED_TOKENS.name, 0)):
        yield Line("prefixes", f"{pluralize(cached, 'prompt token')} reused")
    if preemptions := int(metrics.get(PREEMPTIONS.name, 0)):
        yield Line("KV cache", f"was full, which caused {pluralize(preemptions, 'preemption')}")


def _answers(run: Run) -> Iterator[Line]:
    for row in islice(RunFolder(run.path).generations(), _SHOWN_ANSWERS):
        prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1].content
        yield Line(f"prompt {row.index + 1}", _clipped(" ".join(prompt.split()), "prompt"), "cyan")
        yield Line("", _clipped(row.text.strip(), "answer") + " …" * (row.finish_reason == "length"))
    if (more := len(run.plan.prompts) - _SHOWN_ANSWERS) > 0:
        yield Line("", f"and {more:,} more in generations.jsonl", "dim")


def _clipped(text: str, kind: str) -> str:
    most = _SHOWN_CHARS[kind]
    return text if len(text) <= most else f"{text[:most]} [{len(text) - most:,} more characters]"
