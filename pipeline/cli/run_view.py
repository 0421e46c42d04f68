"""A run's answers, checks and speed, laid out for reading."""

from collections.abc import Mapping
from itertools import islice

from pipeline.api import Run
from pipeline.cli.terminal import Terminal
from pipeline.evaluation.metrics import SPREAD, STDERR, TASK
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.evaluation import Baseline, Evaluation, Perplexity, Scenario, Tasks
from pipeline.spec.record import Check, Completion, Result
from pipeline.store.records import RunFolder
from pipeline.text import MIB, count, short_path, size, some

_SHOWN_ANSWERS = 5
_SHOWN_CHARS = {"prompt": 200, "answer": 1200}
_CHECK_LABELS = {"top1_agreement": "top-1", "kl": "KL", "rounded_kl": "rounded", "max_logit_error": "logits"}
_PERPLEXITY_LABELS = {
    "perplexity": "per token",
    "word_perplexity": "per word",
    "byte_perplexity": "per byte",
    "bits_per_byte": "bits/byte",
}
_LATENCIES = (
    ("first", "ttft", "to the first token"),
    ("next", "tpot", "for each later token"),
    ("whole", "e2el", "for a whole request"),
)

Metrics = Mapping[str, float]


def planned_checks(evaluation: Evaluation) -> str:
    checks = []
    if parity := evaluation.parity:
        checks.append(
            f"agreement with transformers in {parity.reference_dtype} (needs {size(parity.reference_memory)})"
        )
    if text := evaluation.perplexity:
        checks.append(f"perplexity of {short_path(text.file)} in windows of {text.window:,}")
    if tasks := evaluation.tasks:
        checks.append(f"tasks {some([short_path(name) for name in tasks.names])}")
    if evaluation.speed:
        checks.append(f"speed of {_load(evaluation.scenario)}" if evaluation.scenario else "speed")
    if baseline := evaluation.baseline:
        checks.append(f"against {short_path(baseline.path)}")
    return " · ".join(checks)


def _load(scenario: Scenario) -> str:
    pace = f"{scenario.concurrency:,} at a time" if scenario.concurrency else f"{scenario.arrival_rate:g} a second"
    return f"{count(scenario.requests, 'request')}, {scenario.input_len:,} in and {scenario.output_len:,} out, {pace}"


def show_run(terminal: Terminal, run: Run) -> None:
    result, evaluation = run.result, run.plan.evaluation
    metrics, random = result.metrics, run.plan.engine.checkpoint.weights == RANDOM_WEIGHTS
    if result.stages["run"].status == "done" and not random:
        _show_answers(terminal, list(islice(RunFolder(run.path).generations(), _SHOWN_ANSWERS)), len(run.plan.prompts))
    if "kl" in metrics or (result.skipped_checks and run.plan.stages["evaluate"].reason != "not asked for"):
        _show_agreement(terminal, result)
    if evaluation.perplexity and "perplexity" in metrics:
        _show_perplexity(terminal, metrics, evaluation.perplexity)
    if evaluation.tasks and "truncated_task_requests" in metrics:
        _show_tasks(terminal, metrics, evaluation.tasks)
    if "non_finite_scores" in metrics:
        terminal.field("FAILED", f"{count(int(metrics['non_finite_scores']), 'score')} came out NaN or infinite", "red")
    if "output_tokens_per_s" in metrics:
        _show_speed(terminal, metrics, evaluation.scenario, random)
    if evaluation.baseline and result.stages["evaluate"].status == "done":
        _show_baseline(terminal, result, evaluation.baseline)
    terminal.lines()
    if result.status == "below_threshold":
        terminal.lines("Below threshold: the engine failed the checks marked above.", "bold red")
    terminal.lines(f"Record: {short_path(run.path)}", "bold")


def _section(terminal: Terminal, title: str, *details: str) -> None:
    terminal.lines()
    terminal.heading(f"{title} ({', '.join(details)})" if details else title)


def _show_answers(terminal: Terminal, rows: list[Completion], total: int) -> None:
    _section(terminal, "Answers")
    for row in rows:
        prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1].content
        terminal.field(f"prompt {row.index + 1}", _clipped(" ".join(prompt.split()), "prompt"), "cyan")
        terminal.field("", _clipped(row.text.strip(), "answer") + " …" * (row.finish_reason == "length"))
    if total > len(rows):
        terminal.field("", f"and {total - len(rows):,} more in generations.jsonl", "dim")


