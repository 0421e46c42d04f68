"""`pipeline serve`, `pipeline export` and `pipeline install-triton`."""

import shlex
import sys
from collections.abc import Mapping

from pipeline.cli.commands import Call
from pipeline.cli.run_view import StageDisplay
from pipeline.cli.terminal import Terminal
from pipeline.serve.served import Served, find_served
from pipeline.serve.server import ServerObserver
from pipeline.store.files import to_json
from pipeline.text import short_path


class _ServerDisplay(StageDisplay, ServerObserver):
    def __init__(self, terminal: Terminal, *, as_json: bool) -> None:
        super().__init__(terminal)
        self._as_json = as_json

    def ready(self, where: Mapping[str, str]) -> None:
        self._terminal.lines()
        self._terminal.heading(f"Ready at {where['url']}")
        for label, text in where.items():
            if label != "url":
                self._terminal.field(label, short_path(text) if label == "logs" else text, wrap=False)
        if self._as_json:
            _print_json(where)

    def stopping(self) -> None:
        self._terminal.lines("Stopping once the requests in hand are answered. A second signal cuts them off.")


def serve(call: Call) -> int:
    from pipeline.serve.server import serve

    serve(_served(call), _ServerDisplay(Terminal(stderr=call.flags.json), as_json=call.flags.json))
    return 0


def export(call: Call) -> int:
    from pipeline.serve.export import export

    terminal = Terminal(stderr=call.flags.json)
    folder, exported = export(_served(call), StageDisplay(terminal))
    terminal.lines()
    terminal.heading(f"Exported to {short_path(folder)}")
    terminal.field("needs", "\n".join(exported.needs))
    terminal.field("results", f"those of the run {exported.run}" if exported.run else "none, since no run was given")
    terminal.field("start", shlex.quote(short_path(folder / exported.script)), wrap=False)
    if call.flags.json:
        _print_json({"path": str(folder), "export": exported})
    return 0


def install_triton(call: Call) -> int:
    from pipeline.serve.triton.install import VERSION, WHEEL, install

    call.expect()
    terminal = Terminal()
    terminal.lines(f"Installing Triton {VERSION} for the CPU from {WHEEL}, unless it is there.")
    terminal.field("ready", str(install()), wrap=False)
    return 0


def _served(call: Call) -> Served:
    run = call.expect("RUN")[0] if call.operands else None
    return find_served(run, call.overrides, call.flags.config_dirs, call.argv)


def _print_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value))
    sys.stdout.buffer.flush()
