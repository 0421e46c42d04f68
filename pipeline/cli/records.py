"""The commands that start from a record: `replay`, `resume` and `report`."""

from pipeline.api import replay as replaying
from pipeline.api import sweeps
from pipeline.cli.commands import EXIT_CODES, Call
from pipeline.cli.run_view import StageDisplay, show_run
from pipeline.cli.sweeps import follow, show_comparison, show_sample
from pipeline.cli.terminal import Terminal
from pipeline.report.rows import read_row
from pipeline.store.files import absolute, to_json
from pipeline.store.sweeps import is_sweep
from pipeline.text import pluralize, short_path, shorten

_SHOWN_VALUE = 100


def replay(call: Call) -> int:
    (folder,) = call.expect("RUN")
    repeated = replaying.replay(
        folder, call.overrides, config_dirs=call.flags.config_dirs, observer=StageDisplay(call.terminal)
    )
    show_run(call.terminal, repeated.run)
    _show_replay(call.terminal, repeated)
    call.print_json(repeated.to_json())
    return EXIT_CODES[repeated.run.status if repeated.same_model else "below_threshold"]


def _show_replay(terminal: Terminal, repeated: replaying.Replay) -> None:
    terminal.lines()
    terminal.heading(f"Replay of {short_path(repeated.original)}")
    if repeated.same_tokens is None or not repeated.outputs:
        terminal.field("tokens", "not compared: the two runs have no finished prompt in common", "yellow")
    else:
        equal, shared = repeated.outputs.same[2]
        if repeated.same_tokens:
            terminal.field("tokens", f"the same for {pluralize(shared, 'prompt')} of {shared:,}", "green")
        else:
            sample = repeated.outputs.samples[0]
            how_many = f"DIFFERENT for {pluralize(shared - equal, 'prompt')} of {shared:,}"
            terminal.field("tokens", f"{how_many}. Prompt {sample.number:,}, then (#1) and now (#2):", "red")
            show_sample(terminal, sample)
    if not repeated.same_sampler:
        text = "CHANGED since the run. It draws from the same distribution, but a seed gives other tokens."
        terminal.field("sampler", text, "yellow")
    if not repeated.same_model:
        advice = "To accept the new files, add model.source with their path."
        terminal.field("model", f"CHANGED since the run, so this is not a replay of the same model. {advice}", "red")
    for key, values in repeated.differences.items():
        then, now = (shorten(value, _SHOWN_VALUE) or "none" for value in values)
        terminal.field("changed", f"{key}: {then} → {now}", "yellow")
    if not repeated.differences:
        terminal.field("changed", "nothing in the settings, weights, prompts, versions or hardware")


def resume(call: Call) -> int:
    (folder,) = call.expect("DIR")
    config_dirs = call.flags.config_dirs
    if is_sweep(absolute(folder)):
        return follow(
            call,
            lambda display: sweeps.resume_sweep(
                folder, call.overrides, config_dirs=config_dirs, fail_fast=call.flags.fail_fast, observer=display
            ),
        )
    if run := replaying.resume(folder, call.overrides, config_dirs=config_dirs, observer=StageDisplay(call.terminal)):
        show_run(call.terminal, run)
    else:
        call.terminal.lines(f"{folder} has finished, so nothing is left to run. `pipeline replay` repeats a run.")
    call.print_json(to_json(run.result) if run else (absolute(folder) / "result.json").read_bytes())
    return EXIT_CODES[run.status if run else read_row(absolute(folder)).status]


def report(call: Call) -> int:
    folders = call.operands or call.expect("DIR...")
    comparison = sweeps.report(folders, call.overrides, config_dirs=call.flags.config_dirs, command=call.argv)
    show_comparison(call.terminal, comparison)
    call.print_json(comparison.to_json())
    return EXIT_CODES["below_threshold" if comparison.none_qualifies else "ok"]
