"""The commands that start from a record: `replay`, `resume` and `report`."""

from pipeline.api.replay import Replay, replay, resume
from pipeline.api.sweeps import Sweep, report, resume_sweep
from pipeline.cli.command_line import EXIT_CODES, CommandLine
from pipeline.cli.comparison_view import show_comparison, show_sample
from pipeline.cli.run_view import StageDisplay, show_run
from pipeline.cli.sweep_view import SweepDisplay
from pipeline.cli.sweeps import follow_sweep
from pipeline.cli.terminal import Terminal
from pipeline.report.rows import read_row
from pipeline.store.files import absolute, to_json
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep
from pipeline.text import pluralize, short_path, shorten

_MAX_VALUE_CHARS = 100


def replay_command(line: CommandLine) -> int:
    """Repeats a run and prints what changed. Returns the new run's exit code, or 3 if the model has changed."""
    (folder,) = line.expect_operands("RUN")
    replayed = replay(folder, line.overrides, config_dirs=line.config_dirs, observer=StageDisplay(line.terminal))
    show_run(line.terminal, replayed.run)
    _show_replay(line.terminal, replayed)
    line.print_json(replayed.to_json())
    return EXIT_CODES[replayed.run.status if replayed.same_model else "below_threshold"]


def _show_replay(terminal: Terminal, replayed: Replay) -> None:
    """Prints how the replay differs from the original run."""
    terminal.print()
    terminal.heading(f"Replay of {short_path(replayed.original)}")
    _show_token_comparison(terminal, replayed)
    if not replayed.same_sampler:
        text = "CHANGED since the run. It draws from the same distribution, but a seed gives other tokens."
        terminal.field("sampler", text, "yellow")
    if not replayed.same_model:
        advice = "To accept the new files, add model.source with their path."
        terminal.field("model", f"CHANGED since the run, so this is not a replay of the same model. {advice}", "red")

    for key, values in replayed.differences.items():
        old, new = (shorten(value, _MAX_VALUE_CHARS) or "none" for value in values)
        terminal.field("changed", f"{key}: {old} → {new}", "yellow")
    if not replayed.differences:
        terminal.field("changed", "nothing in the settings, weights, prompts, versions or hardware")


def _show_token_comparison(terminal: Terminal, replayed: Replay) -> None:
    """Prints whether the two runs generated the same tokens, with an example if they did not."""
    if replayed.same_tokens is None or not replayed.outputs:
        terminal.field("tokens", "not compared: the two runs have no finished prompt in common", "yellow")
        return
    num_equal, num_shared = replayed.outputs.same[2]  # the original is run 1, and the replay run 2
    if replayed.same_tokens:
        terminal.field("tokens", f"the same for {pluralize(num_shared, 'prompt')} of {num_shared:,}", "green")
        return
    sample = replayed.outputs.samples[0]
    summary = f"DIFFERENT for {pluralize(num_shared - num_equal, 'prompt')} of {num_shared:,}"
    terminal.field("tokens", f"{summary}. Prompt {sample.number:,}, then (#1) and now (#2):", "red")
    show_sample(terminal, sample)


def resume_command(line: CommandLine) -> int:
    """Continues a run or a sweep, and returns the exit code of its status."""
    (folder,) = line.expect_operands("DIR")
    path = absolute(folder)

    def continue_sweep(display: SweepDisplay) -> Sweep:
        fail_fast = line.flags.fail_fast
        return resume_sweep(folder, line.overrides, config_dirs=line.config_dirs, fail_fast=fail_fast, observer=display)

    if is_sweep(path):
        return follow_sweep(line, continue_sweep)

    run = resume(folder, line.overrides, config_dirs=line.config_dirs, observer=StageDisplay(line.terminal))
    if run is None:
        line.terminal.print(f"{folder} has finished, so nothing is left to run. `pipeline replay` repeats a run.")
        line.print_json(StoredRun(path).result_file.read_bytes())
        return EXIT_CODES[read_row(path).status]
    show_run(line.terminal, run)
    line.print_json(to_json(run.result))
    return EXIT_CODES[run.status]


def report_command(line: CommandLine) -> int:
    """Writes and prints a comparison of runs and sweeps. Returns 3 if no run qualifies, and otherwise 0."""
    folders = line.operands or line.expect_operands("DIR...")
    comparison = report(folders, line.overrides, config_dirs=line.config_dirs, command=line.argv)
    show_comparison(line.terminal, comparison)
    line.print_json(comparison.to_json())
    return EXIT_CODES["below_threshold" if comparison.none_qualifies else "ok"]
