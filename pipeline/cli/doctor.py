"""`pipeline doctor`: what this machine has, and what each backend lacks."""

import sys

from pipeline.backends import backend
from pipeline.cli.terminal import Terminal
from pipeline.config.schema import BACKEND_NAMES
from pipeline.store.files import to_json
from pipeline.system.gpus import has_nccl, survey
from pipeline.system.host import host_cores, host_memory, installed_versions
from pipeline.system.mpi import find_mpi
from pipeline.text import count, short_path, size


def doctor(*, as_json: bool) -> None:
    terminal, here, lacks = Terminal(stderr=as_json), survey(), {}
    terminal.heading("Machine")
    terminal.field("CPU", f"{count(host_cores(), 'core')} · {size(host_memory())}")
    for index, gpu in enumerate(here.gpus):
        terminal.field(f"GPU {index}", f"{gpu.target} · {size(gpu.memory)}")
    if here.gpus:
        terminal.field("driver", f"{here.driver} · up to CUDA {here.cuda[0]}.{here.cuda[1]}")
        terminal.field("NCCL", "found" if has_nccl() else "none, so tensorrt runs only at tp1. See docs/tensorrt.md.")
    else:
        terminal.field("GPU", f"none: {here.why_none}")
    if mpi := find_mpi():
        terminal.field("MPI", f"{mpi[0]} · {short_path(mpi[1] or 'its launcher is missing')}")
    else:
        terminal.field("MPI", "none, so only one rank can run. Install it with `pip install mpich`.", "yellow")
    terminal.field("libraries", " · ".join(f"{name} {version}" for name, version in installed_versions().items()))

    terminal.lines()
    terminal.heading("Backends")
    for name in BACKEND_NAMES:
        lacking = [problem.sentence() for problem in backend(name).missing()]
        if backend(name).on_gpu and not here.gpus:
            lacking = ["It runs only on a GPU.", *lacking]
        lacks[name] = lacking
        terminal.field(
            name.ljust(max(map(len, BACKEND_NAMES))), " ".join(lacking) or "ready", "yellow" if lacking else "green"
        )
    if as_json:
        machine = {"cores": host_cores(), "memory": host_memory(), "gpus": here.gpus, "mpi": mpi and mpi[0]}
        sys.stdout.buffer.write(to_json(machine | {"versions": installed_versions(), "lacking": lacks}))
