"""Prints a run's progress, as a live bar on a screen or plain lines in a file, and then its answers and checks."""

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
from pipeline.evaluation.metrics import (
    ACCEPTANCE_RATE,
    CACHED_TOKENS,
    DRAFT_TOKENS,
    KV_CACHE_FORECAST,
    KV_CACHE_TOKENS,
    PREEMPTIONS,
)
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import StageResult, is_unchecked
from pipeline.stages.observer import Observer
from pipeline.store.records import RunFolder
from pipeline.text import Line, Section, pluralize, short_path

_PLAIN_PROGRESS_EVERY_S = 15
_STAGE_STYLES = {"done": "green", "cached": "green", "failed": "red", "skipped": "dim"}
_MAX_SHOWN_ANSWERS = 5
_MAX_PROMPT_CHARS = 200
_MAX_ANSWER_CHARS = 1200


class StageDisplay(Observer):
    """An observer that prints the plan, and each stage's progress and outcome."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self._has_live_bar = terminal.console.is_terminal and not terminal.console.is_dumb_terminal
        self._stage = ""
        self._activity = ""
        self._last_line_time = 0.0
        self._needs_heading = False

    def planned(self, plan: Plan) -> None:
        """Prints the plan. The heading for the stages waits for the first of them, since an export may have none."""
        show_plan(self.terminal, plan)
        self._needs_heading = True

    def _print_heading_once(self) -> None:
        if self._needs_heading:
            self._needs_heading = False
            self.terminal.print()
            self.terminal.heading("Stages")

    def queued(self, news: str) -> None:
        self._print_heading_once()
        self.terminal.field("slurm", news)

    def lost(self, failure: Failed) -> None:
        self.terminal.field("lost", f"{failure}\nThe other replicas go on.", "red")

    def started(self, stage: Stage) -> None:
        """Starts a progress bar for the stage."""
        self._print_heading_once()
        self._stage = stage
        self._bar = Progress(
            TextColumn(f"  {stage:9}", style="dim"),
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[counted]}"),
            TimeElapsedColumn(),
            console=self.terminal.console,
            transient=True,
            refresh_per_second=4,  # it shares the cores with the ranks
        )
        self._task = self._bar.add_task("", total=None, counted="")
        if self._has_live_bar:
            self._bar.start()

    def doing(self, activity: str) -> None:
        """Shows the activity, and resets the bar."""
        self._activity = activity
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(activity, total=None, counted="")
        self._print_without_bar(activity)

    def progress(self, done: int, total: int) -> None:
        """Advances the bar. Where no live bar can be shown, prints a line of progress now and then."""
        self._bar.update(self._task, completed=done, total=total, counted=f"{done:,}/{total:,}")
        if time.monotonic() - self._last_line_time > _PLAIN_PROGRESS_EVERY_S:
            self._print_without_bar(f"{self._activity}: {done:,} of {total:,}")

    def finished(self, stage: Stage, result: StageResult) -> None:
        """Replaces the bar by the stage's outcome."""
        self.close()
        self._print_heading_once()
        if result.status == "done":
            text = f"done in {result.seconds:.1f} s"
        elif result.status == "failed":
            text = f"{result.reason or 'failed'} after {result.seconds:.1f} s"
        else:
            text = result.status
        if result.path:
            text += f" · {short_path(result.path)}"
        self.terminal.field(stage, text, _STAGE_STYLES[result.status], wrap=False)

    def stopped(self, folder: Path) -> None:
        self.terminal.field("continue", resume_hint(folder), wrap=False)

    def close(self) -> None:
        """Removes the live bar, if one is showing."""
        if self._has_live_bar and self._stage:
            self._bar.stop()

    def _print_without_bar(self, text: str) -> None:
        """Prints a line of progress unless there is a live bar, and restarts the wait for the next such line."""
        self._last_line_time = time.monotonic()
        if not self._has_live_bar:
            self.terminal.field(self._stage, text)


def resume_hint(folder: Path) -> str:
    """Returns the command that continues the run or sweep in this folder."""
    return shlex.join(["pipeline", "resume", short_path(folder)])


def show_run(terminal: Terminal, run: Run) -> None:
    """Prints a finished run's answers, checks and status, and where its record is."""
    for section in _run_sections(run):
        terminal.print()
        terminal.section(section)
    _show_answer_faults(terminal, run)

    terminal.print()
    if run.status == "below_threshold":
        terminal.print("Below threshold: the engine failed the checks marked above.", "bold red")
    if run.status == "unchecked":
        terminal.print("Unchecked: a check could not run. `serve` and `export` refuse this run.", "bold yellow")
    terminal.print(f"Record: {short_path(run.path)}", "bold")


