"""Starts `vllm serve` as a supervised child, and waits until it answers."""

from pathlib import Path

from pipeline.backends.external import visible_devices_env
from pipeline.backends.published import local_model_folder
from pipeline.backends.vllm.arguments import NO_TELEMETRY_ENV, Flags, command_words, engine_flags
from pipeline.backends.vllm.installation import vllm_command
from pipeline.backends.vllm.options import LIBRARY
from pipeline.config import settings_of
from pipeline.spec.plan import Plan
from pipeline.system.processes import ChildProcess

# On one host, vLLM's ranks would otherwise listen for each other on the address that faces the network.
_LOOPBACK_ENV = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def model_folder(plan: Plan, scratch: Path) -> Path:
    """Returns the folder that vLLM loads."""
    return local_model_folder(plan, scratch)


def server_env(plan: Plan) -> dict[str, str]:
    """Returns the environment variables that vLLM is started with, beside those that it inherits."""
    env = NO_TELEMETRY_ENV | _LOOPBACK_ENV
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
        *command_words(engine_flags(plan) | flags),
    ]
    return ChildProcess(command, LIBRARY, log, server_env(plan) | env)
