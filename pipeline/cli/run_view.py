"""A run's answers and checks, laid out for reading."""

from collections.abc import Iterator
from itertools import islice

from pipeline.api import Run
from pipeline.cli.terminal import Terminal
from pipeline.evaluation.checks import planned_checks
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.store.records import RunFolder
from pipeline.text import Line, Section, count, short_path

_SHOWN_ANSWERS = 5
_SHOWN_CHARS = {"prompt": 200, "answer": 1200}


def show_run(terminal: Terminal, run: Run) -> None:
    plan, result, sections = run.plan, run.result, []
    if result.stages["run"].status == "done" and plan.engine.checkpoint.weights != RANDOM_WEIGHTS:
        sections.append(Section("Answers", list(_answers(run))))
    if result.skipped_checks and plan.stages["evaluate"].reason != "not asked for":
        lines = [Line("skipped", f"{name}: {reason}", "yellow") for name, reason in result.skipped_checks.items()]
        sections.append(Section("Not checked", lines))
    if result.stages["evaluate"].status == "done":
        sections += [check.view(plan, result) for check in planned_checks(plan.evaluation)]
    for section in sections:
        terminal.lines()
        terminal.section(section)
    if broken := int(result.metrics.get("non_finite_scores", 0)):
        terminal.field("FAILED", f"{count(broken, 'score')} came out NaN or infinite", "red")
    terminal.lines()
    if result.status == "below_threshold":
        terminal.lines("Below threshold: the engine failed the checks marked above.", "bold red")
    terminal.lines(f"Record: {short_path(run.path)}", "bold")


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
