"""`pipeline serve`, `pipeline export` and `pipeline install-triton`."""

import shlex
from collections.abc import Mapping

from pipeline.cli.commands import Call
from pipeline.cli.run_view import StageDisplay
from pipeline.config.plugins import environment
from pipeline.serve import export as exporting
from pipeline.serve import server
from pipeline.serve.server import ServerObserver
from pipeline.serve.target import ServeTarget, resolve_target
from pipeline.serve.triton.install import TRITON_VERSION, TRITON_WHEEL, install_private_triton
from pipeline.store.files import to_json
from pipeline.text import short_path


class _ServerDisplay(StageDisplay, ServerObserver):
    def __init__(self, call: Call) -> None:
        super().__init__(call.terminal)
        self._call = call

    def ready(self, where: Mapping[str, str]) -> None:
        self._terminal.lines()
        self._terminal.heading(f"Ready at {where['url']}")
        for label, text in where.items():
            if label != "url":
                self._terminal.field(label, short_path(text) if label == "logs" else text, wrap=False)
        self._call.print_json(to_json(where))

    def stopping(self) -> None:
        self._terminal.lines("Stopping once the requests in hand are answered. A second signal cuts them off.")


def serve(call: Call) -> int:
    with environment((served := _served(call)).config.job):
        server.serve(served, _ServerDisplay(call))
    return 0


def export(call: Call) -> int:
    with environment((served := _served(call)).config.job):
        folder, exported = exporting.export(served, StageDisplay(call.terminal))
    call.terminal.lines()
    call.terminal.heading(f"Exported to {short_path(folder)}")
    call.terminal.field("needs", "\n".join(exported.needs))
    results = f"those of the run {exported.run}" if exported.run else "none, since no run was given"
    if exported.run:
        results += ", with its prompts and answers" if exported.has_answers else ", without its prompts and answers"
    call.terminal.field("results", results)
    call.terminal.field("start", shlex.quote(short_path(folder / exported.script)), wrap=False)
    if exported.image:
        build = ["docker", "build", "--tag", exported.image, short_path(folder)]
        call.terminal.field("image", shlex.join(build), wrap=False)
    for note in exported.notes:
        call.terminal.field("note", note, "yellow")
    call.print_json(to_json({"path": str(folder), "export": exported}))
    return 0


def install_triton(call: Call) -> int:
    call.expect()
    call.terminal.lines(f"Installing Triton {TRITON_VERSION} for the CPU from {TRITON_WHEEL}, unless it is there.")
    call.terminal.field("ready", str(install_private_triton()), wrap=False)
    return 0


def _served(call: Call) -> ServeTarget:
    run = call.expect("RUN")[0] if call.operands else None
    return resolve_target(run, call.overrides, call.flags.config_dirs, call.argv)
