"""`pipeline doctor`: what this machine has, what each backend lacks, and with --deep whether its engines are right."""

import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.backends import Backend, all_backends
from pipeline.cli.command_line import EXIT_CODES, CommandLine
from pipeline.cli.terminal import Terminal
from pipeline.errors import cite
from pipeline.store.files import absolute, to_json
from pipeline.store.records import create_record_folder
from pipeline.system.gpus import GpuSurvey, has_nccl, survey_gpus
from pipeline.system.host import host_cores, host_memory_bytes, installed_versions
from pipeline.system.mpi import mpi_vendor_and_launcher
from pipeline.text import Line, Section, escape_control_chars, format_bytes, pluralize, short_path

_TRIAL_STYLES = {"passed": "green", "skipped": "yellow", "wrong": "red", "failed": "red"}
_TRIALS_TITLE = "A tiny model, against the default CPU backend"


class _Readiness(NamedTuple):
    """Whether one backend can run on this machine."""

    missing: list[str]  # a sentence for each thing that the backend lacks, on the machine or on at least one GPU
    usable_gpus: Sequence[int] = ()  # the indices of the GPUs on which the backend lacks nothing


def doctor_command(line: CommandLine) -> int:
    """Prints the machine and each backend's readiness, and returns 0.

    With --deep it also runs the trials, and returns 1 if one failed, or else 3 if one gave wrong answers.
    """
    line.expect_operands()
    terminal = line.terminal
    gpu_survey = survey_gpus()
    mpi = mpi_vendor_and_launcher()
    readiness = {backend.name: _backend_readiness(backend, gpu_survey) for backend in all_backends()}
    usable_gpus = {name: found.usable_gpus for name, found in readiness.items()}
    # A backend that can use some of the GPUs is runnable, whatever it lacks on the others.
    why_unrunnable = {name: [] if found.usable_gpus else found.missing for name, found in readiness.items()}

    machine = Section("Machine", list(_machine_lines(gpu_survey)))
    terminal.section(machine)
    terminal.print()
    terminal.section(Section("Backends", list(_backend_lines(readiness, gpu_survey))))

    document = {
        "cores": host_cores(),
        "memory": host_memory_bytes(),
        "gpus": gpu_survey.gpus,
        "mpi": mpi[0] if mpi else None,
        "versions": _versions(),
        "lacking": why_unrunnable,
        "usable_gpus": usable_gpus,
    }
    trial_results = _run_trials(terminal, machine, why_unrunnable, usable_gpus) if line.flags.deep else {}
    line.print_json(to_json(document | trial_results))
    return EXIT_CODES[trial_results.get("status", "ok")]


def _backend_readiness(backend: Backend, gpu_survey: GpuSurvey) -> _Readiness:
    """Returns what the backend lacks on this machine, and the GPUs that it can use. Each GPU is judged by itself."""
    if "gpu" not in backend.device_types or not gpu_survey.gpus:
        missing = [problem.sentence() for problem in backend.missing()]
        if "cpu" not in backend.device_types:
            missing.insert(0, "It runs only on a GPU.")
        return _Readiness(missing)

    usable_gpus = []
    missing = []
    for index in range(len(gpu_survey.gpus)):
        problems = backend.missing((index,))
        if not problems:
            usable_gpus.append(index)
        missing += [problem.sentence() for problem in problems]
    return _Readiness(list(dict.fromkeys(missing)), usable_gpus)


def _backend_lines(readiness: Mapping[str, _Readiness], gpu_survey: GpuSurvey) -> Iterator[Line]:
    """Yields a line for each backend, which says that it is ready or what it lacks."""
    name_width = max(map(len, readiness))
    for backend in all_backends():
        label = backend.name.ljust(name_width)
        missing, usable_gpus = readiness[backend.name]
        if missing and usable_gpus:
            yield Line(label, " ".join([f"ready with {cite('launch.devices', usable_gpus)}.", *missing]), "green")
        elif missing:
            yield Line(label, " ".join(missing), "yellow")
        elif "gpu" in backend.device_types and not gpu_survey.gpus:
            yield Line(label, "ready with hardware=cpu", "green")
        else:
            yield Line(label, "ready", "green")


