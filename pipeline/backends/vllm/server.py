"""Starts `vllm serve` as a supervised child, and says why it ended."""

import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.backends.external import visible_devices_env
from pipeline.backends.published import local_model_folder, published_tokenizer_files
from pipeline.backends.vllm.arguments import NO_TELEMETRY_ENV, Flags, command_words, engine_flags
from pipeline.backends.vllm.installation import vllm_command
from pipeline.backends.vllm.options import LIBRARY
from pipeline.backends.vllm.rendezvous import uses_network
from pipeline.config import settings_of
from pipeline.errors import Failed
from pipeline.models import tokenizer
from pipeline.spec.plan import Plan
from pipeline.system.listeners import confine_to_loopback
from pipeline.system.processes import ChildProcess

# On one host, vLLM's ranks would otherwise listen for each other on the address that faces the network.
LOOPBACK_ENV = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_EXCEPTION = re.compile(r"(?:^|[\])] +)([\w.]*(?:Error|Exception): .*|vllm.*: error: .*)")
# Warnings, the rejection of one request, and errors that only pass on what a subprocess raised.
_NOT_A_CAUSE = re.compile("WARNING|VLLMValidationError|CalledProcessError|Error raised in subprocess")
_SHUTDOWN_TIMEOUT_S = 10


def model_folder(plan: Plan, scratch: Path) -> Path:
    """Returns the folder that vLLM loads: the one that the build stage wrote, or else the published one."""
    built = plan.stages["build"].path
    if built:
        return Path(built)
    return local_model_folder(plan, scratch)


def server_env(plan: Plan) -> dict[str, str]:
    """Returns the environment variables that vLLM is started with, beside those that it inherits."""
    env = dict(NO_TELEMETRY_ENV)
    if not uses_network(plan):
        env |= LOOPBACK_ENV
    if plan.device.is_gpu:
        return env | visible_devices_env(plan.launch.devices)
    # Left to bind its threads, vLLM wants a NUMA node for each rank.
    return env | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(plan.launch.threads)}


def start_server(plan: Plan, flags: Flags, env: dict[str, str], scratch: Path, log: Path) -> ChildProcess:
    """Starts `vllm serve` with the Plan's flags and these, and returns the process without waiting for it."""
    command = [
        *vllm_command(settings_of(plan)),
        "serve",
        str(model_folder(plan, scratch)),
        *command_words(_tokenizer_flags(plan, scratch) | engine_flags(plan) | flags),
    ]
    return ChildProcess(command, LIBRARY, log, server_env(plan) | {"VLLM_RPC_BASE_PATH": str(scratch)} | env)


def _tokenizer_flags(plan: Plan, scratch: Path) -> Flags:
    """Returns the flags for a tokenizer that is not the model's own, having written it into `scratch`, or for none."""
    if not plan.engine.tokenizer:
        return {"skip-tokenizer-init": True}
    if plan.stages["build"].path or not settings_of(plan).model.tokenizer:
        return {}
    tokenizer.write_files(published_tokenizer_files(plan), scratch)
    return {"tokenizer": str(scratch / tokenizer.FOLDER)}


def server_processes(server: ChildProcess) -> list[psutil.Process]:
    """Returns the server's process and all that it has started, or none if it has ended."""
    try:
        process = psutil.Process(server.process.pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def confine_ranks_to_loopback(server: ChildProcess, except_port: int | None = None) -> None:
    """Keeps other machines away from PyTorch's rendezvous, which listens on every address whatever it is told."""
    for process in server_processes(server)[1:]:
        confine_to_loopback(process.pid, except_port)


def stop_server(server: ChildProcess) -> None:
    """Asks vLLM to shut down, so that it frees its shared memory, and then kills whatever is left of it."""
    server.process.send_signal(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.process.wait(_SHUTDOWN_TIMEOUT_S)
    server.close()


def root_cause(server: ChildProcess) -> str | None:
    """Returns the first exception in the server's log, or None if there is none.

    The later ones come from its other processes, and say only that the engine has died.
    """
    lines = [line for line in server.output() if not _NOT_A_CAUSE.search(line)]
    for index, line in enumerate(lines):
        match = _EXCEPTION.search(line)
        if not match:
            continue
        if "validation error" in line and index + 1 < len(lines):  # pydantic gives the reason on the next line
            return lines[index + 1].rpartition("Value error, ")[2].partition(" [type=")[0]
        return match[1]
    return None


def exit_failure(server: ChildProcess) -> Failed:
    """Returns the failure of a server that has ended, with the root cause from its log."""
    cause = root_cause(server)
    return server.failure(f"failed: {cause}") if cause else server.exit_failure()
