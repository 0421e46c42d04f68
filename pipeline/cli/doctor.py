"""`pipeline doctor`: what this machine has, what each backend lacks, and with --deep whether its engines are right."""

import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from pipeline.backends import Backend, all_backends
from pipeline.cli.commands import EXIT_CODES, Call
from pipeline.cli.terminal import Terminal
from pipeline.store.files import absolute, to_json
from pipeline.store.records import create_record_folder
from pipeline.system.gpus import Survey, has_nccl, survey
from pipeline.system.host import host_cores, host_memory, installed_versions
from pipeline.system.mpi import find_mpi
from pipeline.text import Line, Section, escape_control_chars, format_bytes, pluralize, short_path

_STYLES = {"passed": "green", "skipped": "yellow", "wrong": "red", "failed": "red"}


def doctor(call: Call) -> int:
    call.expect()
    terminal, here, mpi = Terminal(stderr=call.flags.json), survey(), find_mpi()
    lacks = {each.name: _lacking(each, here) for each in all_backends()}
    machine, width = Section("Machine", list(_machine(here))), max(map(len, lacks))
    terminal.section(machine)
    terminal.lines()
    terminal.heading("Backends")
    for each in all_backends():
        lacking = lacks[each.name]
        ready = "ready with hardware=cpu" if each.on_gpu and not here.gpus else "ready"
        terminal.field(each.name.ljust(width), " ".join(lacking) or ready, "yellow" if lacking else "green")
    facts = {"cores": host_cores(), "memory": host_memory(), "gpus": here.gpus, "mpi": mpi and mpi[0]}
    deep = _deep(terminal, machine, lacks) if call.flags.deep else {}
    if call.flags.json:
        sys.stdout.buffer.write(to_json(facts | {"versions": installed_versions(), "lacking": lacks} | deep))
    return EXIT_CODES[deep.get("status", "ok")]


def _lacking(backend: Backend, here: Survey) -> list[str]:
    lacking = [problem.sentence() for problem in backend.missing()]
    if backend.on_gpu and not (here.gpus or backend.also_on_cpu):
        return ["It runs only on a GPU.", *lacking]
    return lacking


def _machine(here: Survey) -> Iterator[Line]:
    yield Line("CPU", f"{pluralize(host_cores(), 'core')} · {format_bytes(host_memory())} · {platform.platform()}")
    for index, gpu in enumerate(here.gpus):
        yield Line(f"GPU {index}", f"{gpu.target} · {format_bytes(gpu.memory)}")
    if here.gpus:
        yield Line("driver", f"{here.driver} · up to CUDA {here.cuda[0]}.{here.cuda[1]}")
        yield Line("NCCL", "found" if has_nccl() else "none, so tensorrt runs only at tp1. See docs/tensorrt.md.")
    else:
        yield Line("GPU", f"none: {here.why_none}")
    if mpi := find_mpi():
        yield Line("MPI", f"{mpi[0]} · {short_path(mpi[1] or 'its launcher is missing')}")
    else:
        yield Line("MPI", "none, so only one rank can run. Install it with `pip install mpich`.", "yellow")
    yield Line("libraries", " · ".join(f"{name} {version}" for name, version in installed_versions().items()))


def _deep(terminal: Terminal, machine: Section, lacks: dict[str, list[str]]) -> dict[str, Any]:
    from pipeline.api.trials import redacted, trials

    folder, title, done = create_record_folder(Path("outputs"), "doctor"), "A tiny model, against the CPU engine", []
    report, work = folder / "report.txt", absolute(str(folder / "work"))
    lines = [machine.title, *(f"  {line.label:10}{redacted(line.text)}" for line in machine.lines), "", title]
    terminal.lines()
    terminal.heading(title)
    work.mkdir()
    try:
        with chdir(work):  # away from the user's own presets and cache
            for trial in trials(lacks):
                label, said = f"{trial.backend} {trial.layout}".ljust(20), f"{trial.status:8}{trial.detail}"
                terminal.field(label, said, _STYLES[trial.status])
                lines.append(f"  {label} {said}")
                done.append(trial)
    finally:  # what ran before an engine hung is worth having
        report.write_text(escape_control_chars("\n".join(lines)) + "\n", encoding="utf-8")
    seen = {trial.status for trial in done}
    status = "failed" if "failed" in seen else "below_threshold" if "wrong" in seen else "ok"
    if status == "ok":
        shutil.rmtree(work)
    terminal.lines(f"\nReport: {report}" + f"\nEngines and logs: {short_path(work)}" * (status != "ok"))
    return {"status": status, "trials": done, "report": str(report)}
