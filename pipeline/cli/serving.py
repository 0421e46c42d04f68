"""`pipeline serve`, `pipeline export` and `pipeline install-triton`."""

import shlex
from collections.abc import Mapping

from pipeline.cli.command_line import CommandLine
from pipeline.cli.plan_view import describe_limits
from pipeline.cli.run_view import StageDisplay
from pipeline.config.plugins import job_environment
from pipeline.serve.export import export
from pipeline.serve.lifecycle import ServerObserver
from pipeline.serve.server import serve
from pipeline.serve.target import ServeTarget, resolve_target
from pipeline.serve.triton.install import TRITON_VERSION, TRITON_WHEEL, install_private_triton
from pipeline.store.files import to_json
from pipeline.text import short_path


class _ServerDisplay(StageDisplay, ServerObserver):
    """An observer that prints the stages, then the server's addresses once it is ready."""

    def __init__(self, line: CommandLine) -> None:
        super().__init__(line.terminal)
        self._line = line

    def ready(self, where: Mapping[str, str]) -> None:
        """Prints the server's URL, then its other addresses and its logs."""
        self.terminal.print()
        self.terminal.heading(f"Ready at {where['url']}")
        for label, text in where.items():
            if label != "url":
                self.terminal.field(label, short_path(text) if label == "logs" else text, wrap=False)
        self._line.print_json(to_json(where))

    def stopping(self) -> None:
        self.terminal.print("Stopping once the running requests are answered. A second signal cuts them off.")


def serve_command(line: CommandLine) -> int:
    """Serves an engine until a signal stops the server."""
    served = _find_served(line)
    with job_environment(served.config.job):
        serve(served, _ServerDisplay(line))
    return 0


def export_command(line: CommandLine) -> int:
    """Writes an export, and prints what it needs and how to start it."""
    terminal = line.terminal
    served = _find_served(line)
    with job_environment(served.config.job):
        folder, exported = export(served, StageDisplay(terminal))

    terminal.print()
    terminal.heading(f"Exported to {short_path(folder)}")
    terminal.field("needs", "\n".join(exported.needs))
    if exported.limits:
        terminal.field("limits", describe_limits(exported.limits))
    if not exported.run:
        terminal.field("results", "none, since no run was given")
    elif exported.has_answers:
        terminal.field("results", f"those of the run {exported.run}, with its prompts and answers")
    else:
        terminal.field("results", f"those of the run {exported.run}, without its prompts and answers")
    terminal.field("start", shlex.quote(short_path(folder / exported.script)), wrap=False)
    if exported.image:
        docker_build = ["docker", "build", "--tag", exported.image, short_path(folder)]
        terminal.field("image", shlex.join(docker_build), wrap=False)
    for note in exported.notes:
        terminal.field("note", note, "yellow")
    line.print_json(to_json({"path": str(folder), "export": exported}))
    return 0


def install_triton_command(line: CommandLine) -> int:
    """Installs the private Triton server, unless it is installed already, and prints its path."""
    line.expect_operands()
    line.terminal.print(
        f"Installing Triton {TRITON_VERSION} for the CPU from {TRITON_WHEEL}, unless it is installed already."
    )
    line.terminal.field("ready", str(install_private_triton()), wrap=False)
    return 0


def _find_served(line: CommandLine) -> ServeTarget:
    """Returns what to deploy: the run or sweep that the operand names, or else what the overrides describe."""
    run = line.expect_operands("RUN")[0] if line.operands else None
    return resolve_target(run, line.overrides, line.config_dirs, line.argv)