def _clipped(text: str, kind: str) -> str:
    most = _SHOWN_CHARS[kind]
    return text if len(text) <= most else f"{text[:most]} [{len(text) - most:,} more characters]"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _verdict(check: Check) -> str:
    return f"{'ok' if check.passed else 'FAILED':8}{'at least' if check.relation == '>=' else 'at most'} "


def _show_agreement(terminal: Terminal, result: Result) -> None:
    positions = result.metrics.get("compared_positions")
    details = [count(int(positions), "position"), "prefill and decode"] if positions else []
    _section(terminal, "Agreement with transformers", *details)
    for check in result.checks:
        if check.baseline is None and check.metric in _CHECK_LABELS:
            text = f"{result.metrics[check.metric]:<10.4g}{_verdict(check)}{check.bound:g}"
            text += " (KL, with its weights rounded alike)" * (check.metric == "rounded_kl")
            terminal.field(_CHECK_LABELS[check.metric], text, "green" if check.passed else "red")
    for reason in result.skipped_checks.values():
        terminal.field("skipped", reason, "yellow")


def _show_perplexity(terminal: Terminal, metrics: Metrics, text: Perplexity) -> None:
    scored = count(int(metrics["perplexity_tokens"]), "token")
    _section(
        terminal, "Perplexity", short_path(text.file), scored, f"window {text.window:,}", f"stride {text.stride:,}"
    )
    for name, label in _PERPLEXITY_LABELS.items():
        if name in metrics:
            reference = metrics.get(f"reference_{name}")
            beside = "" if reference is None else f" transformers {reference:.6g}"
            terminal.field(label, f"{metrics[name]:<11.6g}{beside}")


def _show_tasks(terminal: Terminal, metrics: Metrics, tasks: Tasks) -> None:
    _section(terminal, "Tasks", *([f"up to {count(tasks.limit, 'document')} each"] if tasks.limit else []))
    scores = [name for name in metrics if name.startswith(TASK) and not name.endswith(STDERR)]
    width = max(map(len, scores), default=0)
    for name in scores:
        error = f" ± {metrics[name + STDERR]:.2g}" if name + STDERR in metrics else ""
        terminal.field(f"{name.ljust(width).removeprefix(TASK)} ", _number(metrics[name]) + error)
    if cut := int(metrics["truncated_task_requests"]):
        note = f"evaluate.window={tasks.window} cut the start off {count(cut, 'request')}, as lm-eval does."
        terminal.field("note", note, "yellow")


def _show_speed(terminal: Terminal, metrics: Metrics, scenario: Scenario | None, random: bool) -> None:
    def figure(name: str) -> str:
        return f"{metrics[name]:,.1f}" + (f" ± {metrics[name + SPREAD]:,.1f}" if name + SPREAD in metrics else "")

    passes = int(metrics["speed_passes"])
    _section(terminal, "Speed", *["random weights"] * random)
    repeated = f", {passes} passes (± one standard deviation)" if passes > 1 else ", once"
    terminal.field("timed", (_load(scenario) if scenario else count(int(metrics["requests"]), "prompt")) + repeated)
    for label, name, what in _LATENCIES if scenario else _LATENCIES[:2]:
        if f"{name}_ms" in metrics:
            tail = f"; p99 {metrics[f'{name}_p99_ms']:,.1f}" if scenario else ""
            terminal.field(label, f"{figure(f'{name}_ms')} ms {what} (median{tail})")
    tokens = count(int(metrics["output_tokens"]), "token")
    requests = f" · {metrics['requests_per_s']:,.2f} requests/s" if scenario else ""
    terminal.field("overall", f"{figure('output_tokens_per_s')} output tokens/s over {tokens}{requests}")
    terminal.field("memory", f"{size(metrics['peak_memory_mib'] * MIB)} at the peak of the largest rank")


def _show_baseline(terminal: Terminal, result: Result, baseline: Baseline) -> None:
    _section(terminal, "Against the baseline", short_path(baseline.path))
    width = max((len(check.metric) for check in result.checks), default=0)
    for check in result.checks:
        if check.baseline is not None:
            now, before, bound = map(_number, (result.metrics[check.metric], check.baseline, check.bound))
            text = f"{now:11}was {before:11}{_verdict(check)}{bound}"
            terminal.field(check.metric.ljust(width + 1), text, "green" if check.passed else "red")