def _run_sections(run: Run) -> list[Section]:
    """Returns the sections that the run has content for: answers, work saved, skipped checks, and each check."""
    plan = run.plan
    result = run.result
    sections = []
    if result.stages["run"].status == "done" and plan.engine.checkpoint.weights != RANDOM_WEIGHTS:
        sections.append(Section("Answers", list(_answer_lines(run))))
    savings = list(_saving_lines(result.metrics))
    if savings:
        sections.append(Section("Work saved", savings))
    if is_unchecked(result.stages, result.skipped_checks):
        lines = [Line("skipped", f"{name}: {reason}", "yellow") for name, reason in result.skipped_checks.items()]
        sections.append(Section("Not checked", lines))
    if result.stages["evaluate"].status == "done":
        sections += [check.result_section(plan, result) for check in planned_checks(plan.evaluation)]
    return sections


def _show_answer_faults(terminal: Terminal, run: Run) -> None:
    """Prints a line for each of these that occurred: non-finite scores, empty answers, JSON that was cut short."""
    num_non_finite = int(run.metrics.get("non_finite_scores", 0))
    if num_non_finite:
        terminal.field("FAILED", f"{pluralize(num_non_finite, 'score')} came out NaN or infinite", "red")

    if EMPTY_ANSWERS in run.metrics:
        advice = "Check generation.stop, and the model's end tokens and chat template."
        terminal.field("FAILED", f"Every answer is empty. {advice}", "red")

    num_cut = int(run.metrics.get(CUT_ANSWERS, 0))
    if num_cut:
        text = (
            f"generation.max_new_tokens={run.plan.generation.max_new_tokens} cut {pluralize(num_cut, 'answer')} short, "
            "which leaves broken JSON. Raise it, or bound the schema's strings and arrays."
        )
        if run.plan.reasons_before_schema:
            text += " Reasoning counts towards that length."
        if run.plan.needs_whole_answers:
            terminal.field("FAILED", text, "red")
        else:
            terminal.field("cut", text, "yellow")


def _saving_lines(metrics: Mapping[str, float]) -> Iterator[Line]:
    """Yields a line each for speculation, prefix reuse, the KV cache's size and preemption, where the run had any."""
    if ACCEPTANCE_RATE.name in metrics:
        guessed = pluralize(int(metrics[DRAFT_TOKENS.name]), "guessed token")
        yield Line("guesses", f"{metrics[ACCEPTANCE_RATE.name]:.0%} of {guessed} were right")
    elif DRAFT_TOKENS.name in metrics:
        yield Line("guesses", "none were made: too many requests ran at once, or none would have paid")

    num_cached_tokens = int(metrics.get(CACHED_TOKENS.name, 0))
    if num_cached_tokens:
        yield Line("prefixes", f"{pluralize(num_cached_tokens, 'prompt token')} reused")
    if KV_CACHE_TOKENS.name in metrics:
        capacity = f"holds {metrics[KV_CACHE_TOKENS.name]:,.0f} tokens"
        if KV_CACHE_FORECAST.name in metrics:
            capacity += f"; the forecast was {metrics[KV_CACHE_FORECAST.name]:,.0f}"
        yield Line("KV cache", capacity)
    num_preemptions = int(metrics.get(PREEMPTIONS.name, 0))
    if num_preemptions:
        yield Line("KV cache", f"was full, which caused {pluralize(num_preemptions, 'preemption')}")


def _answer_lines(run: Run) -> Iterator[Line]:
    """Yields the first few prompts and their answers. Of a chat it shows the last message."""
    for row in islice(RunFolder(run.path).generations(), _MAX_SHOWN_ANSWERS):
        prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1].content
        yield Line(f"prompt {row.index + 1}", _truncate(" ".join(prompt.split()), _MAX_PROMPT_CHARS), "cyan")
        answer = _truncate(row.text.strip(), _MAX_ANSWER_CHARS)
        yield Line("", f"{answer} …" if row.finish_reason == "length" else answer)

    num_hidden = len(run.plan.prompts) - _MAX_SHOWN_ANSWERS
    if num_hidden > 0:
        yield Line("", f"and {num_hidden:,} more in generations.jsonl", "dim")


def _truncate(text: str, max_chars: int) -> str:
    """Returns the text, or if it is too long its start and a count of the characters that were left out."""
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars]} [{len(text) - max_chars:,} more characters]"