def _machine_lines(gpu_survey: GpuSurvey) -> Iterator[Line]:
    """Yields lines for the CPU, the GPUs and their driver, MPI and the installed libraries."""
    yield Line(
        "CPU", f"{pluralize(host_cores(), 'core')} · {format_bytes(host_memory_bytes())} · {platform.platform()}"
    )
    for index, gpu in enumerate(gpu_survey.gpus):
        yield Line(f"GPU {index}", f"{gpu.target} · {format_bytes(gpu.memory)}")
    if gpu_survey.gpus:
        yield Line("driver", f"{gpu_survey.driver} · up to CUDA {gpu_survey.cuda[0]}.{gpu_survey.cuda[1]}")
        yield Line(
            "NCCL", "found" if has_nccl() else "none, so tensorrt runs only at tp1. See docs/reference/backends.md."
        )
    else:
        yield Line("GPU", f"none: {gpu_survey.why_none}")

    mpi = mpi_vendor_and_launcher()
    if mpi:
        yield Line("MPI", f"{mpi[0]} · {short_path(mpi[1] or 'its launcher is missing')}")
    else:
        yield Line("MPI", "none, so only one rank can run. Install it with `pip install mpich`.", "yellow")
    yield Line("libraries", " · ".join(f"{name} {version}" for name, version in _versions().items()))


def _versions() -> dict[str, str]:
    """Returns the versions of the installed libraries, and of the programs that backends start."""
    versions = installed_versions()
    for backend in all_backends():
        versions |= backend.program_versions()
    return versions


def _run_trials(
    terminal: Terminal,
    machine: Section,
    why_unrunnable: Mapping[str, Sequence[str]],
    usable_gpus: Mapping[str, Sequence[int]],
) -> dict[str, Any]:
    """Runs and prints the trials of --deep, and returns the JSON's fields `status`, `trials` and `report`.

    Writes report.txt to a new folder in outputs/doctor. The engines and logs are deleted unless a trial went wrong.
    """
    from pipeline.api.trials import redact_for_report, run_trials

    folder = create_record_folder(Path("outputs"), "doctor")
    report = folder / "report.txt"
    work_dir = absolute(str(folder / "work"))
    report_lines = [machine.title]
    report_lines += [f"  {line.label:10}{redact_for_report(line.text)}" for line in machine.lines]
    report_lines += ["", _TRIALS_TITLE]

    terminal.print()
    terminal.heading(_TRIALS_TITLE)
    work_dir.mkdir()
    finished = []
    try:
        with chdir(work_dir):  # away from the user's own presets and cache
            for trial in run_trials(why_unrunnable, usable_gpus):
                label = f"{trial.backend} {trial.layout}".ljust(20)
                text = f"{trial.status:8}{trial.detail}"
                terminal.field(label, text, _TRIAL_STYLES[trial.status])
                report_lines.append(f"  {label} {text}")
                finished.append(trial)
    finally:  # the trials that ran before an engine hung are worth having
        report.write_text(escape_control_chars("\n".join(report_lines)) + "\n", encoding="utf-8")

    status = _command_status({trial.status for trial in finished})
    terminal.print(f"\nReport: {report}")
    if status == "ok":
        shutil.rmtree(work_dir)
    else:
        terminal.print(f"Engines and logs: {short_path(work_dir)}")
    return {"status": status, "trials": finished, "report": str(report)}


def _command_status(trial_statuses: set[str]) -> str:
    """Returns "failed" if any trial failed, or else "below_threshold" if any gave wrong answers, or else "ok"."""
    if "failed" in trial_statuses:
        return "failed"
    return "below_threshold" if "wrong" in trial_statuses else "ok"
