"""`pipeline plan`, and the four commands that run up to a stage: `convert`, `build`, `run` and `evaluate`."""

from typing import cast

from pipeline import api
from pipeline.cli.command_line import EXIT_CODES, CommandLine
from pipeline.cli.forecast_view import show_sizing_command
from pipeline.cli.plan_view import show_plan
from pipeline.spec.plan import Stage
from pipeline.store.files import to_json
from pipeline.store.records import plan_json


def plan_command(line: CommandLine) -> int:
    """Prints the plan of one run."""
    line.expect_operands()
    plan = api.plan(line.overrides, config_dirs=line.config_dirs)
    if line.flags.json:
        line.print_json(plan_json(plan))
    else:
        show_plan(line.terminal, plan)
        show_sizing_command(line.terminal, plan, line.config_dirs)
    return 0


def stage_command(line: CommandLine) -> int:
    """Runs the stages up to the one that the command names, and returns the exit code of the run's status."""
    from pipeline.cli.run_view import StageDisplay, show_run  # `plan` has no use for rich's progress bars

    line.expect_operands()
    run = api.run(
        line.overrides,
        until=cast(Stage, line.command),
        config_dirs=line.config_dirs,
        observer=StageDisplay(line.terminal),
        command=line.argv,
    )
    show_run(line.terminal, run)
    line.print_json(to_json(run.result))
    return EXIT_CODES[run.status]
